"""A quantized model with a switch for each quantizer, grouped by layer and part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from pipeline.analysis.metrics import ErrorSums, shaped_like
from pipeline.analysis.pairing import pair_layers
from pipeline.analysis.sample_errors import scored_paths
from pipeline.analysis.sensitivity.dropped_clips import restore_clips
from pipeline.analysis.weights import weights_like
from pipeline.data.batch import Batch, Data
from pipeline.errors import InputError, did_you_mean
from pipeline.models.base import Model
from pipeline.models.circuit.parts import ActivationSwitch, Circuit, Name, Switch, WeightSwitch
from pipeline.models.circuit.passes import Pass
from pipeline.models.flow import Key, Member
from pipeline.quantize.recipe import Recipe

SAME_MODEL_NOISE = 1e-7
_FAR_WORSE, _SLIGHT_NOISE, _ENOUGH_VALUES = 4.0, 1e-3, 8
_KEPT_BYTES = 2**27

Label = TypeVar("Label")


@dataclass(eq=False)
class Layer:
    """One call of a layer, with the quantizers that count for it."""

    members: tuple[Member, ...]
    weights: list[WeightSwitch] = field(default_factory=list)
    activations: list[ActivationSwitch] = field(default_factory=list)

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    @property
    def lacks_float_weights(self) -> bool:
        """A rounded number, such as a divisor, is not what a user means by the weights."""
        lacking = [switch for switch in self.weights if not switch.has_float]
        is_all = bool(lacking) and len(lacking) == len(self.weights)
        return is_all or any(switch.on.ndim > 1 for switch in lacking)


def layers_of(circuit: Circuit) -> dict[Key, Layer]:
    """In running order."""
    layers: dict[Key, Layer] = {}
    places: dict[Key, int] = defaultdict(int)
    switches: list[Switch] = [*circuit.weights, *circuit.activations]
    for switch in switches:
        layer = layers.setdefault(switch.members[-1].key, Layer(switch.members))
        if isinstance(switch, WeightSwitch):
            layer.weights.append(switch)
        else:
            layer.activations.append(switch)
        op = switch.reader if isinstance(switch, WeightSwitch) else switch.off
        places[layer.key] = max(places[layer.key], circuit.positions[op])
    return dict(sorted(layers.items(), key=lambda item: places[item[0]]))


class Kept(Generic[Label]):
    """Tensors of each batch with every quantizer off, for as many batches as fit."""

    def __init__(self) -> None:
        self._by_batch: dict[tuple[int, ...], dict[Label, Tensor]] = {}
        self._room = _KEPT_BYTES

    def get(self, indices: Sequence[int]) -> dict[Label, Tensor] | None:
        return self._by_batch.get(tuple(indices))

    def add(self, indices: Sequence[int], tensors: Mapping[Label, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size <= self._room and self.get(indices) is None:
            self._room -= size
            self._by_batch[tuple(indices)] = {n: t.detach().clone() for n, t in tensors.items()}


class Subject:
    def __init__(
        self, names: tuple[str, str], reference: Model, model: Model, data: Data, output: str | None
    ) -> None:
        self.reference_name, self.name = names
        self.reference, self.model, self.data = reference, model, data
        if model.provenance.precision == "float":
            raise InputError(
                f"{self.name} is not quantized. List the float model first, and then a "
                "fake-quantized, converted or QDQ ONNX form of it."
            )
        stored = model.provenance.recipe
        self.recipe = Recipe.model_validate(stored) if stored else None
        self.weights_moved = bool(model.provenance.tuned_weights_id)
        try:
            self.circuit = self._circuit()
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        self.layers = layers_of(self.circuit)
        if not self.layers:
            raise InputError(f"{self.name} has no quantizer that its outputs depend on")
        first, self.outputs, self.forks = data.first(), Kept[str](), Kept[Name]()
        with torch.no_grad():
            unrounded = Pass(self.circuit, first).outputs
        if output is not None and output not in unrounded:
            hint = did_you_mean(output, unrounded)
            raise InputError(f"{self.name} has no output '{output}'. {hint}")
        self.paths = scored_paths(unrounded) if output is None else [output]
        self.has_float_outputs = all(unrounded[path].is_floating_point() for path in self.paths)
        self._expected = reference.run(first)
        # How far the model is from the reference with every quantizer off, on the first batch.
        self.unrounded = self._against_reference(unrounded)
        may_lack_clips = self.circuit.may_lack_clips and not self.weights_moved
        if may_lack_clips and self.unrounded.noise > SAME_MODEL_NOISE:
            self._restore_clips(first)

    def _against_reference(self, outputs: Mapping[str, Tensor]) -> ErrorSums:
        sums = ErrorSums()
        for path in (path for path in self.paths if path in self._expected):
            own = shaped_like(outputs[path], self._expected[path])
            if own.shape == self._expected[path].shape:
                sums.add(self._expected[path], own)
        return sums

    def _restore_clips(self, first: Batch) -> None:
        restore_clips(self.circuit, first, lambda outputs: self._against_reference(outputs).noise)
        self.unrounded = self._against_reference(Pass(self.circuit, first).outputs)
        rounded = self._against_reference(self.model.run(first))
        is_telling = self.has_float_outputs and rounded.count >= _ENOUGH_VALUES
        if is_telling and self.unrounded.noise > max(_FAR_WORSE * rounded.noise, _SLIGHT_NOISE):
            raise InputError(
                f"{self.name} is further from {self.reference_name} with its quantizers off than "
                "on, so they do the work of operators that the file lacks, and cannot be switched "
                "off. Use featuremap_similarity for each layer's own error."
            )

    def in_float_names(self, layer: Layer) -> list[Member]:
        """With any BatchNorm that another tool has folded away."""
        found: dict[Key, Member] = {}
        for member in layer.members:
            own = replace(member, layer=self.model.name_map(member.layer))
            found |= {each.key: each for each in self._stands_for.get(member.key, (own,))}
        return list(found.values())

    @cached_property
    def _stands_for(self) -> dict[Key, tuple[Member, ...]]:
        if self.recipe:  # our own layers list their BatchNorms
            return {}
        models, first = (self.reference, self.model), self.data.first()
        flows = [model.flow(first) for model in models]
        pairing = pair_layers(flows[0], flows[1], (models[0].name_map, models[1].name_map))
        steps = flows[1].steps
        return {
            member.key: pair.members
            for pair in pairing.pairs
            for member in steps[pair.candidate.key].members
        }

    def _circuit(self) -> Circuit:
        circuit = self.model.circuit(self._float_weight)
        matrices = [s for s in circuit.weights if s.has_float and s.on.ndim > 1]
        if self.recipe or self.model.float_twin() or len(matrices) < 2:
            return circuit
        # One layer that is far off is a fault to blame. If most are, they were trained or rescaled.
        if sum(_has_moved(switch, circuit) for switch in matrices) > len(matrices) / 2:
            self.weights_moved = True
            return self.model.circuit()
        return circuit

    def _float_weight(self, name: str) -> Tensor | None:
        if self.model.provenance.precision == "fake_quantized":
            return None  # it holds its own
        return self._float_weights.get(self.model.name_map(name))

    @cached_property
    def _float_weights(self) -> dict[str, Tensor]:
        source = self.model.float_twin() or (None if self.weights_moved else self.reference)
        if source is None:
            return {}
        flows = [m.name_map.rename_flow(m.flow(self.data.first()))[0] for m in (source, self.model)]
        weights = weights_like(source, flows[0], self.model, flows[1])[0]
        return {name: weight.values for name, weight in weights.items()}


def _has_moved(switch: WeightSwitch, circuit: Circuit) -> bool:
    if switch.grid is None or switch.grid.scale is None:
        return False
    gap = (switch.on - circuit.constants[switch.name]).square().mean().sqrt()
    return float(gap) > float(switch.grid.scale.mean())
