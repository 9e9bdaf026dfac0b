"""Forecasts the error that each layer and tensor would add under other options."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from pipeline.analysis.sensitivity.estimates import Estimator, NoGradientsError
from pipeline.analysis.sensitivity.measuring import measure
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.analysis.sensitivity.variants import rounded_tensors
from pipeline.models.graph.model import GraphModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.layer_inputs import LayerInput, read_layer_inputs
from pipeline.quantize.simulator.parts import Changes, Op
from pipeline.tuning.quality import Judge

Label = TypeVar("Label", bound=Hashable)

_PROBES = 2
_HOPELESS = 1e6  # stands for an infinite error, which sums and differences cannot take


class Forecast:
    """The errors of separate roundings add up, near enough. So each is forecast on its own, and a
    remedy shows its worth even while a larger error elsewhere hides it from a measurement."""

    def __init__(
        self,
        model: GraphModel,
        calibrator: Calibrator,
        judge: Judge,
        is_late: Callable[[], bool],
    ) -> None:
        output = judge.paths[0] if len(judge.paths) == 1 else None
        self.subject = Subject(("float", "trial"), calibrator.fused, model, judge.data, output)
        self.sim, self.calibration = self.subject.sim, calibrator.data
        self.tensors = [t for t in rounded_tensors(self.sim) if t.switches[0].qparams]
        rounded = {switch.reader for switch in self.sim.weights if switch.qparams}
        self.products = [op for op in self.sim.products if op in rounded and op.members]
        self._calibrator, self._is_late = calibrator, is_late

    def layer_inputs(self, with_products: bool) -> dict[Op, LayerInput]:
        slow = self.products if with_products else []
        return read_layer_inputs(self.sim, self.calibration, self.products, slow)

    def noises(self, variants: Mapping[Label, Changes]) -> dict[Label, float]:
        """Those that the gradients say nothing of are measured."""
        sums = dict.fromkeys(variants, 0.0)
        balance, gains = self.subject.balance, dict.fromkeys(self.subject.paths, 1.0)
        estimator = Estimator(self.subject, gains, _PROBES, balance=balance)
        try:
            for effects in estimator.effects(variants):
                for label, effect in effects.items():
                    sums[label] += float(effect.square().sum())
                if self._is_late():
                    break
        except NoGradientsError:
            sums = dict.fromkeys(variants, math.nan)
        found = {label: total / (estimator.signal or 1) for label, total in sums.items()}
        if unknown := {label: variants[label] for label, n in found.items() if math.isnan(n)}:
            measured = measure(self.subject, unknown, balance)
            found |= {label: effect.balanced.noise for label, effect in measured.items()}
        return {label: min(noise, _HOPELESS) for label, noise in found.items()}
