"""A quantized model in the simulator, with its quantizers grouped by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from pipeline.analysis.comparison.pairing import pair_layers
from pipeline.analysis.comparison.weights import weights_like
from pipeline.analysis.sensitivity.dropped_clips import gap_between, restore_clips
from pipeline.analysis.sensitivity.measuring import Meter
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import Row
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.layer_graph import ACTIVATIONS, Key, Member
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.fusion import prepared
from pipeline.quantize.recipe import LayerRecipe, Recipe
from pipeline.quantize.requantize import PLAIN
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import ActivationSwitch, QuantSim, WeightSwitch
from pipeline.quantize.simulator.runs import Run
from pipeline.tasks.base import Task

_TRIAL_SAMPLES = 4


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
        """Whether the layer's float weights are unknown. A quantized scalar, such as a divisor,
        does not count as weights."""
        lacking = [switch for switch in self.weights if not switch.has_float]
        is_all = bool(lacking) and len(lacking) == len(self.weights)
        return is_all or any(switch.on.ndim > 1 for switch in lacking)


class Subject:
    """The model to rank.

    `gap` is its noise against the reference with every quantizer off, or None if they share no
    output.
    """

    def __init__(
        self,
        names: tuple[str, str],
        reference: Model,
        model: Model,
        data: Data,
        task: Task,
    ) -> None:
        (self.reference_name, self.name), self.task = names, task
        self.reference, self.model, self.data, self._first = reference, model, data, data.first()
        if model.provenance.precision == "float":
            raise InputError(
                f"{self.name} is not quantized. List the float model first, and then a "
                "fake-quantized, converted or QDQ ONNX form of it."
            )
        stored = model.provenance.recipe
        self.recipe = Recipe.model_validate(stored) if stored else None
        self.weights_moved = bool(model.provenance.tuned_weights_id)
        try:
            self.sim = self._simulate()
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        self.layers = _layers_of(self.sim)
        if not self.layers:
            raise InputError(f"{self.name} has no quantizer that its outputs depend on")
        self.layer_graph = model.layer_graph(self._first)
        trial = self._first.resized(min(len(self._first), _TRIAL_SAMPLES))
        with torch.no_grad():
            outputs = Run(self.sim, trial).outputs
        if len(outputs) == 1 == len(task.counted):
            paths = list(outputs)
        elif not (paths := [path for path in task.counted if path in outputs]):
            hint = did_you_mean(task.counted[0], outputs)
            raise InputError(f"{self.name} has no output '{task.counted[0]}'. {hint}")
        self.has_float_outputs = all(outputs[path].is_floating_point() for path in paths)
        axes = {p: task.ranked_axis(self.layer_graph, p) for p in paths if self.has_float_outputs}
        self.meter = Meter(self.sim, data, paths, axes, task)
        ranked = self.meter.ranked(outputs, trial).values()
        self.has_sample_axis = all(own.shape[:1] == (len(trial),) for own in ranked)
        self.gap = gap_between(reference.run(trial), outputs, paths)
        if self.sim.may_lack_clips and self.gap is not None:
            self.gap = restore_clips(self.meter, names, reference, model, self.weights_moved)

    def options(self, members: Sequence[Member]) -> LayerRecipe:
        return (self.recipe or PLAIN).for_layer([member.layer for member in members])

    def offers_floats(self, covers: Sequence[str]) -> bool:
        """Whether the recipe allows float arithmetic here. If not, its target has only integers."""
        own = (self.recipe or PLAIN).for_layer(covers).activations
        return own.chooses_arithmetic or own.dynamic or own.arithmetic == "float"

    @cached_property
    def may_rebuild_otherwise(self) -> bool:
        """Whether quantizing again with a remedy may change other layers too. That happens when
        `auto` options choose again, or when QAT or a user's algorithms run again."""
        options = (self.options(layer.members).activations for layer in self.layers.values())
        rounded = (own for own in options if own.arithmetic != "float")
        has_auto = any(own.chooses_arithmetic or own.equalize == "auto" for own in rounded)
        return has_auto or self.weights_moved or bool(self.recipe and self.recipe.algorithms)

    def names(self, layer: Layer) -> Row:
        """The columns that name the layer as in the float model. They include any BatchNorm that
        another tool has folded in, and the activation only if it could be fused."""
        found: dict[Key, Member] = {}
        for member in layer.members:
            own = replace(member, layer=self.model.name_map(member.layer))
            if self.recipe or self.sim.activations or member.kind not in ACTIVATIONS or not found:
                found |= {each.key: each for each in self._stands_for.get(member.key, (own,))}
        *_, last = members = found.values()
        covers, types = [it.layer for it in members], "+".join(it.type for it in members)
        return {"layer": last.layer, "covers": covers, "call": last.call, "type": types}

    @cached_property
    def _stands_for(self) -> dict[Key, tuple[Member, ...]]:
        if self.recipe:  # our own layers list their BatchNorms
            return {}
        theirs, own = self.reference.layer_graph(self._first), self.layer_graph
        pairs = pair_layers(theirs, own, (self.reference.name_map, self.model.name_map)).pairs
        return {
            m.key: pair.members for pair in pairs for m in own.steps[pair.candidate.key].members
        }

    def _simulate(self) -> QuantSim:
        model = self.model
        if model.provenance.precision == "fake_quantized":
            sim = simulate(model)  # it holds its own float weights
        else:
            weights = self._float_weights()
            sim = simulate(model, lambda name: weights.get(model.name_map(name)))
        matrices = [s for s in sim.weights if s.has_float and s.on.ndim > 1]
        if self.recipe or model.qat_weights() or len(matrices) < 2:
            return sim
        # One layer that is far off is a fault. If most are, the weights were trained or rescaled.
        if sum(steps_from_float(sim, switch) > 1 for switch in matrices) > len(matrices) / 2:
            self.weights_moved = True
            return simulate(model)
        return sim

    def _float_weights(self) -> dict[str, Tensor]:
        source = self.model.qat_weights() or (None if self.weights_moved else self.reference)
        if source is None:
            return {}
        if self.recipe and isinstance(source, OnnxModel) and source.provenance.precision == "float":
            steps = source.layer_graph(self._first).steps.values()
            if any(it.members[0].type == "BatchNormalization" for it in steps):
                source = prepared(source, self.data)  # fold its BatchNorms as quantizing did
        theirs, own = (
            model.name_map.rename_layer_graph(model.layer_graph(self._first))[0]
            for model in (source, self.model)
        )
        return {n: it.values for n, it in weights_like(source, theirs, self.model, own)[0].items()}


def steps_from_float(sim: QuantSim, switch: WeightSwitch) -> float:
    """The RMS error of a weight over its RMS step. Rounding alone gives 0.3."""
    if switch.qparams is None or switch.qparams.scale is None:
        return 0.0
    error, step = switch.on - sim.constants[switch.name], switch.qparams.scale
    return float((error.float().square().mean() / step.double().square().mean()).sqrt())


def _layers_of(sim: QuantSim) -> dict[Key, Layer]:
    """Groups the simulator's quantizers by layer, in running order."""
    layers: dict[Key, Layer] = {}
    places: dict[Key, int] = defaultdict(int)
    switches: list[WeightSwitch | ActivationSwitch] = [*sim.weights, *sim.activations]
    for switch in switches:
        layer = layers.setdefault(switch.members[-1].key, Layer(switch.members))
        if isinstance(switch, WeightSwitch):
            layer.weights.append(switch)
        else:
            layer.activations.append(switch)
        op = switch.reader if isinstance(switch, WeightSwitch) else switch.off
        places[layer.key] = max(places[layer.key], sim.positions[op])
    return dict(sorted(layers.items(), key=lambda item: places[item[0]]))
