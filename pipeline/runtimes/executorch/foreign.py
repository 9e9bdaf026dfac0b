"""A `.pte` program without its graph: all that is known of it is read from its bytes."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import Provenance, Trace, Weight
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.quant_params import Quantizer
from pipeline.runtimes.executorch.library import read_program
from pipeline.runtimes.executorch.model import PteFile

if TYPE_CHECKING:
    from pipeline.runtimes.base import Runtime

_BACKEND = "XnnpackBackend"
_XNN_HALF = (2, 14)  # XNNDatatype: fp16 and bf16
_XNN_QUANTIZED = 2  # XValueUnion


class ForeignPte(PteFile):
    def __init__(self, runtime: Runtime, content: bytes, why_no_layers: str) -> None:
        program = read_program(content)
        from executorch.exir.tensor import get_scalar_type

        plan = _forward(program)
        self._backend, self._content, self.why_no_layers = runtime, content, why_no_layers
        tensors = [plan.values[index].val for index in plan.inputs]
        if not all(hasattr(it, "sizes") for it in tensors):
            raise InputError("it takes a number, a flag or None. Export it with tensors only")
        self.shapes = [tuple(it.sizes) for it in tensors]
        self.dim_orders = [it.dim_order for it in tensors]
        # It says whether an input has open axes, and not which.
        names, self._paths = (_paths(it) for it in vars(plan.container_meta_type).values())
        names = [it[2:] if it.startswith("1.") else f"input {n}" for n, it in enumerate(names)]
        self.inputs = [
            InputSpec(name, get_scalar_type(it.scalar_type), _shape(it))
            for name, it in zip(names, tensors, strict=True)
        ]
        values = [it for own in plan.delegates for it in _xnn_values(program, own)]
        types = {get_scalar_type(it.val.scalar_type) for it in plan.values if _is_stored(it.val)}
        is_quantized = (
            any(kind == _XNN_QUANTIZED for kind, _ in values)
            or any(it.name.startswith(("quantized_decomposed", "torchao")) for it in plan.operators)
            or torch.int8 in types
        )
        self.provenance = Provenance("quantized" if is_quantized else "float")
        self._is_half = any(it in _XNN_HALF for _, it in values) or torch.float16 in types
        self._method.loaded()  # an operator may have no kernel
        self._has_open_batch = any(it.shape_dynamism for it in tensors) and self._takes_one_sample()

    def _takes_one_sample(self) -> bool:
        specs = zip(self.inputs, self.shapes, self.dim_orders, strict=True)
        ones = [
            torch.empty_permuted((1, *shape[1:]) if shape else (), order, dtype=it.dtype).fill_(1)
            for it, shape, order in specs
        ]
        with suppress(InputError):
            outputs = [it for it in self._method(ones) if isinstance(it, Tensor) and it.ndim]
            return all(len(it) == 1 for it in outputs)
        return False

    @property
    def program(self) -> bytes:
        return self._content

    @property
    def fixed_batch_size(self) -> int | None:
        """One that is open is run a sample at a time, as ours are."""
        return 1 if self._has_open_batch else next((it[0] for it in self.shapes if it), None)

    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        if taps or forced:
            raise InputError(self.why_no_layers)
        flat = self._method(self.flat_inputs(batch))[-len(self._paths) :]  # after changed inputs
        outputs = zip(self._paths, flat, strict=True)
        return Trace({}, {path: it.contiguous() for path, it in outputs if isinstance(it, Tensor)})

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return LayerGraph({}, {}, {})

    def weights(self) -> dict[str, Weight]:
        return {}

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return []

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        return {}

    @property
    def has_half_weights(self) -> bool:
        return self._is_half


def _forward(program: Any) -> Any:
    """The runtime may end the process over some of what is refused here."""
    plans = {it.name: it for it in program.execution_plan}
    if (plan := plans.get("forward")) is None:
        raise InputError(f"it has no method `forward`, only {', '.join(plans)}")
    if others := {it.id for it in plan.delegates} - {_BACKEND}:
        raise InputError(f"it needs the backend {min(others)}, and only XNNPACK is run here")
    notes = (getattr(it.val, "extra_tensor_info", None) for it in plan.values)
    if any(it and it.location for it in notes):
        raise InputError("its weights are in a .ptd file. Export it with its weights inside")
    return plan


def _shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(None if tensor.shape_dynamism and n > 1 else n for n in tensor.sizes)


def _is_stored(value: Any) -> bool:
    return getattr(value, "data_buffer_idx", 0) > 0


def _paths(tree: str) -> list[str]:
    """Of a pytree's leaves. torch's own reader imports the modules that the text names."""

    def below(spec: Any) -> Iterator[tuple[Any, ...]]:
        children, context = spec["children_spec"], spec["context"]
        keys = json.loads(context) if str(context).startswith("[") else None
        keys = keys[0] if keys and isinstance(keys[0], list) else keys  # of a dataclass
        if spec["type"] is None:
            yield ()
        for key, child in zip(keys or range(len(children)), children, strict=True):
            yield from ((key, *rest) for rest in below(child))

    return [".".join(map(str, keys)) for keys in below(json.loads(tree)[1])]


def _xnn_values(program: Any, delegate: Any) -> Iterator[tuple[int, int]]:
    """The kind and the type of each tensor. ExecuTorch has no Python reader of XNNPACK's schema."""
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
    from flatbuffers import number_types
    from flatbuffers.table import Table

    data = program.backend_delegate_data[delegate.processed.index].data
    start = XNNHeader.from_bytes(data[: XNNHeader.EXPECTED_LENGTH]).flatbuffer_offset

    def table(at: int) -> Any:
        return Table(data, Table(data, 0).Indirect(at))

    graph = table(start)
    for n in range(graph.VectorLen(values := graph.Offset(8))):
        value = table(graph.Vector(values) + 4 * n)
        kind, tensor = (
            value.GetSlot(4, 0, number_types.Uint8Flags),
            table(value.Pos + value.Offset(6)),
        )
        yield kind, 0 if kind == _XNN_QUANTIZED else tensor.GetSlot(4, 0, number_types.Int16Flags)
