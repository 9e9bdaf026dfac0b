"""Chooses among the options that keep every layer on its fastest integer kernel."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

from pipeline.analysis.sensitivity import variants
from pipeline.analysis.sensitivity.variants import Recalibration, Rounded
from pipeline.core import progress
from pipeline.quantize.recipe import Activations, Override, Recipe, Weights
from pipeline.quantize.simulator.parts import Changes, Op, switched_on
from pipeline.tuning.forecast import Forecast

_METHODS = ("minmax", "percentile", "histogram")
_STRENGTHS = (0.5, 0.75)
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


class FreeRemedies:
    """`allowed_noise` is the most that the goals leave room for."""

    def __init__(self, forecast: Forecast, start: Recipe, allowed_noise: float) -> None:
        self._forecast, self._start, self._sim = forecast, start, forecast.sim
        self._noise = forecast.noises(self._variants())
        self._weight_step = 0
        for step in range(1, len(_WEIGHT_STEPS)):
            if self._of_weights(step) < (1 - _OF_ALL_WEIGHTS) * self._of_weights(self._weight_step):
                self._weight_step = step
        self._method = start.activations.calibration
        least = sum(min(self._choices(tensor).values()) for tensor in forecast.tensors)
        self._least_saving = _OF_WHAT_REMAINS * min(least, allowed_noise)

    def recipe(self, may_multiply: bool) -> tuple[Recipe, list[Override]]:
        """The overrides on calibration come apart, since they must follow all others to count."""
        strengths = {}
        for tensor in self._forecast.tensors:
            choices = self._choices(tensor)
            best = min(choices, key=choices.__getitem__)
            is_allowed = may_multiply or tensor.switches[0].by_writer
            if (
                best in _STRENGTHS
                and is_allowed
                and self._pays(choices[self._method], choices[best])
            ):
                strengths[tensor] = best
        equalized = [
            Override.of(
                tensor.products[0].members[0].layer, {"activations": {"equalize": strength}}
            )
            for tensor, strength in strengths.items()
        ]
        method = self._common_method(strengths)
        recipe = self._start.edited(
            activations={"calibration": method}, weights=_WEIGHT_STEPS[self._weight_step]
        )
        return recipe.with_overrides(equalized), self._calibration_overrides(method, strengths)

    def _common_method(self, equalized: Collection[Rounded]) -> str:
        """Equalisation was forecast with min-max, so with it no other becomes the rule."""
        rest = [tensor for tensor in self._forecast.tensors if tensor not in equalized]
        totals = {m: sum(self._noise[tensor, m] for tensor in rest) for m in _METHODS}
        best = "minmax" if equalized else min(totals, key=totals.__getitem__)
        return best if totals[best] < (1 - _OF_ALL_TENSORS) * totals[self._method] else self._method

    def _calibration_overrides(self, common: str, equalized: Collection[Rounded]) -> list[Override]:
        """An override sets every tensor that its layer reads or writes."""
        methods = dict.fromkeys(self._forecast.tensors, common)
        overrides = []
        for layer in self._forecast.subject.layers.values():
            touched = [tensor for tensor in methods if tensor.touches({layer.key})]
            if not touched or any(tensor in equalized for tensor in touched):
                continue
            now = sum(self._noise[tensor, methods[tensor]] for tensor in touched)
            then = {m: sum(self._noise[tensor, m] for tensor in touched) for m in _METHODS}
            best = min(then, key=then.__getitem__)
            # Clipping errs rarely and badly, so a few samples make it look better than it is.
            if self._pays(now, 2 * then[best]):
                overrides.append(
                    Override.of(layer.covers[0], {"activations": {"calibration": best}})
                )
                methods |= dict.fromkeys(touched, best)
        return overrides

    def _pays(self, before: float, after: float) -> bool:
        return before - after > max(_OF_ITS_OWN * before, self._least_saving)

    def _choices(self, tensor: Rounded) -> dict[Any, float]:
        """The noise of a tensor and its readers' weights, by calibration method or strength."""
        # Equalisation was forecast with plain rounding. Compensation removes a like share of both.
        kept = self._of_weights(self._weight_step) / (self._of_weights(_PLAIN_STEP) or 1)
        plain = sum(self._weight_noise(op, _PLAIN_STEP) for op in self._readers(tensor))
        choices: dict[Any, float] = {m: self._noise[tensor, m] + kept * plain for m in _METHODS}
        for strength in (s for s in _STRENGTHS if (tensor, s) in self._noise):
            weights = sum(self._noise[op, strength] for op in tensor.products)
            choices[strength] = self._noise[tensor, strength] + min(kept, 1) * weights
        return choices

    def _of_weights(self, step: int) -> float:
        if ("total", step) not in self._noise:
            noises = (self._weight_noise(op, step) for op in self._forecast.products)
            self._noise["total", step] = sum(noises)
        return self._noise["total", step]

    def _weight_noise(self, op: Op, step: int) -> float:
        return self._noise[op, self._weights(op, step).model_dump_json()]

    def _readers(self, tensor: Rounded) -> list[Op]:
        return [op for op in tensor.products if op in self._forecast.products]

    def _weights(self, op: Op, step: int) -> Weights:
        recipe = self._start.edited(weights=_WEIGHT_STEPS[step])
        return recipe.for_layer([member.layer for member in op.members]).weights

    def _activations(self, tensor: Rounded, method: str) -> Activations:
        recipe = self._start.edited(activations={"calibration": method})
        own = recipe.for_layer([member.layer for member in tensor.switches[0].members]).activations
        return own.model_copy(update={"bits": tensor.bits})

    def _variants(self) -> dict[Hashable, Changes]:
        forecast, sim = self._forecast, self._sim
        inputs = forecast.layer_inputs(with_products=True)
        found: dict[Hashable, Changes] = {}
        for op in progress.track(forecast.products, "trying weights", len(forecast.products)):
            for step in range(len(_WEIGHT_STEPS)):
                options = self._weights(op, step)
                if (label := (op, options.model_dump_json())) not in found:
                    found[label] = variants.with_weights(sim, op, options, inputs[op])
        ranges: dict[Hashable, Recalibration] = {}
        for tensor in forecast.tensors:
            found[tensor, self._start.activations.calibration] = switched_on(tensor.switches)
            for method in (m for m in _METHODS if (tensor, m) not in found):
                ranges[tensor, method] = Recalibration(tensor, self._activations(tensor, method))
            for strength in _STRENGTHS if self._may_equalize(tensor) else ():
                factors = variants.factors_for(sim, tensor, inputs, strength)
                options_of_range = self._activations(tensor, "minmax")
                ranges[tensor, strength] = Recalibration(tensor, options_of_range, factors)
                for op in tensor.products:
                    plain = self._weights(op, _PLAIN_STEP).model_copy(
                        update={"rounding": "nearest"}
                    )
                    found[op, strength] = variants.with_weights(sim, op, plain, inputs[op], factors)
        variants.observe(sim, forecast.calibration, list(ranges.values()))
        return found | {label: item.changes() for label, item in ranges.items()}

    def _may_equalize(self, tensor: Rounded) -> bool:
        is_done = tensor.is_equalized_by(self._start)
        return tensor.can_equalize and not is_done and self._readers(tensor) == tensor.products
