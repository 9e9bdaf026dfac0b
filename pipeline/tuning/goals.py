"""What the tuned model must reach."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.analysis.placement.target import Target
from pipeline.core.errors import InputError
from pipeline.core.results import LAST_BIT
from pipeline.tuning.quality import Quality


@dataclass(frozen=True)
class Check:
    goal: str
    wanted: float | str
    reached: float | str | None
    met: bool
    reason: str | None = None  # why it is not met, where the figure does not show that


@dataclass(frozen=True)
class Goals:
    min_sqnr_db: float | None = None
    min_agreement: float | None = None
    max_accuracy_drop: float | None = None
    min_speedup: float | None = None
    target: Target | None = None

    def of_quality(self, quality: Quality, with_margin: bool = False) -> list[Check]:
        checks = []
        for goal in ("min_sqnr_db", "min_agreement", "max_accuracy_drop"):
            wanted, reached = getattr(self, goal), getattr(quality, goal[len("min_") :])
            if wanted is not None:
                margin = quality.margin_db if with_margin and goal == "min_sqnr_db" else 0
                sign = 1 if goal.startswith("min") else -1
                met = reached is not None and sign * (reached - wanted) >= margin - LAST_BIT
                checks.append(Check(goal, wanted, reached, met))
        return checks

    def are_safely_met(self, quality: Quality) -> bool:
        """With room for samples that the search has not seen. No goal means good enough to ship."""
        checks = self.of_quality(quality, with_margin=True)
        return all(check.met for check in checks) if checks else quality.could_ship

    def shortfall_db(self, quality: Quality) -> float:
        if self.min_sqnr_db is None or quality.sqnr_db is None:
            return 0.0
        return self.min_sqnr_db + quality.margin_db - quality.sqnr_db

    def require_measurable(self, of_float_model: Quality) -> None:
        for check in self.of_quality(of_float_model):
            if check.reached is None:
                reason = of_float_model.reasons[check.goal[len("min_") :]]
                raise InputError(f"{check.goal} cannot be measured: {reason}. Choose another goal.")
