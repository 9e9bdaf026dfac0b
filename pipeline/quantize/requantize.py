"""Tries other options on a model that is quantized already, whoever quantized it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from pipeline.data.batch import Data
from pipeline.models.layer_graph import Key
from pipeline.quantize.algorithms.driver import encode
from pipeline.quantize.encodings import ActivationEncoding, Encodings, LayerEncoding
from pipeline.quantize.plan import Plan, QuantizedTensor, quantized_tensors, rounds_its_output
from pipeline.quantize.recipe import Override, Recipe, Weights
from pipeline.quantize.simulator.parts import Name, Op, QuantSim, Switch
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.writers.simulation import to_changes
from pipeline.tasks.base import Task

_REDUCED_PEAK = 64


class Requantizer:
    """`recipe` is the one that made the model, if known. `data` holds the calibration samples.

    The recipe's own `algorithms` are never run: a model's file must not choose code to run.
    """

    def __init__(self, sim: QuantSim, recipe: Recipe | None, data: Data, task: Task) -> None:
        self._sim, self._recipe = sim, recipe
        self._statistics = Statistics(sim, data, lambda: task)
        self._weights = {switch.name: switch for switch in sim.weights}
        switches: list[Switch] = [*sim.weights, *sim.activations]
        self._layers = {s.members[-1].key: [m.layer for m in s.members] for s in switches}
        self._tensors = quantized_tensors(sim)

    def changes(self, wanted: Sequence[Override | Plan]) -> list[dict[Name, Tensor | Op]]:
        """For each, only what it alters, which may be nothing. All share their passes.

        They go on top of the quantized model. A plan names the very layers to round anew.
        """
        encodings = [
            Encodings(self._sim, each) if isinstance(each, Plan) else self._encodings(each)
            for each in wanted
        ]
        encode(encodings, self._statistics)
        return [
            self._left_float(self._matched(each)) if _leaves_float(each) else to_changes(own)
            for each, own in zip(wanted, encodings, strict=True)
        ]

    def weights_of(self, op: Op) -> Weights | None:
        """How a layer's weights are rounded now. None if no recipe can say it."""
        switch = self._weights.get(self._sim.weight_of(op)) if op.operands else None
        qparams = switch.qparams if switch and switch.has_float else None
        if switch is None or qparams is None or qparams.scale is None:
            return None
        if self._recipe:
            return self._recipe.for_layer(op.covers).weights
        if not op.product or qparams.dtype not in ("int8", "uint8") or qparams.block_size:
            return None
        rows = op.product.matrix(switch.on).flatten(0, 1)
        if qparams.scale.numel() not in (1, len(rows)):
            return None
        steps = rows / qparams.scale.reshape(-1, 1)
        is_reduced = float((steps.amax(1) - steps.amin(1)).max()) <= 2 * _REDUCED_PEAK
        is_reduced &= not qparams.signed or float(steps.abs().max()) <= _REDUCED_PEAK + 0.5
        return Weights(
            range="reduced" if is_reduced else "full",
            per_channel=qparams.scale.numel() > 1,
            symmetric=qparams.signed,
            bias_correction=False,
        )

    def _encodings(self, override: Override) -> Encodings:
        sim, asked = self._sim, override.model_dump(exclude_unset=True)
        keys = set() if _leaves_float(override) else self._matched(override)
        encodings = Encodings(sim, Plan())
        for tensor in (t for t in self._tensors if t.switches[0].qparams and t.touches(keys)):
            self._add_tensor(encodings, tensor, dict(asked.get("activations", {})), keys)
        for op in (op for op in sim.ops if op.key in keys and "weights" in asked):
            now = self.weights_of(op)
            if now and any(getattr(now, name) != new for name, new in asked["weights"].items()):
                options = now.model_copy(update=asked["weights"])
                encodings.layers[op] = LayerEncoding.of(sim, op, options)
        # A bias's steps go with those of the layer's input. Its weights stay as they are.
        for op in (op for tensor in encodings.activations for op in tensor.products):
            if op not in encodings.layers and (now := self.weights_of(op)):
                switch: Any = self._weights[sim.weight_of(op)]
                layer = LayerEncoding.of(sim, op, now)
                encodings.layers[op] = replace(layer, qparams=switch.qparams, rounded=switch.on)
        return encodings

    def _add_tensor(
        self, encodings: Encodings, tensor: QuantizedTensor, asked: dict[str, Any], keys: set[Key]
    ) -> None:
        recipe, first = self._recipe or Recipe(), tensor.switches[0]
        readers = {op: own for op in tensor.consumers if (own := self.weights_of(op))}
        is_done = any(recipe.for_layer(op.covers).activations.strength for op in readers)
        may_equalize = tensor.can_equalize and not is_done and len(readers) == len(tensor.consumers)
        if asked.get("equalize") and may_equalize and any(op.key in keys for op in readers):
            # A scale for each of the writer's channels would take the factors in.
            if tensor.writer and (own := self.weights_of(tensor.writer)) and not own.per_channel:
                readers[tensor.writer] = own
            for op, own in readers.items():
                encodings.layers[op] = LayerEncoding.of(self._sim, op, own)
        else:
            asked.pop("equalize", None)
        qparams: Any = first.qparams
        if asked.get("bits") == qparams.bits:
            del asked["bits"]
        if not asked:
            return
        now = recipe.for_layer([member.layer for member in first.members]).activations
        options = now.model_copy(update={"bits": qparams.bits, "equalize": 0.0} | asked)
        encoding = encodings.activations[tensor] = ActivationEncoding.of(options)
        if asked.keys() == {"bits"}:  # the same range in other steps
            encoding.qparams = encoding.qparams.for_range(*qparams.span)

    def _matched(self, override: Any) -> set[Key]:
        return {key for key, covers in self._layers.items() if override.matches(covers)}

    def _left_float(self, keys: set[Key]) -> dict[Name, Tensor | Op]:
        """A quantizer stays as long as a quantized layer on either side needs it."""
        quantized = self._layers.keys() - keys
        weights = (switch for switch in self._sim.weights if switch.reader.key in keys)
        changes: dict[Name, Tensor | Op] = {s.name: self._sim.constants[s.name] for s in weights}
        for tensor in (tensor for tensor in self._tensors if tensor.touches(keys)):
            for switch in tensor.switches:
                is_needed = switch.members[-1].key in quantized
                if switch.by_writer:
                    is_needed &= rounds_its_output(switch.members[0].kind)
                    is_needed |= not quantized.isdisjoint(tensor.readers)
                if not is_needed:
                    changes[switch.name] = switch.off
        return changes


def _leaves_float(wanted: Override | Plan) -> bool:
    return isinstance(wanted, Override) and wanted.activations.bits == "float"
