"""Turns the operators of torch's trace into events, each with its role."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.results import NO_LAYER
from pipeline.models.layer_graph import Kind
from pipeline.models.naming import function_name, kind_of
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Role
from pipeline.profiling.ops.torch_flops import UncountedError, count_macs, multiplies
from pipeline.profiling.ops.torch_trace import Call, Span

_CONVERSION = re.compile(r"(::|_)(de)?quantize(_|$)|fake_quant|choose_qparams|::int_repr$")
_INTEGER = re.compile(r"^quantized::|::quantized_|^onednn::q|::_int_mm$")
_AUTOGRAD = "autograd::engine::evaluate_function"
_FLOAT_TYPE = re.compile(r"float|double|half|TensorList", re.IGNORECASE)
_NO_ARITHMETIC = re.compile(
    r"(new_)?(empty|zeros?|ones|full)(_like|_strided|_affine_quantized)?|fill|arange|copy|cat"
    r"|stack|repeat|embedding|gather|index(_select)?|item|lift_fresh|assert.*|sym_.*|q_.*"
)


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
                    uncounted = f"the trace does not tell the sizes that {error} multiplies"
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
        """The conversions that a kernel makes for itself, as a dynamic one does, are set apart."""
        apart = [] if described.role == "conversion" else list(_conversions(call.op))
        described = replace(described, stack=call.stack)
        yield self._with_cost(described, call.op, apart)
        for op in apart:
            inner = replace(described, flops=None, uncounted=None, shapes=None)
            yield self._with_cost(replace(inner, kernel=op.name, role="conversion"), op, [])

    def remainder(self, layer: str, nanoseconds: int, events: Sequence[Event]) -> Event:
        """What is left of a stretch of time: Python, or on a GPU, the device standing idle."""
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
    """Without scalars. autograd's own wrapper has no inputs, so it takes its function's."""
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
