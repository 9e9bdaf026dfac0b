"""Fine-tunes a calibrated model, and keeps the state that does best on held-out samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from pipeline.analysis.scores.scoring import Scores, Scoring
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Data
from pipeline.data.splits import without
from pipeline.models.base import SAVED_DIGEST_BYTES, Model
from pipeline.models.graph.model import GraphModel
from pipeline.profiling.memory.heap import keeping_freed_blocks
from pipeline.quantize.calibration import convert
from pipeline.quantize.qat import fine_tune, float_model

_FEWEST, _MOST, _SHARE = 16, 512, 0.2  # of the samples that are held out
_WORSE_LOSS = 1.1  # the training loss is scored on a few batches, so it may rise by chance
_GROUPS = 16  # the spread between this many groups of samples tells a gain from chance
_CONFIDENCE = 0.998  # for each of the four states, so that chance wins about one run in 100


def held_out(data: Data, own: Data | None, model: Model) -> tuple[Data, Data | None]:
    """Splits the data into training and held-out samples, the latter None if they would be too few.
    Samples that the model was not trained or calibrated on are held out first."""
    if own is None:
        seen = {digest[:SAVED_DIGEST_BYTES] for digest in model.provenance.fitted_on}
        ranked = sorted(set(data.digests), key=lambda it: (it[:SAVED_DIGEST_BYTES] in seen, it))
        count = min(max(round(len(ranked) * _SHARE), _FEWEST), _MOST)
        cut = set(ranked[: min(count, len(ranked) // 2)])
        pairs = zip(data.indices, data.digests, strict=True)
        own = replace(data, indices=[index for index, digest in pairs if digest in cut])
    if len(set(own.digests)) < _FEWEST:
        return data, None
    if not (rest := without(data, own)).samples:
        raise InputError("`holdout` has every sample of `data`, so none is left to fine-tune on")
    return rest, own


@keeping_freed_blocks()
def kept_state(
    name: str, start: GraphModel, data: Data, holdout: Data | None, *, keep: str, **options: Any
) -> tuple[GraphModel, dict[str, Any], list[Finding]]:
    """Fine-tunes, and returns the model to keep, a summary and findings. `options` go to
    `fine_tune`."""
    code, advice = None, ""
    if holdout:
        model, summary, why = _best(start, data, holdout, options)
        code = "qat_no_gain" if model is start else "qat_gain"
        advice = "To try again, give it more samples or more `steps`." * (model is start)
    elif keep == "best" and options["steps"]:
        options["steps"] = 0
        model, summary = fine_tune(start, data, **options)
        code, why = "qat_too_few_samples", f"fewer than {_FEWEST} samples could be held out"
        advice = (
            f"Give `data` at least {2 * _FEWEST} different samples, or give {_FEWEST} as `holdout`."
        )
    else:
        model, summary = fine_tune(start, data, **options)
        why = "`keep` is `last`" if options["steps"] else "`steps` is 0"
        before, after = summary["loss_before"], summary["loss_after"]
        if after - before > (_WORSE_LOSS - 1) * abs(before):
            why += f", though its training loss rose from {before:.4g} to {after:.4g}"
            code, advice = "qat_worse", f"Set a lower `lr`, or `++stages.{name}.keep=best`."
    kept = "calibrated" if model is start else "fine-tuned"
    reason = f"the {kept} model was kept, since {why}"
    told = {"severity": "info" if holdout else "warning", "message": reason, "advice": advice}
    findings = [Finding.model_validate(told | {"code": code, "model": name})] if code else []
    return model, summary | {"kept": kept, "reason": reason}, findings


def _best(
    start: GraphModel, data: Data, holdout: Data, options: dict[str, Any]
) -> tuple[GraphModel, dict[str, Any], str]:
    holdout = holdout.with_batch_size(min(max(holdout.samples // _GROUPS, 2), holdout.batch_size))
    teacher = float_model(start)
    scoring = Scoring(teacher, teacher.run(holdout.first()), holdout, task=options["task"])
    first = best = _State(start, teacher, scoring)
    states, kept_steps, why = [{"steps": 0, **first.figures}], 0, ""

    def check(steps: int, model: GraphModel) -> None:
        nonlocal best, kept_steps, why
        state = _State(model, teacher, scoring)
        states.append({"steps": steps, **state.figures})
        passes, reason = state.against(first, options["loss"] not in ("auto", "distill"))
        if passes and (best is first or state.rank > best.rank):
            best, kept_steps = state, steps
        if best in (first, state):
            why = f"after {steps} steps, on {holdout.samples} held-out samples, {reason}"

    _, summary = fine_tune(start, data, check=check, **options)
    model = best.model
    if best is not first:  # so that scoring on these samples raises data_overlap
        fitted_on = model.provenance.fitted_on | set(holdout.digests)
        model = GraphModel(model.module, replace(model.provenance, fitted_on=fitted_on))
    summary |= {"kept_steps": kept_steps, "holdout_samples": holdout.samples, "states": states}
    return model, summary, why


class _State:
    """One state of the model, scored against the float model as `evaluate` would score it."""

    def __init__(self, model: GraphModel, teacher: Model, scoring: Scoring) -> None:
        self.model, self.scores = model, Scores("qat", scoring)
        data, totals = scoring.task.evidence.data, []
        converted = convert(model)  # otherwise each batch would quantize the weights again
        for batch, indices in zip(data.tracked("checking"), data.batches, strict=True):
            expected = scoring.expected(teacher.run(batch), batch, indices)
            self.scores.add(expected, converted, converted.run(batch))
            sums = [self.scores.outputs[path].pooled for path in scoring.task.counted]
            totals.append([(it.mse or 0) * it.count for it in sums])
        self.errors = np.diff(totals, axis=0, prepend=0)  # by batch and output
        self.noise = sum(it.noise for it in sums)
        self.rank = 0.0, -self.noise
        self.figures = {
            n: it.value for n, it in self.scores.metrics.items() if it.value is not None
        }

    def against(self, start: _State, may_leave_float: bool) -> tuple[bool, str]:
        """Whether this state may replace the calibrated one, and the reason.

        So few samples seldom prove a better score. So the outputs' error must be significantly
        lower, and neither the score nor the agreement may be worse.
        """

        def change(metric: str) -> str:
            before, after = (it.figures.get(metric, np.nan) for it in (start, self))
            words = "the output's SQNR in dB" if metric == "sqnr_db" else metric
            return f"{words} went from {before:.4g} to {after:.4g}"

        own, other = self.scores.task_score, start.scores.task_score
        if not np.isfinite(self.noise):
            return False, "its outputs are not finite"
        if may_leave_float and own and other and (own.drop_high or np.inf) < (other.drop_low or 0):
            self.rank = (other.drop or 0) - (own.drop or 0), -self.noise
            return True, f"{change(own.metric)}, which is more than chance"
        gains = start.errors - self.errors
        chance = stdtrit(len(gains) - 1, _CONFIDENCE) * gains.std(0, ddof=1) / len(gains) ** 0.5
        if (gains.mean(0) < chance).any() or not gains.any():
            return False, f"{change('sqnr_db')}, and not every output clearly improved"
        for own, other in zip(self.scores.of_task, start.scores.of_task, strict=True):
            is_judged = (
                own is self.scores.task_score or own.metric == self.scores.scoring.task.agreement
            )
            if is_judged and (own.drop or 0) > (other.drop or 0):
                return False, change(own.metric)
        return True, f"{change('sqnr_db')}, which is more than chance, and no score got worse"
