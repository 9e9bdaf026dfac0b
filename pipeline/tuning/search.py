"""The order of the search: post-training algorithms, mixed precision, and then the limits."""

from __future__ import annotations

import math
import time

from pipeline.analysis.kernels.saturation import check_saturation, saturated_layers
from pipeline.core.measurements import TIMINGS
from pipeline.core.results import Gate
from pipeline.quantize.recipe import Override, Recipe
from pipeline.tuning.forecast import Forecast
from pipeline.tuning.goals import Goals
from pipeline.tuning.mixed_precision import Assignment, MixedPrecision, Precision
from pipeline.tuning.post_training import PostTraining
from pipeline.tuning.precision_costs import mixed_precision
from pipeline.tuning.trials import Trial, Trials

_SIMULATIONS_A_ROUND, _ROUNDS, _STEPS_BACK = 6, 4, 2
_FIRST_STEP_DB, _CLOSE_DB = 0.5, 1.0
_BLIND_STEP_DB = 3.0  # where no SQNR goal says how far there is to go
_AS_GOOD = 1.25  # of the noise: a remedy may pay only once other errors are gone
_LIMIT_MARGIN = 1.03


class OutOfTimeError(Exception):
    pass


class Search:
    def __init__(self, trials: Trials, goals: Goals, deadline: float) -> None:
        self._trials, self._goals, self._deadline = trials, goals, deadline
        self._forecast = Forecast(trials.calibrator, trials.evaluator, self._is_late)
        self.ran_out_of_time = False
        self._base, self._last_overrides = Recipe(), list[Override]()

    def run(self, start: Recipe) -> Trial:
        """The best trial. All that were built have been timed together."""
        trials = self._trials
        trials.build(first := trials.add(Trial("start", start)))
        try:
            base = self._with_algorithms(self._without_saturation(first))
            if not any(self._has_quality(it) and it.stays_on_target for it in trials.built):
                self._mix_precisions(base)
        except OutOfTimeError:
            self.ran_out_of_time = True
        trials.time(trials.built)
        return max(trials.built, key=self._merit)

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        """The target and the limits come first. Within them count goals, cost and quality."""
        assert trial.quality is not None
        limits = trial.stays_on_target, sum(gate.passed for gate in self._limits(trial))
        met, is_safe = self._goals.count_met(trial.quality), self._has_quality(trial)
        return *limits, met, is_safe, -trial.cost * is_safe, -trial.quality.noise

    def _without_saturation(self, first: Trial) -> Trial:
        assert first.onnx is not None
        if not saturated_layers(check_saturation("", first.onnx, self._trials.evaluator.data)):
            return first
        reduced = {"weights": {"range": "reduced"}}
        own = [o.match for o in first.recipe.overrides if "range" in o.weights.model_fields_set]
        overrides = [Override.model_validate({"match": match, **reduced}) for match in own]
        recipe = first.recipe.edited(**reduced).with_overrides(overrides)
        return self._built(self._trials.add(Trial("7-bit weights", recipe)))

    def _with_algorithms(self, start: Trial) -> Trial:
        self._require_time()
        least_db = self._goals.min_sqnr_db
        allowed_noise = math.inf if least_db is None else 10 ** (-least_db / 10)
        algorithms = PostTraining(self._forecast, start.recipe, allowed_noise)
        for may_multiply in (True, False):
            self._base, self._last_overrides = algorithms.recipe(may_multiply)
            name = "post-training" if may_multiply else "post-training, folded only"
            self._trials.build(trial := self._trials.add(Trial(name, self._recipe(frozenset()))))
            if trial.onnx and trial.quality and start.quality and trial.stays_on_target:
                if trial.quality.noise <= _AS_GOOD * start.quality.noise:
                    return trial
                break
        self._base, self._last_overrides = start.recipe, []
        return start

    def _mix_precisions(self, base: Trial) -> None:
        self._require_time()
        integers_only = bool(self._goals.target and self._goals.target.computes_in_integers)
        choices = mixed_precision(self._forecast, base.recipe, integers_only)
        for _ in range(_ROUNDS):
            trial = self._built(self._cheapest(choices, base))
            banned = self._to_blame(trial, choices)
            if not banned and (share := self._share_allowed(trial, base)) < 1:
                self._step_back(choices, base, share * trial.cost)
                if any(item.level != "uint8" for item in trial.assignment):
                    banned = choices.at_levels(("float", "16 bits"))
            if not banned or any(map(self._is_all_well, self._trials.built)):
                return
            choices = choices.without(banned)

    def _cheapest(self, choices: MixedPrecision, base: Trial) -> Trial:
        """The cheapest that meets the goals in simulation, or else the best that was reached."""
        assert base.quality is not None
        failing, passing = choices.noise(frozenset()), None
        best, quality, step = base, base.quality, _FIRST_STEP_DB
        for _ in range(_SIMULATIONS_A_ROUND):
            shortfall = self._goals.shortfall_db(quality)
            gain = min(max(shortfall, step) if shortfall > 0 else 2 * step * _BLIND_STEP_DB, 200)
            noise = math.sqrt(failing * passing) if passing else failing * 10 ** (-gain / 10)
            if self._is_late():
                break
            trial = self._mixed(choices, choices.assign(noise))
            quality, reached = self._trials.simulate(trial), choices.noise(trial.assignment)
            if self._goals.are_safely_met(quality):
                best, passing = trial if not passing or trial.cost < best.cost else best, noise
                if -_CLOSE_DB < self._goals.shortfall_db(quality) < 0:
                    break
            else:
                best, failing, step = best if passing else trial, min(noise, reached), 2 * step
            is_narrow = passing and failing < passing * 10 ** (_CLOSE_DB / 10)
            if reached > noise * (1 + 1e-9) or is_narrow:
                break
        return best

    def _to_blame(self, trial: Trial, choices: MixedPrecision) -> set[Precision]:
        """What may have cost the trial its place on the target, or made the runtime refuse it."""
        if trial.onnx and trial.stays_on_target:
            return set()
        wider = {item for item in trial.assignment if item.level != "uint8"}
        own = {item for item in wider if item.layer in trial.left_target}
        if own and own < wider:
            return own
        return choices.at_levels({item.level for item in wider} or {"uint8"})

    def _share_allowed(self, trial: Trial, base: Trial) -> float:
        """How much of the trial's cost the limits leave, with time and size taken as linear in it.
        A limit that the base breaks too is out of reach, and does not count."""
        if trial is not base and any(limit.name in TIMINGS for limit in self._goals.limits):
            self._trials.time([base, trial])
        shares = [1.0]
        for goal, low, high in zip(
            self._goals.limits, *map(self._limits, (base, trial)), strict=True
        ):
            if low.passed and not high.passed and low.found and high.found:
                power = -1 if goal.side == "min" else 1  # a speed's inverse is a time
                start, end, bound = (it**power for it in (low.found, high.found, goal.bound))
                shares.append((bound / _LIMIT_MARGIN - start) / (end - start))
        return min(shares)

    def _step_back(self, choices: MixedPrecision, base: Trial, most_cost: float) -> None:
        for _ in range(_STEPS_BACK):
            trial = self._built(self._mixed(choices, choices.assign(0, most_cost)))
            if not trial.onnx or (share := self._share_allowed(trial, base)) >= 1:
                return
            most_cost = share * trial.cost

    def _mixed(self, choices: MixedPrecision, chosen: Assignment) -> Trial:
        number = 1 + sum(bool(trial.assignment) for trial in self._trials.all)
        name = f"mixed precision {number}"
        return self._trials.add(Trial(name, self._recipe(chosen), chosen, choices.cost(chosen)))

    def _recipe(self, chosen: Assignment) -> Recipe:
        overrides = [item.override for item in sorted(chosen)]
        return self._base.with_overrides([*overrides, *self._last_overrides])

    def _built(self, trial: Trial) -> Trial:
        """Work that is nearly done is finished: a recipe is of no use until it is verified."""
        if not trial.quality:
            self._require_time()
        self._trials.build(trial)
        return trial

    def _limits(self, trial: Trial) -> list[Gate]:
        """A noisy timing still guides the search, though it will not pass the final check."""
        found = [it.model_copy(update={"noise": None}) for it in self._trials.measurements(trial)]
        return self._goals.gates(self._goals.limits, found)

    def _has_quality(self, trial: Trial) -> bool:
        return trial.quality is not None and self._goals.are_safely_met(trial.quality)

    def _is_all_well(self, trial: Trial) -> bool:
        is_within = trial.stays_on_target and all(gate.passed for gate in self._limits(trial))
        return is_within and self._has_quality(trial)

    def _is_late(self) -> bool:
        self.ran_out_of_time |= time.monotonic() > self._deadline
        return self.ran_out_of_time

    def _require_time(self) -> None:
        if self._is_late():
            raise OutOfTimeError
