"""The goals that the tuned model must reach, checked against named measurements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.analysis.scores.objections import could_ship, worsened
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.limits import Limit
from pipeline.core.measurements import TIMINGS
from pipeline.core.results import ALLOWED_KL, LAST_BIT, Gate, Measurement
from pipeline.metrics.intervals import Score, standard_error
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import Quality

SIZES, PLACEMENTS = ("file_bytes", "size_bytes"), ("partitions", "mac_share")
# Changed predictions go both ways, so a score falls by less than their share.
_CHANGES_PER_DROP = 3.0


class Attained(NamedTuple):
    goals: int  # the number of quality goals that are met
    is_enough: bool  # all are met or, without any, the model could ship


class Goals:
    """The user's goals. `limits`, on speed, size and placement, take priority over `quality`."""

    def __init__(self, name: str, options: TuneOptions) -> None:
        self._name, self.target, self.all = name, options.target, options.each()
        self._others = (*TIMINGS, *SIZES, *(PLACEMENTS if self.target else ()))
        self.limits = [goal for goal in self.all if goal.name in self._others]
        self.quality = [goal for goal in self.all if goal.name not in self._others]
        # What the search aims at for each goal's key. None means good enough to ship.
        self._aims: dict[str, Limit | None] = {goal.key: goal for goal in self.quality}
        self.stand_ins: dict[str, str] = {}  # the aims that replace a goal, in words
        self.scaled: dict[str, Limit] = {}  # goals rescaled to the search's samples

    def gates(self, goals: Sequence[Limit], measurements: Sequence[Measurement]) -> list[Gate]:
        return [goal.check(self._name, measurements) for goal in goals]

    def count_met(self, quality: Quality) -> int:
        goals = [self.scaled.get(goal.key, goal) for goal in self.quality]
        return sum(gate.passed for gate in self.gates(goals, quality.measurements))

    def excess(self, searched: Quality) -> float | None:
        """The trial's noise as a multiple of what the strictest aim allows, or None if unknown."""
        found = [self._excess(aim, searched) if aim else None for aim in self._aims_on(searched)]
        return max(filter(None, found), default=None)

    def _aims_on(self, searched: Quality) -> list[Limit | None]:
        ship = [Limit.of("max.kl", ALLOWED_KL)] * (searched.scores.scoring.task.error_name == "kl")
        return [*self._aims.values()] or [None, *ship]

    def _excess(self, aim: Limit, quality: Quality) -> float | None:
        value, score = aim.check(self._name, quality.measurements).found, quality.scores.metrics
        if value is None or aim.name not in score:
            return None
        margin, own = _margin(aim, quality), score[aim.name]
        if aim.name == "sqnr_db":
            return 10 ** min((aim.bound + margin - value) / 10, 30)
        best, sign = 0 if aim.side == "max_drop" else own.reference_value or 0, _sign(aim)
        lost, allowed = max(sign * (best - value) + margin, LAST_BIT), sign * (best - aim.bound)
        # The share of changed predictions grows with the square root of the noise.
        return (lost / allowed) ** (1 + own.is_share) if allowed > 0 else math.inf

    def are_safely_met(self, searched: Quality) -> bool:
        """Whether the aims are met with a margin for unseen samples. With no goal, whether it could
        ship."""
        return all(
            self._is_met(aim, searched, room=1) if aim else could_ship(searched.scores)
            for aim in self._aims_on(searched)
        )

    def attained(self, searched: Quality, held_out: Quality | None = None) -> Attained:
        """The goals that a trial meets. Each must hold on both sets of samples, since one trial in
        ten may pass on either by luck."""
        if held_out is None:
            return Attained(self.count_met(searched), self.are_safely_met(searched))
        if not self.quality:
            return Attained(0, could_ship(held_out.scores) and not any(worsened(searched.scores)))
        count = sum(
            self._is_met(goal, held_out, room=0) and self._is_backed(goal, searched, held_out)
            for goal in self.quality
        )
        return Attained(count, count == len(self.quality))

    def _is_backed(self, goal: Limit, searched: Quality, held_out: Quality) -> bool:
        """Whether the search's samples support the goal too. A substitute aim is only a guess, so a
        clear pass on the held-out labels overrules it."""
        aim = self._aims[goal.key]
        is_met = self._is_met(aim, searched, room=0) if aim else could_ship(searched.scores)
        return is_met or (aim is not goal and self._is_met(goal, held_out, room=2))

    def _is_met(self, goal: Limit, quality: Quality, room: int) -> bool:
        bound = goal.bound + room * _sign(goal) * _margin(goal, quality)
        return replace(goal, bound=bound).check(self._name, quality.measurements).passed

    def settle(self, searched: Quality, held_out: Quality) -> None:
        """Sets the aims from the float model's figures. If the search has no labels, it aims at
        agreement."""
        self._require_measurable(self.quality, held_out)
        scores = held_out.scores
        agreement = searched.scores.metrics.get(scores.scoring.task.agreement or "")
        for goal in self.quality:
            score = scores.metrics.get(goal.name)
            if score and goal.side == "min" and not score.higher_is_better:
                raise InputError(f"a lower {goal.name} is better, so write max.{goal.name}")
            if score and score.uses_labels and not scores.scoring.task.needs_labels:
                # Perplexity depends on the text as much as on the model, so aim at the same ratio.
                ratio = (searched.figures[goal.name] or 1) / (score.value or 1)
                self._aims[goal.key] = self.scaled[goal.key] = replace(
                    goal, bound=goal.bound * ratio
                )
            is_measured = goal.check(self._name, searched.measurements).measured
            if is_measured or score is None or score not in scores.of_task:
                continue
            if agreement and agreement.value is not None:
                self._aims[goal.key] = aim = _stand_in(goal, score, agreement)
                self.stand_ins[goal.key] = f"{aim.key}={aim.bound:.4g}"
            else:
                self._aims[goal.key], self.stand_ins[goal.key] = None, "a model that can ship"
        self._require_measurable([*filter(None, self._aims.values())], searched)

    @property
    def notes(self) -> list[str]:
        return [
            f"the search had no labels, so for {key} it aimed at {aim}"
            for key, aim in self.stand_ins.items()
        ]

    def _require_measurable(self, goals: Sequence[Limit], of_float_model: Quality) -> None:
        found = of_float_model.measurements
        for goal in goals:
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


def _sign(goal: Limit) -> int:
    """+1 if a higher value is better for this goal, and -1 otherwise."""
    return 1 if goal.side == "min" else -1


def _margin(goal: Limit, quality: Quality) -> float:
    if goal.name == "sqnr_db":
        return quality.margin_db
    score = quality.scores.metrics.get(goal.name)
    return standard_error(score, quality.scores.samples) if score else 0.0


def _stand_in(goal: Limit, of_float_model: Score, agreement: Score) -> Limit:
    drop = goal.bound if goal.side == "max_drop" else abs((of_float_model.value or 0) - goal.bound)
    changed = min(_CHANGES_PER_DROP * drop, 1)
    if agreement.higher_is_better:
        return Limit.of(f"min.{agreement.metric}", 1 - changed)
    return Limit.of(f"max.{agreement.metric}", changed)
