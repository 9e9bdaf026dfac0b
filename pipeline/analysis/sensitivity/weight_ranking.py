"""Ranks the layers of a model that differs from the float one only in its weights.

With D the difference in a layer's weights, x its input and g the gradient of the task's probe, the
layer's error at the output is (g·Dx)². Only the float model is simulated, one block at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.options import SensitivityOptions
from pipeline.analysis.sensitivity.weight_pairs import WeightPairs
from pipeline.core import progress
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.blocks import matrix_of
from pipeline.quantize.costs import shapes_of
from pipeline.quantize.decoder_export import export_decoder, is_decoder
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import Op, QuantSim
from pipeline.quantize.simulator.runs import Run, needed_for
from pipeline.quantize.sweep import Sweep
from pipeline.tasks.base import Task

_AUTO_MACS, _AUTO_SAMPLES = 1.5e11, 2  # 2 windows of 512 tokens for 135M parameters


@dataclass(eq=False)
class RankedLayer:
    """One layer's figures. Errors are in the task's measure, with only this layer's weights
    changed."""

    op: Op
    layer: str
    position: int  # among the layers, in running order
    predicted: float | None = None
    measured: float | None = None
    bits: int | None = None
    steps: float | None = None  # the RMS error of its weights over their RMS step
    is_same: bool = False
    reason: str | None = None  # why it has no figure

    @property
    def error(self) -> float | None:
        known = self.predicted if self.measured is None else self.measured
        return math.inf if known is not None and math.isnan(known) else known


def differs_in_weights(model: Model, batch: Batch, task: Task) -> bool:
    """Whether the model is ranked by its weights alone, rather than by switching its quantizers
    off."""
    is_float = model.provenance.precision == "float"
    if isinstance(model, OnnxModel):
        rounds = any(ops.is_quantizer(node) for node, _ in nodes.data_nodes(model.graph))
        has_table = any(node.op_type == "GatherBlockQuantized" for node in model.graph)
        return is_float or ((task.error_name == "kl" or has_table) and not rounds)
    if is_float or (model.keeps_modules and task.error_name == "kl"):
        return True
    return model.keeps_modules and all(it.part == "weights" for it in model.quantizers(batch))


def float_sim(reference: Model, data: Data, task: Task) -> QuantSim:
    sim = simulate((export_decoder if is_decoder(reference) else to_onnx)(reference, data))
    reference.unload()
    if len(sim.outputs) == 1:
        sim.outputs = dict(zip(task.paths[:1], sim.outputs.values(), strict=True))
    return sim


class WeightRanking:
    """`layers` is sorted worst first. `whole` is the measured error of the real model."""

    def __init__(
        self,
        sim: QuantSim,
        task: Task,
        name: str,
        model: Model,
        data: Data,
        options: SensitivityOptions,
    ) -> None:
        self._sim, self.task, self.name, self.model = sim, task, name, model
        self._pairs = pairs = WeightPairs(sim, task.evidence.model, model)
        self.layers = [RankedLayer(*it, at) for at, it in enumerate(pairs.names.items())]
        if all(self._difference(it) is None for it in self.layers):
            raise InputError(
                f"{name} is not quantized: none of its linear layers or embeddings differs from "
                "the float model's. List the float model first, and then a quantized form of it."
            )
        # Each token of a language model acts as a probe, and its logits are too large to batch.
        data, probes = (
            (data.with_batch_size(1), 1) if task.error_name == "kl" else (data, options.probes)
        )
        self._shapes = shapes_of(sim, data.first().resized(1))
        count = self._affordable() if options.max_samples == "auto" else options.max_samples
        count = min(count or data.samples, data.samples)
        self.data = data.only([data.indices[n * data.samples // count] for n in range(count)])
        blind = self._predict(list(self.data) * probes)
        self.why_exact = f"no gradient passes {min(blind)}" if blind else None
        is_exact = blind or options.method == "exact"
        changed = [it for it in self._sorted() if it.error is not None and not it.is_same]
        for it in changed if blind else ():
            it.predicted = None
        self.whole = self._measure(changed if is_exact else changed[: options.top])
        self.layers = self._sorted()

    def _sorted(self) -> list[RankedLayer]:
        return sorted(self.layers, key=lambda it: 1 if it.error is None else -it.error)

    def _affordable(self) -> int:
        linears = (it.op for it in self.layers if it.op.operands)
        macs = sum(
            math.prod(self._shapes[op.writes[0]]) * matrix_of(self._sim, op)[0].numel()
            for op in linears
        )
        return max(int(_AUTO_MACS / max(macs, 1)), _AUTO_SAMPLES)

    def _difference(self, layer: RankedLayer) -> Tensor | None:
        """The other model's weights minus the float ones, or None. It also fills in `layer`'s
        facts."""
        op, own = layer.op, matrix_of(self._sim, layer.op)
        if own.ndim != 2 or (op.operands and not op.product):
            layer.reason = "only linear layers and embeddings are ranked by their weights"
        elif (theirs := self._pairs.matrix(op)) is None:
            layer.reason = "the model has no tensor of this name and shape, and no similar one"
        elif theirs.values.equal(own):
            layer.is_same, layer.predicted = True, 0.0
        else:
            layer.bits = theirs.qparams.bits if theirs.qparams else None
            difference = theirs.values - own
            if (steps := theirs.scale) is not None:
                step = steps.float().norm() / steps.numel() ** 0.5
                layer.steps = float(difference.norm() / own.numel() ** 0.5 / step)
            return difference
        return None

    @torch.no_grad()
    def _predict(self, batches: Sequence[Batch]) -> set[str]:
        """Estimates each layer's error, and returns the operators that block the gradient."""
        layers = {it.op: it for it in self.layers if not (it.reason or it.is_same)}
        sums: dict[Op, float] = defaultdict(float)
        sweep = Sweep(self._sim, layers, batches, self.task, self._shapes, "ranking layers")
        for block in sweep:
            found = {op: self._difference(layers[op]) for op in block.layers}
            changed = {op: it for op, it in found.items() if it is not None}
            for number in range(len(batches)):
                signals = block.signals(number)
                for op, difference in changed.items():
                    for rows, gradients in signals[op].at_weights(len(difference)):
                        sums[op] += float((difference[rows] * gradients).sum(1).square().sum())
                del signals  # before the next batch's are made
        self._total = sum(sweep.totals.values()) or math.nan
        for op, error in sums.items():
            layers[op].predicted = error / self._total
        self._total *= len(self.data.batches) / len(batches)
        return sweep.underivable

    @torch.no_grad()
    def _measure(self, layers: Sequence[RankedLayer]) -> float:
        """Measures each layer alone, rerunning the model from there. Returns the whole model's
        error."""
        sim, task, whole = self._sim, self.task, 0.0
        names = {it: sim.weight_of(it.op) for it in layers}
        keep = needed_for(sim, ({name: sim.constants[name]} for name in names.values()))
        for batch in progress.track(self.data, "measuring", len(self.data.batches)):
            start = Run(sim, batch, keep=keep)
            outputs = self.model.run(batch)
            if len(outputs) == 1 or task.paths[0] not in outputs:
                outputs = {task.paths[0]: next(iter(outputs.values()))}
            whole += task.measure_error(start.outputs, outputs, batch) / self._total
            for it, name in names.items():
                values = self._pairs.matrix(it.op).values  # type: ignore[union-attr]
                values = values.T if it.op.product and it.op.product.inputs_first else values
                outputs = start.outputs_with({name: values.to(sim.constants[name].dtype)})
                error = task.measure_error(start.outputs, outputs, batch) / self._total
                it.measured = (it.measured or 0.0) + error
            del start, outputs
        return whole
