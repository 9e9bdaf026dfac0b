"""A fake-quantized graph whose weights and ranges are trained, and a plain graph of each state.

An activation's scale is trained as in LSQ (Esser et al., 2020). A weight's scale stretches its
levels without rounding the weights again, which would undo GPTQ. Zero points and channel factors
stay fixed.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import functional

from pipeline.models.base import along
from pipeline.models.graph import nodes
from pipeline.models.graph.quantizers import qparams_at
from pipeline.models.layer_graph import Kind
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.saturation import has_pairs, within_pairs
from pipeline.quantize.simulator.parts import Product

RATE = 0.01  # Adam's learning rate, in each tensor's unit
_MOST_CHANGE = 0.1  # the share by which one step may change the loss
_RANGE_UNIT = 0.2  # of the logarithm of an activation's scale
_LEAST_SIZE = 0.01  # the size assumed for a bias of zeros


class _Change(NamedTuple):
    """A trained offset, in a unit that lets one learning rate suit every tensor and bit width."""

    learned: nn.Parameter
    unit: Tensor | float


class Learner(Interpreter):
    def __init__(self, module: GraphModule, lr: float | None = None) -> None:
        """`lr` is one rate for all weights and biases, whatever their steps."""
        super().__init__(module)
        self.extra_traceback = False
        self._constants = constants = nodes.constant_nodes(module.graph)
        stored = dict(module.named_parameters(remove_duplicate=False))
        found = ((n, qparams_at(n, constants)) for n in module.graph.nodes if nodes.is_quantize(n))
        self._static = {n: q for n, q in found if q and not q.dynamic and q.dtype != "int32"}
        self._changes: dict[Hashable, _Change] = {}  # by a scale's `_key`, or a tensor's id
        self._ceilings: dict[Hashable, float] = {}
        units: dict[int, Tensor] = {}
        for node, qparams in self._static.items():
            assert qparams.scale is not None
            key, source, (low, high) = self._key(node), nodes.source_of(node), qparams.limits
            if source.op == "get_attr" and source.target not in stored:
                continue  # channel factors
            unit = 2 / (high - low) if node in constants else _RANGE_UNIT
            self._changes[key] = _Change(nn.Parameter(torch.zeros(qparams.scale.shape)), unit)
            if source.op == "get_attr":
                value = stored[str(source.target)]
                units[id(value)] = qparams.broadcast(value)[0].float()
            elif nodes.op_kind(source) is Kind.RELU6:  # or onnxruntime would not fuse it
                self._ceilings[key] = max(6 * (1 - 1e-6) / qparams.span[1], 1)
        coarsest = max(
            (self._changes[n].unit for n in self._static if n in self._changes), default=0
        )
        for value in stored.values():
            if value.is_floating_point():
                size = value.detach().square().mean().sqrt().clamp_min(_LEAST_SIZE)
                own = lr / RATE if lr else units.get(id(value), size * coarsest)
                self._changes[id(value)] = _Change(nn.Parameter(torch.zeros_like(value)), own)

    def parameters(self) -> list[nn.Parameter]:
        return [change.learned for change in self._changes.values()]

    def limit_units(self, loss: Tensor) -> None:
        """Shrinks the units so that one step changes the loss by only a small share, split among
        the tensors. Adam moves all values at once, which would wreck a large or sensitive tensor.
        """
        slopes = torch.autograd.grad(loss, self.parameters(), materialize_grads=True)
        allowed = _MOST_CHANGE * loss.detach().abs() / len(slopes)
        for (key, change), slope in zip(self._changes.items(), slopes, strict=True):
            factor = (allowed / (RATE * slope.abs().sum())).nan_to_num(1).clamp(max=1)
            self._changes[key] = change._replace(unit=change.unit * factor)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        change = self._changes.get(id(value))
        return value.detach() + change.learned * change.unit if change else value

    def run_node(self, n: Node) -> Any:
        """Runs a node, with the straight-through estimator for quantizers."""
        if n.target is torch.ops.aten.copy.default:
            return nodes.differentiable_copy(*self.fetch_args_kwargs_from_env(n)[0])
        if not (nodes.is_quantize(n) or nodes.is_dequantize(n)):
            return super().run_node(n)
        given: Any = self.map_nodes_to_values(nodes.arguments(n), n)
        x, scale, zero_point = list(given.values())[:3]
        if nodes.is_dequantize(n) or given["dtype"] is torch.int32:  # a bias's steps are too fine
            return x
        scale, zero_point, gain = (
            along(torch.as_tensor(it).to(x.dtype), x, given.get("axis", 0))
            for it in (scale, zero_point, self._gain(n))
        )
        scale = scale.detach()  # a dynamic quantizer's scale has a gradient
        steps = (x / (scale if n in self._constants else scale * gain)).add_(zero_point.detach())
        levels = functional.hardtanh(steps, given["quant_min"] - 0.49, given["quant_max"] + 0.49)
        with torch.no_grad():
            levels.round_().sub_(zero_point)
        return levels * (scale * gain)

    @torch.no_grad()
    def state(self) -> GraphModule:
        """A copy of the graph, with what has been learned so far."""
        module: Any = copy.deepcopy(self.module)
        for name, value in module.named_parameters():
            value.copy_(self.get_attr(name, (), {}))
        twins = dict(zip(self.graph.nodes, module.graph.nodes, strict=True))
        for node, qparams in self._static.items():
            if self._key(node) in self._changes:
                assert qparams.scale is not None
                levels = _levels(node, twins[node], qparams) if node in self._constants else None
                _set_scale(twins[node], qparams.scale.float() * self._gain(node))
                if levels is not None:
                    _set_levels(twins[node], levels)
        for node in twins.values():
            if nodes.is_quantize(node) and nodes.arguments(node)["dtype"] is torch.int32:
                layer = next(iter(next(iter(node.users)).users))
                x, weight = (_scale_of(n) for n in layer.all_input_nodes if n not in node.users)
                _set_scale(node, x * weight)
        return nodes.tidy(module)

    def _key(self, node: Node) -> object:
        """Identifies a scale. Activations that share one, as across a max pool, keep sharing it."""
        return node if node in self._constants else node.args[1:]

    def _gain(self, node: Node) -> Tensor:
        if not (change := self._changes.get(key := self._key(node))):
            return torch.ones(())
        return (change.learned * change.unit).exp().clamp(max=self._ceilings.get(key, torch.inf))


def _levels(calibrated: Node, tuned: Node, qparams: QuantParams) -> Tensor:
    """The tuned weight's levels. If no pair of weights could saturate before, none can
    afterwards."""
    before, after = (
        qparams.quantize(nodes.constant_value(it.all_input_nodes[0])) for it in (calibrated, tuned)
    )
    readers = (reader for dequantize in tuned.users for reader in dequantize.users)
    product = Product(inputs_first=any(nodes.op_name(it) == "addmm" for it in readers))
    can_overflow = qparams.signed and qparams.limits[1] > 64 and before.ndim > 1
    if can_overflow and has_pairs(product, before) and within_pairs(product, before).equal(before):
        return within_pairs(product, after)
    return after


def _set_levels(quantize: Node, levels: Tensor) -> None:
    """Adds an offset that moves the float weight onto these levels, as is done for GPTQ."""
    module: Any = quantize.graph.owning_module
    weight, qparams = nodes.source_of(quantize), qparams_at(quantize, set(quantize.all_input_nodes))
    assert qparams is not None
    offset = (qparams.dequantize(levels) - nodes.constant_value(weight)).contiguous()
    stored = nodes.store(
        module, quantize, nodes.OFFSET_PREFIX + quantize.name, offset, trains=False
    )
    with module.graph.inserting_before(quantize):
        moved = module.graph.call_function(torch.ops.aten.add.Tensor, (weight, stored))
    quantize.update_arg(0, moved)


def _set_scale(quantize: Node, scale: Tensor) -> None:
    new: Any = float(scale.max())
    if isinstance(quantize.args[1], Node):
        module: Any = quantize.graph.owning_module
        new = nodes.store(module, quantize, f"_scale_{quantize.name}", scale, trains=False)
    for node in (quantize, *quantize.users):
        node.update_arg(1, new)


def _scale_of(node: Node) -> Tensor:
    """The scale of the last quantizer before this node."""
    scale = nodes.scale_at(node)
    return _scale_of(node.all_input_nodes[0]) if scale is None else scale.float()
