"""The rows and findings for a model in which only the weights are quantized."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from pipeline.analysis.sensitivity.advice import AdviceRow
from pipeline.analysis.sensitivity.weight_ranking import RankedLayer, WeightRanking
from pipeline.core.results import Finding, Row
from pipeline.metrics.error_sums import decibels
from pipeline.quantize.recipe import Override
from pipeline.report.formats import counted

_HARMFUL = {"kl": 0.05, "noise": 0.01}  # for wrong weights, a fifth of this raises a warning
_SATURATED = 1.0  # above this, the layers' errors no longer add up
_FAR, _WRONG_STEPS = 2.5, 2.0
_LARGE_SHARE, _TIMES_USUAL = 1 / 3, 10
_CANCELLED = "the changes to the weights cancel each other out, so they are not rounding error"


class WeightAdvice:
    """Turns a WeightRanking into rows and findings.

    If the layers' errors add up to far more than the whole model's, no layer gets a figure.
    """

    def __init__(self, ranking: WeightRanking, reference: str) -> None:
        self._ranking, self._name, self._reference = ranking, ranking.name, reference
        self._is_kl = ranking.task.error_name == "kl"
        self._harmful = _HARMFUL[ranking.task.error_name]
        self._changed = [it for it in ranking.layers if it.error]
        self._sum, whole = sum(it.error or 0 for it in self._changed), ranking.whole
        largest = max((it.measured or 0 for it in self._changed), default=0)
        beyond = (self._sum if whole < _SATURATED else largest) > _FAR * whole
        self._cancels = beyond and self._sum > self._harmful / 5

    def summary(self) -> Row:
        ranking = self._ranking
        predicted = None if ranking.why_exact else sum(it.predicted or 0 for it in ranking.layers)
        figures = {"predicted_kl": predicted, "kl": ranking.whole}
        return figures if self._is_kl else {"sqnr_db": decibels(ranking.whole)}

    def rows(self) -> Iterator[Row]:
        for it in self._ranking.layers:
            if self._cancels:
                it = RankedLayer(it.op, it.layer, it.position, bits=it.bits, reason=_CANCELLED)
            states = {None: "not_measured", 0.0: "identical", math.inf: "nonfinite"}
            yield {
                "model": self._name,
                "reference": self._reference,
                **self._names(it),
                "type": it.op.members[0].type,
                "position": it.position,
                "part": "both",
                "bits": it.bits,
                **({"predicted_kl": it.predicted, "kl": it.measured} if self._is_kl else {}),
                "sqnr_db": self._decibels(it),
                "exact": it.measured is not None or it.is_same,
                "state": states.get(it.error, "ok"),
                "error_share": it.error and it.error / self._sum,
                "reason": it.reason,
                "samples": self._ranking.data.samples,
            }

    def advice(self, top: int) -> list[AdviceRow]:
        return list(map(self._advice, self._worst(top)))

    def findings(self, top: int) -> Iterator[Finding]:
        """A warning for each layer that stands out, and otherwise a note on the worst."""
        yield from self._gap()
        worst, is_ours = self._worst(top), bool(self._ranking.model.provenance.recipe)
        faults = list(filter(self._stands_out, worst))
        for it in faults or worst[:1]:
            row = self._advice(it)
            if row.cause == "wrong_weights":
                advice = "Check this layer's scales, and that both models come from one checkpoint."
            elif is_ours and not faults and self._is_kl:
                advice = (
                    "Raise `max_size_mb` to give 8 bits to more of the layers that gain most "
                    "from them."
                )
            elif is_ours and row.override_text:
                advice = f"Add `{row.override_text}` to the recipe's overrides."
            else:
                advice = f"Quantize the model again, and {row.remedy}."
            yield Finding(
                code="sensitive_layer",
                severity="warning" if faults else "info",
                model=self._name,
                **self._names(it),
                cause=row.cause,
                override=row.override,
                message=f"quantizing only {it.layer} gives {self._text(it.error)}: {row.evidence}",
                advice=advice,
            )

    def _worst(self, top: int) -> list[RankedLayer]:
        return [it for it in self._changed if it.measured is not None and not self._cancels][:top]

    def _stands_out(self, layer: RankedLayer) -> bool:
        error, others = layer.error or 0, [it.error or 0 for it in self._changed if it is not layer]
        if _is_wrong(layer):
            return error >= self._harmful / 5
        is_large = error >= max(self._harmful, _LARGE_SHARE * min(self._sum, _SATURATED))
        return is_large and error >= _TIMES_USUAL * median(others or [0])

    def _advice(self, it: RankedLayer) -> AdviceRow:
        share, decibel = (it.error or 0) / self._sum, self._decibels(it)
        cause, evidence = "weight_rounding", f"that is {share:.0%} of all layers' error"
        if _is_wrong(it):
            far = f"are {it.steps:.1f} quantization steps from the float ones" if it.steps else ""
            cause, evidence = "wrong_weights", f"its weights {far or 'give NaN or infinity'}"
        row = AdviceRow(
            self._name, **self._names(it), sqnr_db=decibel, cause=cause, evidence=evidence
        )
        row.balanced_sqnr_db, row.kl = decibel, it.measured if self._is_kl else None
        row.reason = "its gain was not measured"
        if cause != "wrong_weights" and (it.bits or 0) >= 8:
            row.remedy = f"leave {it.layer} in float"
        elif cause != "wrong_weights":
            override = Override.of(it.layer, {"weights": {"bits": 8}})
            row.remedy, row.override_text = f"give {it.layer} 8 bits", override.to_text()
            row.override = override.model_dump(exclude_unset=True)
        return row

    def _gap(self) -> Iterator[Finding]:
        whole, unpaired = self._ranking.whole, [it for it in self._ranking.layers if it.reason]
        both = f"the layers' errors add up to {self._text(self._sum)}, but the whole model has "
        both += self._text(whole)
        if self._cancels:
            yield Finding(
                code="weights_moved",
                severity="warning",
                model=self._name,
                message=f"{both}: {_CANCELLED}. No layer is ranked",
                advice="The weights were probably rescaled, rotated or trained. List the float "
                "model from after that step as the first model.",
            )
        elif not whole <= _FAR * self._sum and self._sum < _SATURATED:
            cause = "The model may quantize activations too, or may have been fine-tuned"
            if unpaired:
                cause = (
                    f"{counted(len(unpaired), 'layer')} could not be ranked, such as "
                    f"{unpaired[0].layer}"
                )
            yield Finding(
                code="unexplained_error",
                severity="info" if whole < self._harmful / 5 else "warning",
                model=self._name,
                message=f"{both}, so the ranking leaves most of the error out. {cause}",
                advice="Run `compare_weights` and `featuremap_similarity` to see where the two "
                "models differ.",
            )

    def _names(self, it: RankedLayer) -> Row:
        return {"layer": it.layer, "covers": [it.layer], "call": it.op.members[0].call}

    def _decibels(self, it: RankedLayer) -> float | None:
        return None if self._is_kl or it.error is None else decibels(it.error)

    def _text(self, error: float | None) -> str:
        return (
            f"a KL of {error:.3g}" if self._is_kl else f"an SQNR of {decibels(error or 0):.1f} dB"
        )


def _is_wrong(layer: RankedLayer) -> bool:
    return layer.error == math.inf or (layer.steps or 0) > _WRONG_STEPS
