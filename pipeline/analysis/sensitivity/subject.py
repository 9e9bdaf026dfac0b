"""A quantized model with a switch for each quantizer, grouped by layer and part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from pipeline.analysis.comparison.pairing import pair_layers
from pipeline.analysis.comparison.sample_errors import scored_paths
from pipeline.analysis.comparison.weights import weights_like
from pipeline.analysis.sensitivity.dropped_clips import keep_negative_outputs, restore_clips
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data
from pipeline.metrics.balance import Balance
from pipeline.metrics.error_sums import ErrorSums, shaped_like
from pipeline.models.base import Model
from pipeline.models.layer_graph import Key, Member
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, QuantSim, Switch, WeightSwitch
from pipeline.quantize.simulator.runs import Run

SAME_MODEL_NOISE = 1e-7
_FAR_WORSE, _SLIGHT_NOISE, _ENOUGH_VALUES = 4.0, 1e-3, 8
_KEPT_BYTES = 2**27
_FLOAT_NOISE = 1e-6  # an output that stays under this holds nothing else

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


def layers_of(sim: QuantSim) -> dict[Key, Layer]:
    """In running order."""
    layers: dict[Key, Layer] = {}
    places: dict[Key, int] = defaultdict(int)
    switches: list[Switch] = [*sim.weights, *sim.activations]
    for switch in switches:
        layer = layers.setdefault(switch.members[-1].key, Layer(switch.members))
        if isinstance(switch, WeightSwitch):
            layer.weights.append(switch)
        else:
            layer.activations.append(switch)
        op = switch.reader if isinstance(switch, WeightSwitch) else switch.off
        places[layer.key] = max(places[layer.key], sim.positions[op])
    return dict(sorted(layers.items(), key=lambda item: places[item[0]]))


@dataclass(frozen=True)
class Gap:
    """From the reference's outputs. Each output's noise counts on its own scale."""

    noise: float
    count: int  # of the values compared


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
            self.sim = self._sim()
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        self.layers = layers_of(self.sim)
        if not self.layers:
            raise InputError(f"{self.name} has no quantizer that its outputs depend on")
        first, self.outputs, self.forks = data.first(), Kept[str](), Kept[Name]()
        with torch.no_grad():
            unrounded = Run(self.sim, first).outputs
        if output is not None and output not in unrounded:
            hint = did_you_mean(output, unrounded)
            raise InputError(f"{self.name} has no output '{output}'. {hint}")
        self.paths = scored_paths(unrounded) if output is None else [output]
        self.has_float_outputs = all(unrounded[path].is_floating_point() for path in self.paths)
        # How far the model is from the reference with every quantizer off.
        self.unrounded = self._against(reference.run(first), unrounded)
        if self.sim.may_lack_clips:
            self._restore_clips()

    @cached_property
    def balance(self) -> Balance | None:
        """None for integer outputs."""
        if not self.has_float_outputs:
            return None
        layer_graph = self.model.layer_graph(self.data.first())
        axes = {path: layer_graph.output_channel_axis(path) for path in self.paths}
        balance = Balance(axes)
        for batch, outputs in self._unrounded_runs():
            balance.add(batch, outputs)
        return balance

    def _unrounded_runs(self) -> Iterator[tuple[Batch, Mapping[str, Tensor]]]:
        for indices, batch in zip(self.data.batches, self.data.tracked("weighing"), strict=True):
            with torch.no_grad():
                outputs = self.outputs.get(indices) or Run(self.sim, batch).outputs
            self.outputs.add(indices, outputs)
            yield batch, outputs

    def _against(self, expected: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Gap:
        sums = {path: ErrorSums() for path in self.paths if path in expected}
        for path, own in sums.items():
            if (found := shaped_like(outputs[path], expected[path])).shape == expected[path].shape:
                own.add(expected[path], found)
        live = [p for p in sums if (expected[p].double().abs() > _FLOAT_NOISE).any()] or sums
        return Gap(sum(sums[p].noise for p in live), sum(own.count for own in sums.values()))

    @torch.no_grad()
    def _restore_clips(self) -> None:
        """On every batch that shows something new, since the first may have nothing to clip."""
        gaps: list[Gap] = []
        for batch in self.data.tracked("looking for dropped activations"):
            expected = self.reference.run(batch)
            keep_negative_outputs(self.sim, expected)
            gap = self._against(expected, Run(self.sim, batch).outputs)
            known = max((_FAR_WORSE * each.noise for each in gaps), default=0)
            if gap.noise > max(SAME_MODEL_NOISE, known) and not self.weights_moved:
                gap = self._restored(batch, expected)
            gaps.append(gap)
        self.unrounded = max(gaps, key=lambda gap: gap.noise)

    def _restored(self, batch: Batch, expected: Mapping[str, Tensor]) -> Gap:
        restore_clips(self.sim, batch, lambda outputs: self._against(expected, outputs).noise)
        gap = self._against(expected, Run(self.sim, batch).outputs)
        rounded = self._against(expected, self.model.run(batch))
        is_telling = self.has_float_outputs and rounded.count >= _ENOUGH_VALUES
        if is_telling and gap.noise > max(_FAR_WORSE * rounded.noise, _SLIGHT_NOISE):
            raise InputError(
                f"{self.name} is further from {self.reference_name} with its quantizers off than "
                "on, so they do the work of operators that the file lacks, and cannot be switched "
                "off. Use featuremap_similarity for each layer's own error."
            )
        return gap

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
        layer_graphs = [model.layer_graph(first) for model in models]
        pairing = pair_layers(
            layer_graphs[0], layer_graphs[1], (models[0].name_map, models[1].name_map)
        )
        steps = layer_graphs[1].steps
        return {
            member.key: pair.members
            for pair in pairing.pairs
            for member in steps[pair.candidate.key].members
        }

    def _sim(self) -> QuantSim:
        sim = simulate(self.model, self._float_weight)
        matrices = [s for s in sim.weights if s.has_float and s.on.ndim > 1]
        if self.recipe or self.model.qat_weights() or len(matrices) < 2:
            return sim
        # One layer that is far off is a fault to blame. If most are, they were trained or rescaled.
        if sum(_has_moved(switch, sim) for switch in matrices) > len(matrices) / 2:
            self.weights_moved = True
            return simulate(self.model)
        return sim

    def _float_weight(self, name: str) -> Tensor | None:
        if self.model.provenance.precision == "fake_quantized":
            return None  # it holds its own
        return self._float_weights.get(self.model.name_map(name))

    @cached_property
    def _float_weights(self) -> dict[str, Tensor]:
        source = self.model.qat_weights() or (None if self.weights_moved else self.reference)
        if source is None:
            return {}
        layer_graphs = [
            m.name_map.rename_layer_graph(m.layer_graph(self.data.first()))[0]
            for m in (source, self.model)
        ]
        weights = weights_like(source, layer_graphs[0], self.model, layer_graphs[1])[0]
        return {name: weight.values for name, weight in weights.items()}


def _has_moved(switch: WeightSwitch, sim: QuantSim) -> bool:
    if switch.qparams is None or switch.qparams.scale is None:
        return False
    gap = (switch.on - sim.constants[switch.name]).square().mean().sqrt()
    return float(gap) > float(switch.qparams.scale.abs().mean())
