"""The rules that keep a model from the decision `ship` because of its quality."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pipeline.analysis.scores.scoring import Scores
from pipeline.core.results import (
    LAST_BIT,
    MORE_SAMPLES,
    REAL_SAMPLES,
    RUINED_DB,
    WITH_LABELS,
    Objection,
)
from pipeline.metrics.intervals import Score
from pipeline.metrics.output_errors import OutputFigures
from pipeline.report.formats import counted, label
from pipeline.tasks.base import ALLOWED_DROP

_DOUBTED_DROP, _RUINOUS_DROP = 0.02, 0.05
_AGREEMENT, _DOUBTED_AGREEMENT = 0.95, 0.9
_CLOSE_DB, _FAIR_DB = 30.0, 20.0  # of a whole output
# The least SQNR of the worst channel or sample, and of a channel without its mean.
_PART_DB, _VARIATION_DB = 15.0, 10.0
_LEAST_SAMPLES = 16
# Fewer samples can all miss a fault that affects 2% of the data, and no interval would show that.
_SAMPLES_TO_VOUCH = 150
_METRIC_CHANGE = 0.02  # of the reference's value
_CHANNELS_NAMED = 6


def objections(scores: Scores) -> list[Objection]:
    """The objections to a model, the most serious first. A model that can ship has none."""
    found = [*map(_check, _of_user_metrics(scores)), *_doubts(scores)]
    # Noise exceeds the calibrated ranges, so even a good model looks bad.
    if scores.scoring.is_random:
        return [_check("it was scored on random input", REAL_SAMPLES), *found]
    ruin = next(_ruins(scores), None)
    return [Objection(decision="reject", reason=ruin), *found] if ruin else found


def could_ship(scores: Scores) -> bool:
    """Whether the model's figures are good enough to ship, ignoring the number of samples."""
    doubts = [*_ruins(scores), *_of_user_metrics(scores), *_losses(scores)]
    return not doubts and not _wants_labels(scores)


def _check(reason: str, advice: str = "") -> Objection:
    return Objection(decision="check", reason=reason, advice=advice)


def _doubts(scores: Scores) -> Iterator[Objection]:
    yield from map(_check, _losses(scores))
    if gap := _wants_labels(scores):
        yield _check(
            f"{gap}, and no task score shows whether that matters. Add labels", WITH_LABELS
        )
    if (own := scores.scorer.unsettled()) is not None:
        yield from own
        return
    if why := ", and ".join(_unsettled(scores)):
        reason = f"it was scored on only {counted(scores.samples, 'sample')}, so {why}"
        lacks_labels = not scores.task_score and any(it.uses_labels for it in scores.of_task)
        would_help = lacks_labels and not scores.scoring.task.has_own_rules
        yield _check(reason, WITH_LABELS if would_help else MORE_SAMPLES)


def _ruins(scores: Scores) -> Iterator[str]:
    score = scores.task_score
    for path, output in scores.judged.items():
        if output.state == "nonfinite":
            yield f"{output_name(path)} holds NaN or infinity"
    if score and _as_share(score, score.drop_low) > _RUINOUS_DROP:
        yield _worsens(score, _RUINOUS_DROP)
    for path, output in scores.judged.items():
        if is_judged_by_task(scores, path):
            continue
        if output.sqnr_db is not None and output.sqnr_db < RUINED_DB:
            yield f"{output_name(path)} is ruined, at {output.sqnr_db:z.1f} dB"
        if output.ruined_channels:
            yield ruined_channels(path, output)
    if score is None:
        yield from scores.scorer.ruins()


def _losses(scores: Scores) -> Iterator[str]:
    """The losses that more samples would not excuse, so that only a better model removes them."""
    score, agreement = scores.task_score, _agreement(scores)
    if scores.scoring.path not in scores.output_figures:
        yield "its output is empty"
    if score and _as_share(score, score.drop) > ALLOWED_DROP + LAST_BIT:
        is_sure = _as_share(score, score.drop_low) > ALLOWED_DROP
        rest = "" if is_sure else ", though more samples may show a smaller loss"
        yield _worsens(score, ALLOWED_DROP) + rest
    if agreement and (changed := agreement.drop or 0) > 1 - _AGREEMENT + LAST_BIT:
        rest = ", though more samples may show fewer" * (
            (agreement.drop_low or 0) <= 1 - _AGREEMENT
        )
        yield f"{changed:.1%} of its predictions changed, and `ship` allows 5%{rest}"
    yield from scores.scorer.doubts()
    for path, output in scores.judged.items():
        if output.nan_values and output.state != "nonfinite":
            yield f"{output_name(path)} holds NaN in both this model and the reference"
        if not (
            is_judged_by_task(scores, path) or (agreement and path in scores.scoring.task.paths)
        ):
            yield from (
                f"{gap}, and no task score shows whether that matters"
                for gap in _gaps(path, output)
            )


def _wants_labels(scores: Scores) -> str | None:
    """Describes the output's error, if it is too large to accept without a score on labels."""
    agreement, gaps = _agreement(scores), _scored_gaps(scores)
    if scores.task_score or not (agreement and gaps):
        return None
    has_changed = (agreement.drop or 0) > ALLOWED_DROP + LAST_BIT
    return gaps[0] if has_changed or _scored_gaps(scores, _FAIR_DB) else None


