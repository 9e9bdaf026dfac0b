"""Decides which recipes are built, and in which order. It never sees the held-out samples."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pipeline.analysis.kernels.saturation import check_saturation, saturated_layers
from pipeline.core.limits import Limit
from pipeline.core.measurements import TIMINGS
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.options import recipe_for
from pipeline.tuning import moves
from pipeline.tuning.goals import Goals
from pipeline.tuning.trials import Trial, Trials

_LEAST_SAVED_BY_LINEARS = 0.05  # below this share of the time, `dynamic` is not worth a trial
_ON_FLOATS = {"arithmetic": "float"}


class OutOfTimeError(Exception):
    pass


class Search:
    def __init__(self, trials: Trials, goals: Goals, deadline: float) -> None:
        self._trials, self._goals, self._deadline = trials, goals, deadline
        self._limits, self.ran_out_of_time = goals.limits, False
        # Looked up late, since a target's first recipe changes it.
        self._runs = lambda **groups: trials.calibrator.sim.support.runs(**groups)

    def run(self, start: Recipe) -> None:
        """Builds the trials, and finally times them all together."""
        trials, target = self._trials, self._goals.target
        first = trials.build("start", start)
        with suppress(OutOfTimeError):
            recipe, base = self._with_algorithms(first)
            if target and target.computes_in_integers:
                self._widen(recipe)
            else:
                self._mix_arithmetic(recipe, base)
        trials.time(trials.built)

    def finalists(self, favourite: Trial) -> Iterator[Trial]:
        """The trials to score on the held-out samples."""
        return (it for it in self._trials.built if it is favourite or not self.is_late())

    def is_late(self) -> bool:
        """Whether time is up. It records that in the result, so call it only before optional
        work."""
        self.ran_out_of_time = time.monotonic() > self._deadline
        return self.ran_out_of_time

    def _with_algorithms(self, first: Trial) -> tuple[Recipe, Trial]:
        assert first.model is not None
        kernels = check_saturation("", first.model, self._trials.evaluator.data)
        recipe = moves.with_algorithms(first.recipe, bool(saturated_layers(kernels)))
        recipe = recipe_for(recipe, self._goals.target)
        base = self._build("post-training", recipe)
        if base.off_target:  # the multiplications by channel factors may be the cause
            plain = recipe.edited(activations={"equalize": 0.0})
            other = self._build("post-training, not equalised", plain)
            if other.model and other.misplacement < base.misplacement:
                recipe, base = plain, other
        self._trials.best_placed = min(self._trials.built, key=lambda it: it.misplacement)
        return recipe, base

    def _mix_arithmetic(self, recipe: Recipe, base: Trial) -> None:
        # Weight-only quantization runs at float speed, so at least one trial is not slower.
        if has_floats := self._runs(activations=_ON_FLOATS):
            self._build("weights only", recipe.edited(activations=_ON_FLOATS))
        integer = recipe.edited(activations={"arithmetic": "integer"})
        calibrator = self._trials.calibrator
        linears = (op for op in calibrator.sim.products if op.product and not op.product.kernel)
        saved = sum(map(calibrator.statistics.costs.saved_by_integers, linears))
        if saved > _LEAST_SAVED_BY_LINEARS and self._runs(activations={"dynamic": True}):
            self._build("dynamic", integer.edited(activations={"dynamic": True}))
        if self._is_far_enough(base) and self._runs(activations={"arithmetic": "integer"}):
            self._build("integer", integer)
            self._bisect("price", moves.at_other_prices(recipe, faster=True))
        self._drop_hopeless_limits()
        if not self._is_far_enough(base):
            self._bisect("price", moves.at_other_prices(recipe, faster=False))
        if not self._is_done():
            recipes = moves.with_float_layers(calibrator, recipe)
            within = self._bisect("mixed precision", recipes)
            if within and has_floats and not self._is_done():  # that may still fit a limit on size
                last = within[-1].edited(activations=_ON_FLOATS)
                self._build("mixed precision", last, is_numbered=True)

    def _widen(self, recipe: Recipe) -> None:
        self._drop_hopeless_limits()
        kept: set[str] = set()
        while self._runs(activations={"bits": 16}) and not self._is_done():
            recipes = moves.with_16_bits(self._trials.calibrator, recipe, kept)
            self._bisect("mixed precision", recipes)
            left = {layer for it in self._trials.built for layer in self._trials.left_target(it)}
            if left <= kept:
                return
            kept |= left

    def _bisect(self, name: str, recipes: Sequence[Recipe]) -> Sequence[Recipe]:
        """Finds the first recipe that meets the quality goals or breaks a limit, and returns the
        recipes before it."""

        def is_far_enough(recipe: Recipe) -> bool:
            return self._is_far_enough(self._build(name, recipe, is_numbered=True))

        def looks_good(recipe: Recipe) -> bool:
            if self.is_late():
                raise OutOfTimeError
            quality = self._trials.simulated(recipe)
            return quality is not None and self._goals.are_safely_met(quality)

        low, high = 0, len(recipes)
        # Slow to lower, so simulate first.
        if recipes and self._trials.calibrator.fused.source_graph():
            at = bisect_left(recipes, True, hi=high - 1, key=looks_good)
            trial = self._build(name, recipes[at], is_numbered=True)
            if self._has_quality(trial) and self._is_within_limits(trial):
                return recipes[:at]
            low, high = (low, at) if self._is_far_enough(trial) else (at + 1, high)
        return recipes[: bisect_left(recipes, True, low, high, key=is_far_enough)]

    def _drop_hopeless_limits(self) -> None:
        """Stops pursuing limits that no trial meets, so that they do not cost quality as well. Call
        it once the fastest and smallest trials are built."""
        self._limits = [
            limit
            for limit in self._limits
            if any(self._keeps(trial, [limit]) for trial in self._trials.built)
        ]

    def _is_far_enough(self, trial: Trial) -> bool:
        return self._has_quality(trial) or not self._is_within_limits(trial)

    def _is_done(self) -> bool:
        return any(map(self._is_within_limits, filter(self._has_quality, self._trials.built)))

    def _has_quality(self, trial: Trial) -> bool:
        return trial.quality is not None and self._goals.are_safely_met(trial.quality)

    def _is_within_limits(self, trial: Trial) -> bool:
        is_placed = trial.quality is not None and self._trials.stays_on_target(trial)
        return is_placed and self._keeps(trial, self._limits)

    def _keeps(self, trial: Trial, limits: Sequence[Limit]) -> bool:
        if not trial.timing and any(limit.name in TIMINGS for limit in limits):
            self._trials.time([it for it in self._trials.built if not it.timing])
        return self._trials.count_kept(trial, limits) == len(limits)

    def _build(self, name: str, recipe: Recipe, is_numbered: bool = False) -> Trial:
        if self.is_late():
            raise OutOfTimeError
        number = 1 + sum(it.name.startswith(name) for it in self._trials.all)
        return self._trials.build(f"{name} {number}" if is_numbered else name, recipe)
