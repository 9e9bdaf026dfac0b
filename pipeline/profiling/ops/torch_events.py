"""Turns the operators of torch's trace into events, each with its role and its FLOPs.

torch's own `with_flops` knows 2-D float convs and four matrix products, and gives 0 for the rest.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.results import NO_LAYER
from pipeline.models.layer_graph import Kind
from pipeline.models.naming import function_name, kind_of
from pipeline.models.scopes import Scope
from pipeline.models.torch_ao.modules import is_kernel
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Role
from pipeline.profiling.ops.torch_trace import Call, Span

_CONVERSION = re.compile(r"(::|_)(de)?quantize(_|$)|fake_quant|choose_qparams|::int_repr$")
_INTEGER = re.compile(r"^quantized::|::quantized_|^onednn::q|::_int_mm$")
_AUTOGRAD = "autograd::engine::evaluate_function"
_FLOAT_TYPE = re.compile(r"float|double|half|TensorList", re.IGNORECASE)
_NO_ARITHMETIC = re.compile(
    r"(new_)?(empty|zeros?|ones|full)(_like|_strided|_affine_quantized)?|fill|arange|copy|cat"
    r"|stack|repeat|embedding|gather|index(_select)?|item|lift_fresh|assert.*|sym_.*|q_.*"
)
_PRODUCT = re.compile(
    r"(::|_)(q?conv(\dd|olution)?|q?linear|trilinear|matmul|(add|badd)?b?mm|(add)?mv|dot|einsum"
    r"|attention|lstm|gru|rnn)(_|$)"
)
_NO_PRODUCT = re.compile(r"upsample|pack$|flatten|thnn_fused")


@dataclass(frozen=True)
class EventMaker:
    detail: Detail
    on_gpu: bool

    def describe(
        self, scope: Scope, op: Span, packed_macs: Callable[[], int] | None = None
    ) -> Event:
        """The operator's event, before any cost is known."""
        flops = uncounted = None
        if self.detail.flops:
            try:
                flops = 2 * count_macs(op) or None
            except UncountedError as error:
                if packed_macs is not None and multiplies(op):
                    flops = 2 * packed_macs()
                else:
                    uncounted = f"the trace does not record the sizes that {error} multiplies"
        shapes = _input_shapes(op)
        return Event(
            layer=scope.layer or NO_LAYER,
            op=scope.op,
            kernel=op.name,
            role=_role(op, scope.converts),
            self_ms=0.0,
            call=scope.call,
            covers=scope.covers,
            flops=flops,
            uncounted=uncounted,
            shapes=json.dumps(shapes) if self.detail.shapes and shapes else None,
        )

    def measured(self, described: Event, call: Call) -> Iterator[Event]:
        """The call's events. Conversions inside a kernel, as in a dynamic one, get their own
        events."""
        apart = [] if described.role == "conversion" else list(_conversions(call.op))
        described = replace(described, stack=call.stack)
        yield self._with_cost(described, call.op, apart)
        for op in apart:
            inner = replace(described, flops=None, uncounted=None, shapes=None)
            yield self._with_cost(replace(inner, kernel=op.name, role="conversion"), op, [])

    def remainder(self, layer: str, nanoseconds: int, events: Sequence[Event]) -> Event:
        """The time that no event covers: Python on the CPU, or idle time on a GPU."""
        whole = nanoseconds / 1e6
        own = max(whole - sum(event.self_ms for event in events), 0.0)
        host = max(whole - sum(event.host_ms or 0.0 for event in events), 0.0)
        return Event(layer, "", RUNTIME, "other", own, host_ms=host if self.on_gpu else None)

    def _with_cost(self, event: Event, op: Span, apart: Sequence[Span]) -> Event:
        def own(amount: Callable[[Span], int]) -> int:
            return amount(op) - sum(map(amount, apart))

        host_ms = own(lambda span: span.host_ns) / 1e6
        device_ms = own(lambda span: sum(part.device_ns for part in span.walk())) / 1e6
        allocated = own(lambda span: sum(part.allocated_bytes for part in span.walk()))
        return replace(
            event,
            self_ms=device_ms if self.on_gpu else host_ms,
            host_ms=host_ms if self.on_gpu else None,
            allocated_bytes=allocated if self.detail.memory else None,
        )


def _input_shapes(op: Span) -> list[Any]:
    """The shapes of the inputs, without scalars. autograd's wrapper takes those of its function."""
    given = op.children[0] if op.name.startswith(_AUTOGRAD) and op.children else op
    return [shape for shape in given.args.get("Input Dims", []) if shape]


def _conversions(op: Span) -> Iterator[Span]:
    for child in op.children:
        yield from [child] if _CONVERSION.search(child.name) else _conversions(child)


