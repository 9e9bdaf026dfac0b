"""Runs a graph node by node, to read or replace its tensors or to attribute nodes to layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from pipeline.models.base import along
from pipeline.models.graph import nodes
from pipeline.models.layer_graph import Member, Tap
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.scopes import Around, Scope
from pipeline.models.state import to_cpu


class Tapper(Interpreter):
    """Keeps and replaces layer outputs. It also keeps the inputs of the quantizers in `readers`."""

    def __init__(
        self,
        module: GraphModule,
        points: Mapping[Node, list[Tap]],
        taps: frozenset[Tap],
        forced: Mapping[Tap, Tensor],
        readers: Mapping[Node, str],
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.kept: dict[Tap, Tensor] = {}
        self.read: dict[str, list[Tensor]] = {}
        self._points, self._taps, self._forced, self._readers = points, taps, forced, readers
        self._must_copy = nodes.writes_in_place(module)

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_usual = kwargs.keys() <= {"out_dtype"}
        return (quick_form(target) if is_usual else target)(*args, **kwargs)

    def run_node(self, n: Node) -> Any:
        if n in self._readers:
            given = self.env[n.all_input_nodes[0]]
            self.read.setdefault(self._readers[n], []).append(self._held(given))
        value = super().run_node(n)
        for tap in self._points.get(n, ()):
            if tap in self._taps and tap not in self.kept:
                self.kept[tap] = self._held(value)
            if _can_force(value, self._forced.get(tap)):
                target = value if nodes.mutates(n) else torch.empty_like(value)
                value = target.copy_(self._forced[tap])
        return value

    def _held(self, value: Any) -> Tensor:
        return to_cpu(value) if self._must_copy else value.detach().cpu()


def _can_force(own: Tensor, forced: Tensor | None) -> bool:
    return forced is not None and own.is_floating_point() and own.shape == forced.shape


class ScopedInterpreter(Interpreter):
    def __init__(self, module: GraphModule, around: Around) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._around = around
        self._scopes = {
            node: Scope.of(_owner(node), _converts(node))
            for node in module.graph.nodes
            if node.op in ("call_function", "call_module")
        }

    def run_node(self, n: Node) -> Any:
        if n not in self._scopes:
            return super().run_node(n)
        function = self.fetch_attr(n.target) if isinstance(n.target, str) else n.target
        return self._around(self._scopes[n], function, *self.fetch_args_kwargs_from_env(n))


def _converts(node: Node) -> bool:
    return nodes.is_quantizer_node(node) or nodes.op_name(node).startswith("choose_qparams")


def _owner(node: Node) -> tuple[Member, ...]:
    """The layer that a node's time belongs to.

    Quantizing belongs to the layer that wrote the tensor, and dequantizing to its first reader. At
    the model's inputs and outputs, and for weights, only one of those two exists.
    """
    if not _converts(node):
        layer_id = layer_id_of(node)
        return layer_id.members if layer_id else ()
    writer, readers = [nodes.source_of(node)], list(_readers(node))
    for neighbour in readers + writer if nodes.is_dequantize(node) else writer + readers:
        if not _converts(neighbour) and (layer_id := layer_id_of(neighbour)):
            return layer_id.members
    return ()


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if _converts(user) or layer_id_of(user) is None:
            yield from _readers(user)
        else:
            yield user


def quick_form(target: Any) -> Callable[..., Any]:
    """A faster function that gives bit-identical results, or else the target itself."""
    return _QUICK.get(str(target), target) if isinstance(target, torch._ops.OpOverload) else target


def _quantize(x: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Tensor:
    """Quantizes per tensor, or per channel if `rest` starts with an axis."""
    *axis, low, high, dtype = rest
    gain = 1.0 / scale
    if axis:
        gain, zero_point = along(gain, x, *axis), along(zero_point, x, *axis)
    levels = (x.float() * gain).round_().add_(zero_point).clamp_(low, high)
    # torch casts floats to bytes one by one, and to int32 several at a time.
    return (levels.int() if dtype in (torch.uint8, torch.int8) else levels).to(dtype)


def _dequantize(x: Tensor, scale: float, zero_point: int, *_: Any, out_dtype: Any = None) -> Tensor:
    return x.to(out_dtype or torch.float32, copy=True).sub_(zero_point).mul_(scale)


def _dequantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    if zero_point is not None and zero_point.any():
        x = x - along(zero_point, x, axis)
    return x.to(scale.dtype, copy=True).mul_(along(scale, x, axis)).to(out_dtype or torch.float32)


def _max_pool(x: Tensor, *arguments: Any) -> Tensor:
    """Pools in channels-last layout. Only that kernel is vectorised, which outweighs two copies."""
    if not (x.ndim == 4 and x.is_cpu and x.is_contiguous()):
        return torch.max_pool2d(x, *arguments)
    pooled = torch.max_pool2d(x.contiguous(memory_format=torch.channels_last), *arguments)
    return pooled.contiguous()


_QUICK: dict[str, Callable[..., Any]] = {
    "aten.max_pool2d.default": _max_pool,
    "quantized_decomposed.quantize_per_tensor.default": _quantize,
    "quantized_decomposed.dequantize_per_tensor.default": _dequantize,
    "quantized_decomposed.quantize_per_channel.default": _quantize,
    "quantized_decomposed.dequantize_per_channel.default": _dequantize_channels,
}