def _unsettled(scores: Scores) -> Iterator[str]:
    score, agreement = scores.task_score, _agreement(scores)
    low = 1.0
    if agreement:  # by its drop, since for an error rate lower is better
        low = 0 if agreement.drop_high is None else max(1 - agreement.drop_high, 0)
    is_close = not _scored_gaps(scores) and low >= _DOUBTED_AGREEMENT
    if score and not is_close:
        high = math.inf if score.drop_high is None else _as_share(score, score.drop_high)
        if high > _DOUBTED_DROP or (not agreement and scores.samples < _SAMPLES_TO_VOUCH):
            yield f"a loss of {_amount(score, _DOUBTED_DROP)} is not ruled out"
    # Without labels, the score can fall by no more than the share of predictions that changed.
    elif not is_close and low < 1 - _DOUBTED_DROP and not _wants_labels(scores):
        yield f"the agreement may be as low as {low:.1%}"
    # Tasks with their own rules allow more error. A small sample makes such a model look better,
    # because few samples keep their neighbours easily.
    sqnr_db = scores.error.sqnr_db
    is_rough = scores.scoring.task.has_own_rules and sqnr_db is not None and sqnr_db < _CLOSE_DB
    if scores.samples < (least := _SAMPLES_TO_VOUCH if is_rough else _LEAST_SAMPLES):
        yield f"it is short of the {least} that `ship` needs"


def _of_user_metrics(scores: Scores) -> Iterator[str]:
    """Objections from the user's metrics.

    Without `higher_is_better`, a change either way counts, since the metric may be a loss.
    """
    for metric, it in zip(scores.scoring.user_metrics, scores.of_user, strict=True):
        is_unsure, change = metric.higher_is_better is None, _as_share(it, it.drop)
        is_moved = (abs(change) if is_unsure else change) > _METRIC_CHANGE
        if it.uses_labels and (it.drop is None or is_moved):
            sides = ("none" if x is None else f"{x:.4g}" for x in (it.reference_value, it.value))
            hint = ", and its entry has no `higher_is_better`" * is_unsure
            yield f"your metric {it.metric} moves from {' to '.join(sides)}{hint}"


def _agreement(scores: Scores) -> Score | None:
    name = scores.scoring.task.agreement
    found = (it for it in scores.of_task if it.metric == name and it.value is not None)
    return next(found, None)


def _as_share(score: Score, drop: float | None) -> float:
    """The drop as a fraction: absolute for a share, and otherwise relative to the reference."""
    if score.is_share or not drop:
        return drop or 0.0
    return drop / abs(score.reference_value) if score.reference_value else drop * math.inf


def _amount(score: Score, share: float) -> str:
    return counted(round(100 * share), "point") if score.is_share else f"{share:.0%}"


def _worsens(score: Score, share: float) -> str:
    verb = "falls" if score.higher_is_better else "rises"
    return f"its {label(score.metric)} {verb} by over {_amount(score, share)}"


def worsened(scores: Scores) -> Iterator[Score]:
    """The task's score and the user's metrics on labels, where they are clearly worse."""
    allowed = [(it, _METRIC_CHANGE) for it in scores.of_user if it.uses_labels]
    for it, most in [*allowed, *([(scores.task_score, ALLOWED_DROP)] if scores.task_score else [])]:
        is_sure = it.drop_low is not None
        if _as_share(it, it.drop_low if is_sure else it.drop) > (
            most if is_sure else _RUINOUS_DROP
        ):
            yield it


def is_judged_by_task(scores: Scores, path: str) -> bool:
    """Whether the task judges this output, so that the general rules on SQNR do not apply."""
    task = scores.scoring.task
    return path in task.paths and (task.has_own_rules or scores.task_score is not None)


def _scored_gaps(scores: Scores, least_db: float = _CLOSE_DB) -> list[str]:
    task, figures = scores.scoring.task, scores.output_figures
    paths = () if task.has_own_rules else task.paths
    return [
        gap for path in paths if path in figures for gap in _gaps(path, figures[path], least_db)
    ]


def _gaps(path: str, output: OutputFigures, least_db: float = _CLOSE_DB) -> Iterator[str]:
    """Describes each way in which an output is not close to the reference's."""
    subject = output_name(path)
    if output.state == "not_measured":
        yield f"{subject} is missing, or has another shape"
    elif output.state == "zero_reference":
        yield f"{subject} is all zeros in the reference, but not in this model"
    if (output.changed_share or 0) > 1 - _AGREEMENT + LAST_BIT:
        yield f"{output.changed_share:.1%} of the values of {subject} changed"
    for part, found, least in (
        (subject, output.sqnr_db, least_db),
        (f"channel {output.worst_channel} of {subject}", output.worst_channel_sqnr_db, _PART_DB),
        (f"sample {output.worst_sample} of {subject}", output.worst_sample_sqnr_db, _PART_DB),
        (f"a channel of {subject}, without its mean,", output.variation_sqnr_db, _VARIATION_DB),
    ):
        if found is not None and found < least:
            yield f"{part} has an SQNR of {found:z.1f} dB, under the {least:g} dB needed"


def output_name(path: str) -> str:
    return f"the output '{path}'" if path else "the output"


def ruined_channels(path: str, output: OutputFigures) -> str:
    channels = output.ruined_channels
    listed = [*map(str, channels[:_CHANNELS_NAMED]), *["..."] * (len(channels) > _CHANNELS_NAMED)]
    return (
        f"{output_name(path)} has {counted(len(channels), 'ruined channel')} ({', '.join(listed)} "
        f"on axis {output.channel_axis}), the worst at {output.worst_channel_sqnr_db:z.1f} dB. "
        f"Larger channels hide that in the overall SQNR of {output.sqnr_db:.1f} dB"
    )
