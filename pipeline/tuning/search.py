"""The order of the search: what is free, then the cheapest raises, then what the limits allow."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from pipeline.analysis.kernels.saturation import check_saturation, saturated_layers
from pipeline.quantize.recipe import Override, Recipe
from pipeline.tuning.forecast import Forecast
from pipeline.tuning.free_remedies import FreeRemedies
from pipeline.tuning.goals import Goals
from pipeline.tuning.ladder import Ladder, Raise, Rung
from pipeline.tuning.raising import make_ladder
from pipeline.tuning.trials import Trial, Workshop

_SIMULATIONS_A_CLIMB, _CLIMBS, _STEPS_BACK = 6, 4, 2
_FIRST_STEP_DB, _CLOSE_DB = 0.5, 1.0
_BLIND_STEP_DB = 3.0  # where no SQNR goal says how far there is to go
_AS_GOOD = 1.25  # of the noise: a remedy may pay only once other errors are gone
_SPEED_MARGIN = 1.03


class OutOfTimeError(Exception):
    pass


class Search:
    def __init__(self, workshop: Workshop, goals: Goals, deadline: float) -> None:
        self._shop, self._goals, self._deadline = workshop, goals, deadline
        self.ran_out_of_time = False
        self._base, self._last_overrides = Recipe(), list[Override]()

    def run(self, start: Recipe) -> Trial:
        """The best trial. All that were built have been timed together."""
        first = self._shop.trial("start", start)
        self._shop.build(first)
        try:
            base = self._try_free(self._without_saturation(first))
            if not any(
                map(self._has_quality, filter(self._shop.stays_on_target, self._shop.built))
            ):
                self._try_raising(base)
        except OutOfTimeError:
            self.ran_out_of_time = True
        self._shop.time(self._shop.built)
        return max(self._shop.built, key=self._merit)

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        """The target and the speed are limits. Within them count goals, cost and quality."""
        assert trial.real is not None
        limits = self._shop.stays_on_target(trial), self._shop.is_fast_enough(trial)
        met = sum(check.met for check in self._goals.of_quality(trial.real))
        is_safe = self._has_quality(trial)
        return *limits, met, is_safe, -trial.cost * is_safe, -trial.real.noise

    def _without_saturation(self, first: Trial) -> Trial:
        assert first.onnx is not None
        if not saturated_layers(check_saturation("", first.onnx, self._shop.judge.data)):
            return first
        recipe = first.recipe.edited(weights={"range": "reduced"})
        own = [o.match for o in recipe.overrides if "range" in o.weights.model_fields_set]
        reduced = [
            Override.model_validate({"match": m, "weights": {"range": "reduced"}}) for m in own
        ]
        return self._built(self._shop.trial("7-bit weights", recipe.with_overrides(reduced)))

    def _try_free(self, start: Trial) -> Trial:
        allowed = self._goals.min_sqnr_db
        allowed_noise = math.inf if allowed is None else 10 ** (-allowed / 10)
        remedies = FreeRemedies(self._forecast(start), start.recipe, allowed_noise)
        for name, may_multiply in (("free remedies", True), ("free remedies, folded only", False)):
            self._base, self._last_overrides = remedies.recipe(may_multiply)
            trial = self._built(
                self._shop.trial(name, self._recipe(frozenset())), even_if_late=True
            )
            if trial.real and start.real and self._shop.stays_on_target(trial):
                if trial.real.noise <= _AS_GOOD * start.real.noise:
                    return trial
                break
        self._base, self._last_overrides = start.recipe, []
        return start

    def _try_raising(self, base: Trial) -> None:
        target = self._goals.target
        integers_only = bool(target and target.computes_in_integers)
        ladder = make_ladder(self._forecast(base), base.recipe, integers_only)
        for _ in range(_CLIMBS):
            trial = self._built(self._climb(ladder, base))
            banned = self._to_blame(trial, ladder)
            if not banned and self._is_too_slow(trial, base):
                self._step_back(ladder, base, trial)
                if any(item.level != "uint8" for item in trial.rung):
                    banned = ladder.at_levels(("float", "16 bits"))
            if not banned or any(map(self._is_all_well, self._shop.built)):
                return
            ladder = ladder.without(banned)

    def _climb(self, ladder: Ladder, base: Trial) -> Trial:
        """The lowest rung that meets the goals in simulation, or else the best that was reached."""
        assert base.real is not None
        failing, passing = ladder.noise(frozenset()), None
        best, quality, step = base, base.real, _FIRST_STEP_DB
        for _ in range(_SIMULATIONS_A_CLIMB):
            shortfall = self._goals.shortfall_db(quality)
            gain = min(max(shortfall, step) if shortfall > 0 else 2 * step * _BLIND_STEP_DB, 200)
            level = math.sqrt(failing * passing) if passing else failing * 10 ** (-gain / 10)
            if self._is_late():
                break
            trial = self._raised(ladder, ladder.rung(level))
            quality, reached = self._shop.simulate(trial), ladder.noise(trial.rung)
            if self._goals.are_safely_met(quality):
                best, passing = trial if not passing or trial.cost < best.cost else best, level
                if -_CLOSE_DB < self._goals.shortfall_db(quality) < 0:
                    break
            else:
                best, failing, step = best if passing else trial, min(level, reached), 2 * step
            if reached > level or (passing and failing < passing * 10 ** (_CLOSE_DB / 10)):
                break
        return best

    def _to_blame(self, trial: Trial, ladder: Ladder) -> Sequence[Raise]:
        """The raises that may have cost the trial its place on the target, or its session."""
        if trial.onnx and self._shop.stays_on_target(trial):
            return []
        left = self._shop.left_target(trial)
        own = [item for item in trial.rung if item.layer in left and item.level != "uint8"]
        if own and len(own) < sum(item.level != "uint8" for item in trial.rung):
            return own
        return ladder.at_levels({item.level for item in trial.rung} - {"uint8"} or {"uint8"})

    def _is_too_slow(self, trial: Trial, base: Trial) -> bool:
        if self._goals.min_speedup is None or trial is base:
            return False
        self._shop.time([base, trial])
        return self._shop.is_fast_enough(base) and not self._shop.is_fast_enough(trial)

    def _step_back(self, ladder: Ladder, base: Trial, slow: Trial) -> None:
        """Spends what the speed goal leaves, with time taken as linear in the ladder's cost."""
        for _ in range(_STEPS_BACK):
            fastest, slowest = base.least_speedup, slow.least_speedup
            if not (fastest and slowest and self._goals.min_speedup):
                return
            allowed = 1 / (_SPEED_MARGIN * self._goals.min_speedup) - 1 / fastest
            share = allowed / (1 / slowest - 1 / fastest)
            slow = self._built(self._raised(ladder, ladder.rung(0, share * slow.cost)))
            if not slow.onnx or not self._is_too_slow(slow, base):
                return

    def _raised(self, ladder: Ladder, rung: Rung) -> Trial:
        number = 1 + sum(bool(trial.rung) for trial in self._shop.trials)
        return self._shop.trial(f"raised {number}", self._recipe(rung), rung, ladder.cost(rung))

    def _recipe(self, rung: Rung) -> Recipe:
        return self._base.with_overrides(
            [*(r.override for r in sorted(rung)), *self._last_overrides]
        )

    def _forecast(self, trial: Trial) -> Forecast:
        self._require_time()
        return Forecast(
            self._shop.graph(trial), self._shop.calibrator, self._shop.judge, self._is_late
        )

    def _built(self, trial: Trial, even_if_late: bool = False) -> Trial:
        """Work that is nearly done is finished: a recipe is of no use until it is verified."""
        if not (even_if_late or trial.simulated or trial.onnx):
            self._require_time()
        self._shop.build(trial)
        return trial

    def _has_quality(self, trial: Trial) -> bool:
        return trial.real is not None and self._goals.are_safely_met(trial.real)

    def _is_all_well(self, trial: Trial) -> bool:
        shop = self._shop
        return (
            self._has_quality(trial) and shop.stays_on_target(trial) and shop.is_fast_enough(trial)
        )

    def _is_late(self) -> bool:
        self.ran_out_of_time |= time.monotonic() > self._deadline
        return self.ran_out_of_time

    def _require_time(self) -> None:
        if self._is_late():
            raise OutOfTimeError
