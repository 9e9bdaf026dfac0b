"""Forecasts the error that each layer and tensor would add under other options."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress

from pipeline.analysis.sensitivity.estimates import Estimator, NoGradientsError
from pipeline.analysis.sensitivity.measuring import Label, Meter
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.plan import Plan, QuantizedTensor
from pipeline.quantize.simulator.parts import Op
from pipeline.tuning.quality import Evaluator

_PROBES = 2
_HOPELESS = 1e6  # stands for an infinite error, which sums and differences cannot take


class Forecast:
    """The errors of separate roundings add up, near enough. So each is forecast on its own, and a
    remedy shows its worth even while a larger error elsewhere hides it from a measurement."""

    def __init__(
        self, calibrator: Calibrator, evaluator: Evaluator, is_late: Callable[[], bool]
    ) -> None:
        self.calibrator, self.sim, self._is_late = calibrator, calibrator.sim, is_late
        paths, task = evaluator.paths, evaluator.ranking
        graph = task.evidence.model.layer_graph(task.evidence.batch)
        axes = {path: task.ranked_axis(graph, path) for path in paths if evaluator.are_floats}
        self._meter = Meter(self.sim, evaluator.data, paths, axes, task)

    def noises(self, plans: Mapping[Label, Plan]) -> dict[Label, float]:
        """Of the weights in each plan or, where it has none, of its activations.

        Those that the gradients say nothing of are measured.
        """
        variants = dict(zip(plans, self.calibrator.changes(list(plans.values())), strict=True))
        for label in (label for label, plan in plans.items() if plan.weights):
            variants[label] = {n: it for n, it in variants[label].items() if not isinstance(it, Op)}
        found = dict.fromkeys(variants, math.nan)
        with suppress(NoGradientsError):
            if self._meter.axes:
                estimator = Estimator(self._meter, _PROBES, balanced=True)
                found = estimator.noises(variants, is_late=self._is_late)
        if unknown := {label: variants[label] for label, n in found.items() if math.isnan(n)}:
            found |= {n: it.balanced.noise for n, it in self._meter.measure(unknown).items()}
        return {label: min(noise, _HOPELESS) for label, noise in found.items()}

    def writer_of(self, tensor: QuantizedTensor) -> Op | None:
        """Where a quantized layer rounds the tensor as it writes it."""
        return self.sim.writers[tensor.name] if tensor.by_writer else None


def equalized_inputs(plan: Plan) -> dict[Op, Plan]:
    """For each layer, the part of the plan that changes its weights before they are rounded."""
    equalized = (item for item in plan.activations.items() if item[1].equalize)
    inputs = {op: Plan({tensor: own}) for tensor, own in equalized for op in tensor.consumers}
    return {op: inputs.get(op, Plan()) for op in plan.weights}
