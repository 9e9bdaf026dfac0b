"""Tries other options on a model that is quantized already, by quantscope or another tool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from pipeline.data.batch import Data
from pipeline.models.layer_graph import Key
from pipeline.quantize.algorithms.block_rounding import round_matrix
from pipeline.quantize.algorithms.driver import encode
from pipeline.quantize.blocks import BlockScheme
from pipeline.quantize.encodings import ActivationEncoding, Encodings, LayerEncoding
from pipeline.quantize.operators import JOINS, UNARY
from pipeline.quantize.plan import Plan, QuantizedTensor, quantized_tensors
from pipeline.quantize.recipe import Activations, Override, Recipe, Weights
from pipeline.quantize.simulator.parts import Name, Op, QuantSim, Switch
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.writers.simulation import to_changes
from pipeline.tasks.base import Task

_REDUCED_PEAK = 64
# The recipe that is assumed for another tool's model.
PLAIN = Recipe(
    activations=Activations(arithmetic="integer", calibration="minmax", equalize=0.0),
    weights=Weights(bias_correction=False, rounding="nearest"),
)


class Requantizer:
    """`recipe` is the one that made the model, if known. `data` holds the calibration samples.

    The recipe's own `algorithms` are never run: a model's file must not choose code to run.
    """

    def __init__(self, sim: QuantSim, recipe: Recipe | None, data: Data, task: Task) -> None:
        self._sim, self._recipe, self._data, self._task = sim, recipe, data, task
        self._weights = {switch.name: switch for switch in sim.weights}
        switches: list[Switch] = [*sim.weights, *sim.activations]
        self._layers = {s.members[-1].key: [m.layer for m in s.members] for s in switches}
        self._tensors = quantized_tensors(sim)

    def changes(self, wanted: Sequence[Override | Plan]) -> list[dict[Name, Tensor | Op]]:
        """For each override or plan, the changes to apply on top of the quantized model, if any.

        A plan names the exact layers to quantize again. All of them share their passes over the
        data.
        """
        encodings = [
            Encodings(self._sim, each) if isinstance(each, Plan) else self._encodings(each)
            for each in wanted
        ]
        tensors = [tensor for own in encodings for tensor in own.activations]
        encode(encodings, Statistics(self._sim, self._data, lambda: self._task, tensors))
        return [
            to_changes(own)
            | (self._on_floats(each) | self._in_blocks(each) if isinstance(each, Override) else {})
            for each, own in zip(wanted, encodings, strict=True)
        ]

    def weights_of(self, op: Op) -> Weights | None:
        """How a layer's weights are quantized now. None if no recipe could express it."""
        has_weights = op.operands or op.table is not None
        switch = self._weights.get(self._sim.weight_of(op)) if has_weights else None
        qparams = switch.qparams if switch and switch.has_float else None
        if switch is None or qparams is None or qparams.scale is None:
            return None
        if self._recipe:
            own = self._recipe.for_layer(op.covers).weights
            return own if self._sim.reads_integers(op) else own.on_floats()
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
        keys, encodings = self._matched(override), Encodings(sim, Plan())
        if override.activations.bits == "float":
            return encodings
        if override.activations.arithmetic == "float":
            now = {op: self.weights_of(op) for op in sim.ops if op.key in keys}
            wider = {op: own.on_floats() for op, own in now.items() if own and own.range == "auto"}
            return Encodings(sim, Plan(weights=wider))
        for tensor in (t for t in self._tensors if t.switches[0].qparams and t.touches(keys)):
            self._add_tensor(encodings, tensor, dict(asked.get("activations", {})), keys)
        for op in (op for op in sim.ops if op.key in keys and "weights" in asked):
            if own := self.weights_of(op):
                new = own.model_copy(update=asked["weights"])
                new = new if sim.reads_integers(op) else new.on_floats()
                if new.model_dump() != own.model_dump():
                    encodings.layers[op] = LayerEncoding.of(sim, op, new)
        # A bias's scale follows the scale of the layer's input. The weights stay as they are.
        for op in (op for tensor in encodings.activations for op in tensor.products):
            if op not in encodings.layers and (own := self.weights_of(op)):
                switch: Any = self._weights[sim.weight_of(op)]
                layer = LayerEncoding.of(sim, op, own)
                encodings.layers[op] = replace(layer, qparams=switch.qparams, rounded=switch.on)
        return encodings

    def _add_tensor(
        self, encodings: Encodings, tensor: QuantizedTensor, asked: dict[str, Any], keys: set[Key]
    ) -> None:
        recipe, first = self._recipe or PLAIN, tensor.switches[0]
        readers = {op: own for op in tensor.consumers if (own := self.weights_of(op))}
        # New factors would replace those that are in the weights already, so skip equalised
        # tensors.
        is_done = any(recipe.for_layer(op.covers).activations.equalize for op in readers)
        may_equalize = tensor.can_equalize and not is_done and len(readers) == len(tensor.consumers)
        if asked.get("equalize") and may_equalize and any(op.key in keys for op in readers):
            # Per-channel scales absorb the factors. A per-tensor writer must be quantized again.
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
        # That range depends on the bits.
        if asked.keys() == {"bits"} and now.calibration != "gradient":
            encoding.qparams = encoding.qparams.for_range(*qparams.span)

    def _matched(self, override: Override) -> set[Key]:
        return {key for key, covers in self._layers.items() if override.matches(covers)}

    def _in_blocks(self, override: Override) -> dict[Name, Tensor | Op]:
        """The changes for blockwise weights. Only another bit width is tried, with plain
        rounding."""
        changes: dict[Name, Tensor | Op] = {}
        asked = self._matched(override) if "bits" in override.weights.model_fields_set else ()
        for switch in (it for it in self._sim.weights if it.has_float and it.reader.key in asked):
            own = (self._recipe or PLAIN).for_layer(switch.reader.covers)
            if (
                own.weights.block_size
                and not switch.reader.operands
                and switch.reader.table is None
            ):
                matrix = self._sim.constants[switch.name].T
                scheme = BlockScheme.of(own, matrix.shape[1])._replace(bits=override.weights.bits)
                changes[switch.name] = round_matrix(matrix, scheme.plain, None).matrix().T
        return changes

    def _on_floats(self, override: Override) -> dict[Name, Tensor | Op]:
        """The changes for float layers. A quantizer stays if a layer on either side computes in
        integers."""
        sim, asked, keys = self._sim, override.activations, self._matched(override)
        if "float" not in (asked.bits, asked.arithmetic):
            return {}
        weights = (s for s in sim.weights if s.reader.key in keys and asked.bits == "float")
        changes: dict[Name, Tensor | Op] = {s.name: sim.constants[s.name] for s in weights}
        # In our own plans, an operator without weights follows those that write its inputs.
        for op in (op for op in sim.ops if self._recipe and op.type in (*JOINS, *UNARY)):
            before = (it for it in map(sim.switch_before, op.reads) if it and it.by_writer)
            writers = {
                it.members[-1].key for it in before if sim.rounds_output_of(it.members[0].kind)
            }
            writers.discard(op.key)
            if op.key and writers and writers <= keys and sim.constants.keys().isdisjoint(op.reads):
                keys.add(op.key)
        quantized = self._layers.keys() - keys
        for tensor in (tensor for tensor in self._tensors if tensor.touches(keys)):
            for switch in tensor.switches:
                is_needed = switch.members[-1].key in quantized
                if switch.by_writer:
                    is_needed &= sim.rounds_output_of(switch.members[0].kind)
                    is_needed |= not quantized.isdisjoint(tensor.readers)
                if not is_needed:
                    changes[switch.name] = switch.off
        return changes
