"""Plays a recipe's override on a model that is quantized already, whoever quantized it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pipeline.analysis.sensitivity import variants
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.analysis.sensitivity.variants import Recalibration, Rounded
from pipeline.data.batch import Data
from pipeline.models.layer_graph import Kind
from pipeline.quantize.layer_inputs import read_layer_inputs
from pipeline.quantize.recipe import Activations, Override, Weights
from pipeline.quantize.simulator.parts import Name, Op

_REDUCED_PEAK = 64


@dataclass
class _Script:
    """What an override does. Its ranges and weights are worked out once the data has been read."""

    changes: dict[Name, Tensor | Op] = field(default_factory=dict)
    weights: dict[Op, Weights] = field(default_factory=dict)
    ranges: dict[Rounded, Activations] = field(default_factory=dict)
    equalized: dict[Rounded, float] = field(default_factory=dict)
    biases: set[Op] = field(default_factory=set)  # their grid goes with that of the op's input


class Rehearsal:
    """`data` stands for the calibration samples."""

    def __init__(self, subject: Subject, data: Data) -> None:
        self._subject, self._sim, self._data = subject, subject.sim, data
        self.tensors = variants.rounded_tensors(subject.sim)

    def changes(self, overrides: Sequence[Override]) -> list[dict[Name, Tensor | Op]]:
        """To go on top of the quantized model. They are empty where an override does nothing."""
        scripts = list(map(self._script, overrides))
        wanted = {op for script in scripts for op in (*script.weights, *script.biases)}
        slow = {op for s in scripts for op, own in s.weights.items() if own.rounding != "nearest"}
        inputs = read_layer_inputs(self._sim, self._data, wanted, slow)
        recalibrations = []
        for script in scripts:
            factors = {
                tensor: variants.factors_for(self._sim, tensor, inputs, strength)
                for tensor, strength in script.equalized.items()
            }
            read = {op: own for tensor, own in factors.items() for op in tensor.products}
            written = {op: own for tensor, own in factors.items() for op in self._writers(tensor)}
            for op, options in script.weights.items():
                script.changes |= variants.with_weights(
                    self._sim, op, options, inputs[op], read.get(op), written.get(op)
                )
            for op in script.biases - script.weights.keys():
                is_corrected = bool((own := self.weights_of(op)) and own.bias_correction)
                script.changes |= variants.with_float_bias(
                    self._sim, op, inputs[op] if is_corrected else None
                )
            for tensor, ranges in script.ranges.items():
                recalibrations.append((script, Recalibration(tensor, ranges, factors.get(tensor))))
        variants.observe(self._sim, self._data, [item for _, item in recalibrations])
        for script, item in recalibrations:
            script.changes |= item.changes()
        return [script.changes for script in scripts]

    def weights_of(self, op: Op) -> Weights | None:
        """How a product's weights are rounded now. None if no recipe can say it."""
        name = op.reads[variants.product_of(op).weight]
        switch = next((each for each in self._sim.weights if each.name == name), None)
        if switch is None or not switch.has_float or switch.qparams is None:
            return None
        if self._subject.recipe:
            return self._subject.recipe.for_layer([m.layer for m in op.members]).weights
        qparams: Any = switch.qparams
        if qparams.dtype not in ("int8", "uint8") or qparams.scale is None:
            return None
        rows = variants.product_of(op).matrix(switch.on).flatten(0, 1)
        if qparams.scale.numel() not in (1, len(rows)):
            return None
        steps = rows / qparams.scale.reshape(-1, 1)
        is_reduced = float((steps.amax(1) - steps.amin(1)).max()) <= 2 * _REDUCED_PEAK
        is_reduced &= qparams.dtype == "uint8" or float(steps.abs().max()) <= _REDUCED_PEAK + 0.5
        return Weights(
            range="reduced" if is_reduced else "full",
            per_channel=qparams.scale.numel() > 1,
            symmetric=qparams.dtype == "int8",
            bias_correction=False,
        )

    def activations_of(self, tensor: Rounded) -> Activations:
        recipe, first = self._subject.recipe, tensor.switches[0]
        own = recipe.for_layer([m.layer for m in first.members]).activations if recipe else None
        return (own or Activations()).model_copy(update={"bits": tensor.bits})

    def _script(self, override: Override) -> _Script:
        layers = [each for each in self._subject.layers.values() if override.matches(each.covers)]
        keys, asked = {layer.key for layer in layers}, override.model_dump(exclude_unset=True)
        of_activations, script = asked.get("activations", {}), _Script()
        tensors = [
            tensor for tensor in self.tensors if tensor.touches(keys) and tensor.switches[0].qparams
        ]
        if of_activations.get("bits") == "float":
            script.changes = self._left_float(layers)
        elif of_activations.get("bits") == 16:
            for tensor in tensors:
                script.changes |= variants.with_16_bits(tensor)
            script.biases = {op for t in tensors if t.bits < 16 for op in t.products}
        elif "equalize" in of_activations:
            for tensor in (t for t in tensors if any(op.key in keys for op in t.products)):
                self._equalize(script, tensor, of_activations["equalize"])
        elif of_activations:
            script.ranges = {
                t: self.activations_of(t).model_copy(update=of_activations) for t in tensors
            }
            script.biases = {op for tensor in tensors for op in tensor.products}
        for op in self._sim.products if "weights" in asked else ():
            own = self.weights_of(op) if op.key in keys else None
            if (
                own
                and (changed := own.model_copy(update=asked["weights"])).model_dump()
                != own.model_dump()
            ):
                script.weights[op] = changed
        return script

    def _equalize(self, script: _Script, tensor: Rounded, strength: float) -> None:
        ranges = self.activations_of(tensor)
        options: dict[Op, Any] = {op: self.weights_of(op) for op in tensor.products}
        recipe = self._subject.recipe
        is_done = recipe and tensor.is_equalized_by(recipe)
        if not tensor.can_equalize or not all(options.values()) or is_done:
            return
        for op in self._writers(tensor):  # a scale for each channel would take the factors in
            if (own := self.weights_of(op)) and not own.per_channel:
                options[op] = own
        script.weights |= options
        script.ranges[tensor], script.equalized[tensor] = ranges, strength

    def _writers(self, tensor: Rounded) -> list[Op]:
        first = tensor.switches[0]
        key = first.members[-1].key
        return [op for op in self._sim.products if first.by_writer and op.key == key]

    def _left_float(self, layers: Sequence[Layer]) -> dict[Name, Tensor | Op]:
        """A quantizer stays as long as a quantized layer on either side needs it."""
        keys = {layer.key for layer in layers}
        is_quantized: Callable[[Any], bool] = (self._subject.layers.keys() - keys).__contains__
        changes: dict[Name, Tensor | Op] = {
            switch.name: self._sim.constants[switch.name]
            for layer in layers
            for switch in layer.weights
        }
        for tensor in (tensor for tensor in self.tensors if tensor.touches(keys)):
            for switch in tensor.switches:
                is_needed = is_quantized(switch.members[-1].key)
                if switch.by_writer:
                    is_needed &= switch.members[0].kind is not Kind.LINEAR
                    is_needed |= any(map(is_quantized, tensor.readers))
                if not is_needed:
                    changes[switch.name] = switch.off
        return changes
