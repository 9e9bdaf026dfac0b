"""What the tuned model must reach. It sees only named measurements."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.analysis.scores.objections import could_ship
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.limits import Limit
from pipeline.core.measurements import TIMINGS
from pipeline.core.results import Gate, Measurement
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import Quality

SIZES, PLACEMENTS = ("file_bytes", "size_bytes"), ("partitions", "mac_share")


class Goals:
    """Those of speed, size and placement are `limits`, and come before those of `quality`."""

    def __init__(self, name: str, options: TuneOptions) -> None:
        self._name, self.target, self.all = name, options.target, options.each()
        self._others = (*TIMINGS, *SIZES, *(PLACEMENTS if self.target else ()))
        self.limits = [goal for goal in self.all if goal.name in self._others]
        self.quality = [goal for goal in self.all if goal.name not in self._others]
        floors = (it.bound for it in self.quality if (it.side, it.name) == ("min", "sqnr_db"))
        self.min_sqnr_db = max(floors, default=None)

    def gates(self, goals: Sequence[Limit], measurements: Sequence[Measurement]) -> list[Gate]:
        return [goal.check(self._name, measurements) for goal in goals]

    def count_met(self, quality: Quality) -> int:
        return sum(gate.passed for gate in self.gates(self.quality, quality.measurements))

    def are_safely_met(self, quality: Quality) -> bool:
        """With room for samples that the search has not seen. No goal means good enough to ship."""
        if not self.quality:
            return could_ship(quality.scores)
        return self.count_met(quality) == len(self.quality) and self.shortfall_db(quality) <= 0

    def shortfall_db(self, quality: Quality) -> float:
        if self.min_sqnr_db is None or quality.figures["sqnr_db"] is None:
            return 0.0
        return float(self.min_sqnr_db + quality.margin_db - quality.figures["sqnr_db"])

    def require_measurable(self, of_float_model: Quality) -> None:
        found = of_float_model.measurements
        for goal in self.quality:
            if goal.check(self._name, found).measured:
                continue
            own = [it for it in found if it.name == goal.name]
            known = [*dict.fromkeys(it.name for it in found), *self._others]
            reason = next((it.reason for it in own if it.reason), None) or (
                "it is measured against the float model already, so give it a `min` or a `max`"
                if own
                else f"no metric has that name. {did_you_mean(goal.name, known)}"
            )
            raise InputError(f"choose another goal, since {goal.key} cannot be measured: {reason}")
