"""Finds the layer sequences that can be fused, and says what prevents the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.models.base import along
from pipeline.models.layer_graph import (
    ACTIVATIONS,
    WEIGHTED,
    Key,
    Kind,
    LayerGraph,
    Member,
    Parameters,
    Step,
)
from pipeline.models.naming import fused_functions, kind_of

# After a conv or linear, the members must follow in this order.
_ORDER = {
    **dict.fromkeys(WEIGHTED, 0),
    Kind.BATCH_NORM: 1,
    Kind.ADD: 2,
    **dict.fromkeys(ACTIVATIONS, 3),
}


@dataclass(frozen=True)
class Block:
    """A step that would extend a pattern, and why it cannot."""

    step: Step
    reason: str
    by_quantizer: bool = False


@dataclass
class Pattern:
    """A conv or linear, with the steps after it that can join it."""

    steps: list[Step]
    blocks: list[Block] = field(default_factory=list)

    @property
    def members(self) -> list[Member]:
        return [member for step in self.steps for member in step.members]


def find_patterns(layer_graph: LayerGraph, merge_shared: bool = False) -> list[Pattern]:
    """The fusable patterns. With `merge_shared`, a module that is called twice may join one."""
    finder = _Finder(layer_graph, merge_shared)
    return [finder.grow(step) for step in layer_graph.steps.values() if step.kind in WEIGHTED]


def kinds_of(member: Member) -> list[Kind]:
    """A layer's kinds. A module that torch.ao has fused, such as a ConvReLU2d, has several."""
    return [member.kind, *(kind_of(name, (), {}) for name in fused_functions(member.type))]


def foldable_pairs(layer_graph: LayerGraph) -> list[tuple[Step, Step]]:
    """Each conv or linear with the BatchNorm that can be folded into its weights."""
    chains = (pattern.steps for pattern in find_patterns(layer_graph, merge_shared=True))
    return [(s[0], s[1]) for s in chains if len(s) > 1 and s[1].kind is Kind.BATCH_NORM]


def bias_name(parameters: Parameters) -> str:
    """The name of a layer's bias, or the one it gets from folding."""
    weight = parameters.weight or ""
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    return parameters.bias or f"{stem}bias"


def fold_batch_norm(
    kind: Kind, weight: Tensor, bias: Tensor | None, norm: dict[str, Tensor], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The folded weight and bias, and the factor by which the weight was multiplied.

    `norm` holds the BatchNorm's `mean` and `var`, and its `weight` and `bias` if it has them.
    """
    device, weight = weight.device, weight.cpu()  # MPS has no float64
    norm = {role: tensor.cpu() for role, tensor in norm.items()}
    gain = torch.rsqrt(norm["var"].double() + eps) * norm.get("weight", 1.0)
    shifted = -norm["mean"].double() + (0.0 if bias is None else bias.cpu().double())
    folded_bias = shifted * gain + norm.get("bias", 0.0)
    if kind is Kind.CONV_TRANSPOSE:  # weights are (inputs, outputs per group, ...)
        per_group = gain.reshape(-1, weight.shape[1])
        per_input = per_group.repeat_interleave(len(weight) // len(per_group), dim=0)
        factor = per_input.reshape(*per_input.shape, *[1] * (weight.ndim - 2))
    else:
        factor = along(gain, weight, 0)
    folded = weight * factor.to(torch.promote_types(weight.dtype, torch.float32))
    return folded.to(device, weight.dtype), folded_bias.to(weight.dtype).to(device), factor


class _Finder:
    def __init__(self, layer_graph: LayerGraph, merge_shared: bool) -> None:
        self._layer_graph = layer_graph
        self._merge_shared = merge_shared
        self._taken: set[Key] = set()
        self._calls = Counter(member.layer for member in layer_graph.members() if member.is_module)
        # What follows each use of a weight, and what each layer follows.
        self._followers: dict[str | None, set[str | None]] = defaultdict(set)
        self._leaders: dict[str, set[str]] = defaultdict(set)
        for step in layer_graph.steps.values():
            reader = layer_graph.sole_reader(step)
            self._followers[step.parameters.weight].add(reader.key.layer if reader else None)
            self._leaders[step.key.layer].update(key.layer for key in step.inputs)

    def grow(self, start: Step) -> Pattern:
        pattern = Pattern([start])
        while True:
            last = pattern.steps[-1]
            fitting = [step for step in self._layer_graph.readers(last) if self._fits(last, step)]
            blocks = [block for step in fitting if (block := self._block(last, step))]
            if blocks or not fitting:
                pattern.blocks = blocks
                return pattern
            pattern.steps.append(fitting[0])
            self._taken.add(fitting[0].key)

    def _fits(self, last: Step, step: Step) -> bool:
        if step.key in self._taken or (step.kind is Kind.ADD and len(step.inputs) != 2):
            return False
        return _ORDER.get(step.kind, -1) > _ORDER.get(kinds_of(last.members[-1])[-1], len(_ORDER))

    def _block(self, last: Step, step: Step) -> Block | None:
        name = last.key.layer
        others = [other.key.layer for other in self._layer_graph.readers(last) if other is not step]
        if others:
            return Block(step, f"the output of {name} also feeds {', '.join(others)}")
        if last.is_model_output:
            return Block(step, f"the output of {name} is also an output of the model")
        if step.inputs.count(last.key) > 1:
            return Block(step, f"{step.key.layer} reads the output of {name} twice")
        if step.kind is not Kind.ADD and any(out.scale for out in last.outputs.values()):
            return Block(step, f"a quantizer sits between {name} and {step.key.layer}", True)
        reason = self._fold_obstacle(last, step) if step.kind is Kind.BATCH_NORM else None
        reason = reason or self._sharing_obstacle(step)
        return Block(step, reason) if reason else None

    def _fold_obstacle(self, layer: Step, norm: Step) -> str | None:
        name, norm_name = layer.key.layer, norm.key.layer
        if norm.parameters.computed or layer.parameters.computed or not layer.parameters.weight:
            return f"the weights of {name} or {norm_name} are computed at run time"
        if not norm.parameters.mean:
            return f"{norm_name} normalises by each batch's own statistics"
        if layer.kind is Kind.LINEAR and any(out.rank != 2 for out in layer.outputs.values()):
            return f"{norm_name} normalises axis 1, but {name} writes its features to the last axis"
        if layer.kind is Kind.LINEAR and layer.members[0].stores_inputs_first:
            return f"{name} stores its weight as (inputs, outputs)"
        if len(self._followers[layer.parameters.weight]) > 1:
            return f"the weights of {name} are shared with a call that {norm_name} does not follow"
        return None

    def _sharing_obstacle(self, step: Step) -> str | None:
        if self._merge_shared or len(step.members) > 1:
            return None
        name = step.key.layer
        if self._calls[name] > 1 and len(self._leaders[name]) > 1:
            return (
                f"{name} is shared: it is called {self._calls[name]} times, after different layers"
            )
        return None