def _role(op: Span, converts: bool) -> Role:
    products = [span for span in op.walk() if multiplies(span)]
    if _CONVERSION.search(op.name) or (converts and not products):
        return "conversion"
    name = function_name(op.name.rpartition("::")[2])
    if kind_of(name, (), {}) in (Kind.MOVE, Kind.IDENTITY) or _NO_ARITHMETIC.fullmatch(name):
        return "other"
    if any(_INTEGER.search(span.name) for span in (op, *products)):
        return "float" if "fp16" in name else "integer"
    types = " ".join(op.args.get("Input type", []))
    if re.search(r"c10::qu?int", types):
        return "integer"
    if not types or _FLOAT_TYPE.search(types):
        return "float"
    return "integer" if products else "other"  # arithmetic on indices and masks


class UncountedError(Exception):
    """The trace lacks the sizes of a product. The argument is the operator's name."""


def multiplies(op: Span) -> bool:
    return bool(_PRODUCT.search(op.name)) and not _NO_PRODUCT.search(op.name)


def count_macs(op: Span) -> int:
    """Count from the shapes of the outermost operators that have a formula."""
    if formula := _FORMULAS.get(op.name.removeprefix("aten::")):
        try:
            return formula(op.args["Input Dims"], op.args.get("Concrete Inputs", []))
        except (LookupError, TypeError, ValueError):  # a nested tensor has no shape in the trace
            raise UncountedError(op.name) from None
    inner = sum(map(count_macs, op.children))
    if not inner and multiplies(op) and not any(map(multiplies, op.children)):
        raise UncountedError(op.name)
    return inner


def packed_macs(function: Any, args: Sequence[Any], result: Any) -> Callable[[], int] | None:
    """Count the MACs of torch.ao's convs and linears, whose packed weights have no shape in the
    trace.

    The count is deferred, since unpacking the weights runs operators that the model does not.
    """
    packed: Any = next((item for item in args if isinstance(item, torch.ScriptObject)), None)
    if packed is None or not is_kernel(function) or not isinstance(result, Tensor):
        return None
    given, made = args[0].shape, result.shape
    if function.__name__.startswith("linear"):
        return lambda: made.numel() * given[-1]
    if function.__name__.startswith("conv"):
        side = given if "transpose" in function.__name__ else made
        return lambda: side.numel() * packed.weight().shape[1:].numel()
    return None


def _product(first: int, shapes: Any, _: Any) -> int:
    left, right = shapes[first : first + 2]
    batch = math.prod(np.broadcast_shapes(left[:-2], right[:-2]))
    return batch * math.prod(left[-2:-1]) * left[-1] * (right[-1] if len(right) > 1 else 1)


def _convolution(shapes: Any, values: Any) -> int:
    given, weight = shapes[:2]
    if values[6] == "True":  # transposed: each input value meets the kernels of its group once
        return math.prod(given) * math.prod(weight[1:])
    kernel = np.array(weight[2:])
    stride, padding, dilation = (np.array(json.loads(text)) for text in values[3:6])
    lengths = (np.array(given[2:]) + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return given[0] * math.prod(lengths.tolist()) * math.prod(weight)


def _convolution_backward(shapes: Any, values: Any) -> int:
    """The gradients of the input and of the weight each cost as much as the forward pass."""
    side = shapes[1] if values[7] == "True" else shapes[0]
    gradients = sum(json.loads(values[10].lower())[:2])
    return gradients * math.prod(side) * math.prod(shapes[2][1:])


def _attention(shapes: Any, _: Any) -> int:
    """The MACs of queries × keys and of scores × values. A mask does not reduce the count."""
    query, key, value = shapes[:3]
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(shapes: Any, values: Any) -> int:
    """Every position of every sample meets each weight once."""
    weights = shapes[3] or shapes[2]  # a packed sequence has one more argument before them
    matrices = [shape for shape in weights if len(shape) == 2]
    if not matrices:  # the trace leaves out a long list
        raise ValueError
    return math.prod(shapes[0][:-1]) * sum(map(math.prod, matrices))


def _quantized_recurrent(gates: int, shapes: Any, values: Any) -> int:
    is_packed = len(shapes[0]) == 2
    state = shapes[1 + is_packed]
    stacked, _, hidden = state[0] if gates == 4 else state
    directions = 2 if values[7 + is_packed] == "True" else 1
    widths = directions * shapes[0][-1] + (stacked - directions) * directions * hidden
    return math.prod(shapes[0][:-1]) * gates * hidden * (widths + stacked * hidden)


_FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul"), partial(_product, 0)),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "quantized::matmul"), partial(_product, 0)),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation", "addmv"), partial(_product, 1)),
    **dict.fromkeys(("baddbmm", "addbmm"), partial(_product, 1)),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "quantized_lstm": partial(_quantized_recurrent, 4),
    "quantized_gru": partial(_quantized_recurrent, 3),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "scaled_dot_product_attention": _attention,
}
