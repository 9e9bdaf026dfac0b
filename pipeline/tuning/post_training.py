"""Chooses among the post-training algorithms, which keep every layer on its fastest kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from pipeline.quantize.plan import Plan, QuantizedTensor
from pipeline.quantize.recipe import Override, Recipe, Weights
from pipeline.quantize.simulator.parts import Op
from pipeline.tuning.forecast import Forecast, equalized_inputs

_METHODS = ("minmax", "percentile", "histogram")
_STRENGTHS = (0.5, 0.75)  # of equalisation
_WEIGHT_STEPS: tuple[dict[str, Any], ...] = (
    {},
    {"per_channel": True},
    {"per_channel": True, "bias_correction": True},
    {"per_channel": True, "bias_correction": True, "rounding": "compensated"},
)
_PLAIN_STEP = 2
# Forecasts are noisy, and each change makes the recipe longer. So it must save this much:
_OF_ALL_WEIGHTS, _OF_ALL_TENSORS = 0.03, 0.1
_OF_ITS_OWN, _OF_WHAT_REMAINS = 0.15, 0.01


class PostTraining:
    """`allowed_noise` is the most that the goals leave room for."""

    def __init__(self, forecast: Forecast, start: Recipe, allowed_noise: float) -> None:
        self._forecast, self._start, self._method = forecast, start, start.activations.calibration
        self._plan = forecast.calibrator.plan(start)
        self._recipes = [start.edited(weights=step) for step in _WEIGHT_STEPS]
        self._noise = forecast.noises(self._plans())
        totals = [
            sum(self._noise[op, self._weights(op, step)] for op in self._plan.weights)
            for step in range(len(_WEIGHT_STEPS))
        ]
        self._step = 0
        for step, total in enumerate(totals):
            self._step = step if total < (1 - _OF_ALL_WEIGHTS) * totals[self._step] else self._step
        # Equalisation is forecast with plain rounding. GPTQ removes a like share with and without.
        kept = totals[self._step] / (totals[_PLAIN_STEP] or 1)
        self._choices = {
            tensor: self._choices_of(tensor, kept) for tensor in self._plan.activations
        }
        least = sum(min(own.values()) for own in self._choices.values())
        self._least_saving = _OF_WHAT_REMAINS * min(least, allowed_noise)

    def recipe(self, may_multiply: bool) -> tuple[Recipe, list[Override]]:
        """The overrides on calibration come apart, since they must follow all others to count."""
        equalized = {}
        for tensor, noise in self._choices.items():
            best = min(noise, key=noise.__getitem__)
            is_allowed = best in _STRENGTHS and (may_multiply or tensor.by_writer)
            if is_allowed and self._pays(noise[self._method], noise[best]):
                layer = tensor.consumers[0].covers[0]
                equalized[tensor] = Override.of(layer, {"activations": {"equalize": best}})
        # Equalisation was forecast with min-max, so with it no other method becomes the rule.
        totals = self._totals([tensor for tensor in self._choices if tensor not in equalized])
        best = "minmax" if equalized else min(totals, key=totals.__getitem__)
        method = (
            best if totals[best] < (1 - _OF_ALL_TENSORS) * totals[self._method] else self._method
        )
        recipe = self._recipes[self._step].edited(activations={"calibration": method})
        return recipe.with_overrides(list(equalized.values())), self._by_layer(method, equalized)

    def _by_layer(self, common: str, equalized: Collection[QuantizedTensor]) -> list[Override]:
        """An override sets the method of every tensor that its layer reads or writes."""
        methods, overrides = dict.fromkeys(self._choices, common), []
        touched: dict[str, dict[QuantizedTensor, None]] = defaultdict(dict)
        for tensor in methods:
            for op in filter(None, (self._forecast.writer_of(tensor), *tensor.consumers)):
                touched[op.covers[0]][tensor] = None
        for layer, tensors in touched.items():
            now, then = sum(self._noise[t, methods[t]] for t in tensors), self._totals(tensors)
            best = min(then, key=then.__getitem__)
            # Clipping errs rarely and badly, so a few samples make it look better than it is.
            if self._pays(now, 2 * then[best]) and not any(t in equalized for t in tensors):
                overrides.append(Override.of(layer, {"activations": {"calibration": best}}))
                methods |= dict.fromkeys(tensors, best)
        return overrides

    def _totals(self, tensors: Collection[QuantizedTensor]) -> dict[str, float]:
        return {method: sum(self._noise[t, method] for t in tensors) for method in _METHODS}

    def _pays(self, before: float, after: float) -> bool:
        return before - after > max(_OF_ITS_OWN * before, self._least_saving)

    def _choices_of(self, tensor: QuantizedTensor, kept: float) -> dict[Any, float]:
        """The noise of a tensor and its readers' weights, by calibration method or strength."""
        plain = sum(self._noise[op, self._weights(op, _PLAIN_STEP)] for op in tensor.products)
        choices: dict[Any, float] = {m: self._noise[tensor, m] + kept * plain for m in _METHODS}
        for strength in (s for s in _STRENGTHS if (tensor, s) in self._noise):
            weights = sum(self._noise[op, strength] for op in tensor.products)
            choices[strength] = self._noise[tensor, strength] + min(kept, 1) * weights
        return choices

    def _weights(self, op: Op, step: int) -> Weights:
        return self._recipes[step].for_layer(op.covers).weights

    def _plans(self) -> dict[Hashable, Plan]:
        plans: dict[Hashable, Plan] = {}
        for op, given in equalized_inputs(self._plan).items():
            for options in (self._weights(op, step) for step in range(len(_WEIGHT_STEPS))):
                plans[op, options] = Plan(given.activations, {op: options})
        for method in _METHODS:
            plan = self._forecast.calibrator.plan(
                self._start.edited(activations={"calibration": method})
            )
            for tensor, own in zip(self._plan.activations, plan.activations.values(), strict=True):
                plans[tensor, method] = Plan({tensor: own})
        for tensor, now in self._plan.activations.items():
            for strength in _STRENGTHS if tensor.can_equalize and not now.equalize else ():
                own = plans[tensor, "minmax"].activations[tensor]
                equalized = {tensor: own.model_copy(update={"equalize": strength})}
                plans[tensor, strength] = Plan(equalized)
                for op in tensor.products:
                    plain = self._weights(op, _PLAIN_STEP).model_copy(
                        update={"rounding": "nearest"}
                    )
                    plans[op, strength] = Plan(equalized, {op: plain})
        return plans
