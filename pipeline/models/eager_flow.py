"""Recovers an eager module's data flow from one real run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.models.eager_watch import Watcher
from pipeline.models.flow import WEIGHTED, Flow, FlowBuilder, Kind, Output, Parameters
from pipeline.models.naming import (
    ROLES,
    Frame,
    Naming,
    Operation,
    function_name,
    kind_of,
    parameter_name,
)
from pipeline.models.nested import flatten
from pipeline.models.state import fake_quantizer_scale, per_tensor

_FUNCTIONAL_BATCH_NORM = "input running_mean running_var weight bias training momentum eps"
_TORCH_BATCH_NORM = "input weight bias running_mean running_var training momentum eps"


@dataclass
class _Event:
    """A function or module call. Values are numbered anew each time a tensor is written."""

    source: Operation | tuple[Frame, ...]
    reads: list[int]
    writes: list[int]
    outputs: dict[str, Output]


class FlowRecorder(Watcher):
    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        stored = itertools.chain(root.named_parameters(), root.named_buffers())
        self._stored_names = {id(tensor): name for name, tensor in stored}
        self.stored_read: set[str] = set()
        self._values = WeakIdKeyDictionary()  # only tensors that depend on the model's inputs
        self._numbers = itertools.count()
        self._module_reads: list[list[int]] = []
        self._events: list[_Event] = []

    def record(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> tuple[Flow, Naming]:
        builder = FlowBuilder()
        for position, tensor in enumerate([*args, *kwargs.values()]):
            builder.add_input(position, self._write(tensor), Output(tensor.ndim))
        outputs = flatten(self.run(args, kwargs))
        operations = [event.source for event in self._events if isinstance(event.source, Operation)]
        naming = Naming(operations)
        self._add_steps(builder, naming)
        scales = {path: _scale(tensor, None) for path, tensor in outputs.items()}
        values = {path: self._values.get(tensor) for path, tensor in outputs.items()}
        return builder.finish(values, scales), naming

    def entered(self, frame: Frame, arguments: Any) -> None:
        self._module_reads.append(self._read(arguments))

    def left(self, frame: Frame, module: nn.Module, result: Any) -> Any:
        outputs = {path: Output(t.ndim, _scale(t, module)) for path, t in flatten(result).items()}
        stack = (*self.stack, frame)
        self._events.append(_Event(stack, self._module_reads.pop(), self._read(result), outputs))
        return result

    def called(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        raw_name = getattr(function, "__name__", "call")
        name = function_name(raw_name)
        written = flatten(args[0] if name == "setitem" else result)
        if not written:
            return result
        given = flatten((args, kwargs)).values()
        self.stored_read.update(filter(None, (self._stored_names.get(id(t)) for t in given)))
        reads = self._read((args, kwargs))
        kind = kind_of(name, args, kwargs)
        returns_input = bool(args) and result is args[0]
        is_no_op = returns_input and kind in (Kind.MOVE, Kind.IDENTITY)
        writes: list[int] = []
        if reads and not is_no_op:
            writes = [self._write(tensor) for tensor in written.values()]
            if (returns_input or name == "setitem") and args[0]._base is not None:
                writes.append(self._write(args[0]._base))
        parameters = self._parameters(function, kind, args, kwargs)
        operation = Operation(tuple(self.stack), name, kind, bool(writes), parameters)
        outputs = {path: Output(t.ndim, _scale(t, None)) for path, t in written.items()}
        self._events.append(_Event(operation, reads, writes, outputs))
        return result

    def _add_steps(self, builder: FlowBuilder, naming: Naming) -> None:
        inner_parameters: dict[Frame, Parameters] = {}
        for event in self._events:
            if isinstance(event.source, Operation):
                operation = event.source
                layer = naming.layer_frame(operation.stack)
                if layer is not None and operation.parameters and operation.on_data:
                    inner_parameters[layer] = operation.parameters
                if layer is not None or not operation.on_data:
                    continue
                member, parameters = naming.member_of(operation), operation.parameters
            elif naming.layer_frame(event.source) is event.source[-1]:
                frame = event.source[-1]
                member, parameters = naming.module_member(frame), inner_parameters.get(frame)
            else:
                continue
            step = builder.add((member,), event.reads, event.writes, parameters)
            if step is not None:
                step.outputs = event.outputs

    def _read(self, value: Any) -> list[int]:
        return [self._values[t] for t in flatten(value).values() if t in self._values]

    def _write(self, tensor: Tensor) -> int:
        self._values[tensor] = number = next(self._numbers)
        return number

    def _parameters(
        self, function: Any, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Parameters | None:
        if kind in WEIGHTED:
            order = "input weight bias"
        elif kind is Kind.BATCH_NORM:
            order = _TORCH_BATCH_NORM if function is torch.batch_norm else _FUNCTIONAL_BATCH_NORM
        else:
            return None
        given = dict(zip(order.split(), args, strict=False)) | kwargs
        tensors = {role: given[key] for role, key in ROLES.items() if given.get(key) is not None}
        names = {
            role: parameter_name(self.stack[-1], role, self._stored_names[id(tensor)])
            for role, tensor in tensors.items()
            if id(tensor) in self._stored_names
        }
        if given.get("training"):
            names.pop("mean", None)
        computed = any(id(tensor) not in self._stored_names for tensor in tensors.values())
        return Parameters(**names, eps=given.get("eps", 1e-5), computed=computed)


def _scale(tensor: Tensor, module: nn.Module | None) -> float | None:
    if tensor.is_quantized:
        return tensor.q_scale() if tensor.qscheme() == torch.per_tensor_affine else None
    return per_tensor(fake_quantizer_scale(getattr(module, "activation_post_process", None)))
