"""Writes down what an eager module does in one real run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.models import torchao_tensors
from pipeline.models.eager_fx import packed_stems
from pipeline.models.eager_layout import Layout, join
from pipeline.models.eager_watch import Site, Watcher
from pipeline.models.flow import WEIGHTED, Kind, Output, Parameters, input_member
from pipeline.models.grids import Grid
from pipeline.models.naming import (
    ROLES,
    Frame,
    Operation,
    kind_of,
    operation_name,
    parameter_name,
)
from pipeline.models.nested import flatten, paths_of
from pipeline.models.source_lines import Line
from pipeline.models.state import fake_quantizer_scale, is_dynamic_quantizer, per_tensor, to_cpu
from pipeline.models.torch_ao import modules as ao
from pipeline.models.torch_ao.quantizers import activation_grid, dynamic_grid

_TO_NUMPY = ("numpy", "array")
_TO_PYTHON = (*_TO_NUMPY, "bool", "int", "float", "index", "item", "tolist", "equal", "allclose")
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "masked_select")
_FUNCTIONAL_BATCH_NORM = "input running_mean running_var weight bias training momentum eps"
_TORCH_BATCH_NORM = "input weight bias running_mean running_var training momentum eps"


@dataclass
class Call:
    """Of a function or a module. Values are numbered anew each time a tensor is written."""

    site: Site
    stack: tuple[Frame, ...]
    operations: list[Operation]  # none for a module, and two for a kernel such as add_relu
    reads: list[int]
    writes: list[int]
    outputs: dict[str, tuple[int | None, Output]]
    line: Line | None


@dataclass(eq=False)
class Conversion:
    """A value that goes on as another one: a quantizer has it, or it is dequantized."""

    site: Site
    stack: tuple[Frame, ...]
    before: int | None
    after: int | None
    name: str | None = None  # of the quantizer
    grid: Grid | None = None  # None for a module, which can be asked
    scale: float | None = None  # set when it rounds to one fixed scale
    is_input: bool = False  # a kernel rounds it for its own use
    values: Tensor | None = None  # what the quantizer was given


@dataclass
class Record:
    inputs: list[Call] = field(default_factory=list)
    events: list[Call | Conversion] = field(default_factory=list)
    outputs: dict[str, tuple[int | None, Output]] = field(default_factory=dict)


class Recorder(Watcher):
    def __init__(self, layout: Layout, keeps_values: bool = False) -> None:
        super().__init__(layout)
        self.stored_read: set[str] = set()
        self.reads_values = False  # so another batch may take another way through forward
        self._keeps_values = keeps_values
        self._stored_names = layout.stored_names()
        self._record = Record()
        self._values = WeakIdKeyDictionary()  # only tensors that depend on the model's inputs
        self._constants = WeakIdKeyDictionary()  # each with the weight that it stands for, if any
        self._scales: dict[int | None, float] = {}
        self._numbers = itertools.count()
        self._open_modules: list[tuple[list[int], Line | None]] = []
        self._in_numpy: int | None = None  # the last value that left torch

    def record(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> Record:
        for position, tensor in enumerate([*args, *kwargs.values()]):
            site, writes = Site(*input_member(position).key), [self._write(tensor)]
            self._record.inputs.append(Call(site, (), [], [], writes, self._given(tensor), None))
        self._record.outputs = self._given(self.run(args, kwargs))
        return self._record

    def entered(self, frame: Frame, arguments: Any) -> None:
        self._open_modules.append((self._read(arguments), self.line()))

    def left(self, frame: Frame, module: nn.Module, result: Any) -> Any:
        reads, line = self._open_modules.pop()
        site, stack, writes = Site(frame.path, frame.call), (*self.stack, frame), self._read(result)
        self._record.events.append(Call(site, stack, [], reads, writes, self._given(result), line))
        return result

    def rounded(self, site: Site, before: Tensor, result: Tensor) -> Tensor:
        if not self._read(before):
            self._constants[result] = self._stored_name(before)
            return result
        quantizer = self.layout.quantizers[site.path]
        scale = None if is_dynamic_quantizer(quantizer) else fake_quantizer_scale(quantizer)
        # A fused container calls its observer as a child, and then again from a hook.
        last = self._record.events[-1] if self._record.events else None
        is_repeat = (
            isinstance(last, Conversion)
            and last.name == site.path
            and last.after == self._values[before]
        )
        self._convert(
            site, before, result, name=None if is_repeat else site.path, scale=per_tensor(scale)
        )
        return result

    def called(
        self, site: Site, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        reads = self._read((args, kwargs))
        written = flatten(args[0] if site.function == "setitem" else result)
        self.reads_values |= bool(reads) and _shows_values(site.function, args, bool(written))
        if reads and site.function in _TO_NUMPY:
            self._in_numpy = next(self._numbers)
            self._add(
                site,
                [Operation(tuple(self.stack), "numpy", Kind.OTHER, True)],
                reads,
                [self._in_numpy],
                {},
            )
        elif site.function == "dequantize" or site.function.startswith("quantize_per_"):
            self._change_type(site, args, result)
        elif written:
            given = flatten((args, kwargs)).values()
            self.stored_read.update(filter(None, map(self._stored_name, given)))
            self._note_input_rounding(site, function, args)
            self._add_function(site, function, args, kwargs, result, reads)
        return result

    def _add_function(
        self,
        site: Site,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        reads: list[int],
    ) -> None:
        is_kernel = ao.is_kernel(function)
        names = ao.kernel_functions(site.function) if is_kernel else [site.function]
        kinds = [kind_of(name, args, kwargs) for name in names]
        written = args[0] if site.function == "setitem" else result
        returns_input = bool(args) and written is args[0]
        is_no_op = result is written and returns_input and kinds[0] in (Kind.MOVE, Kind.IDENTITY)
        writes: list[int] = []
        if not reads:
            for tensor in flatten(written).values():
                self._constants.setdefault(tensor, None)
        elif not is_no_op:
            writes = [self._write(tensor) for tensor in flatten(written).values()]
            if returns_input and args[0]._base is not None:
                writes.append(self._write(args[0]._base))
        parameters = self._parameters(function, kinds[0], args, kwargs)
        operations = [
            Operation(tuple(self.stack), name, kind, bool(writes), parameters)
            for name, kind in zip(names, kinds, strict=True)
        ]
        self._add(site, operations, reads, writes, self._given(written))
        if reads and is_kernel and ao.sets_grid([*args, *kwargs.values()], result):
            grid = activation_grid(result.dtype, result.q_scale(), result.q_zero_point(), True)
            self._convert(site, result, result, name=self._quantizer_name(site), grid=grid)

    def _add(self, site: Site, operations: list[Operation], *values: Any) -> None:
        reads, writes, outputs = values
        line = self.line() if writes else None
        call = Call(site, tuple(self.stack), operations, reads, writes, outputs, line)
        self._record.events.append(call)

    def _change_type(self, site: Site, args: Sequence[Any], result: Any) -> None:
        for before, after in zip(flatten(args[0]).values(), flatten(result).values(), strict=True):
            scale = ao.per_tensor_scale(after)
            if not self._read(before):
                self._constants[after] = self._stored_name(before)
            elif scale is None:
                self._convert(site, before, after)
            elif site.function.endswith("dynamic"):
                name = self._quantizer_name(site)
                self._convert(site, before, after, name=name, grid=dynamic_grid())
            else:
                grid = activation_grid(after.dtype, scale, after.q_zero_point(), False)
                name = self._quantizer_name(site)
                self._convert(site, before, after, name=name, grid=grid, scale=scale)

    def _note_input_rounding(self, site: Site, function: Any, args: Sequence[Any]) -> None:
        """For a functional layer. Those of modules are listed whether they run or not."""
        if len(args) < 2 or not isinstance(args[0], Tensor) or not self._read(args[0]):
            return
        is_graph_kernel = self.place and self.place.node.target is function
        if is_graph_kernel and ao.is_kernel(function) and site.function.endswith("dynamic"):
            name, grid = operation_name(site.path, site.function, site.ordinal), dynamic_grid()
        elif site.function == "linear" and (found := torchao_tensors.input_grid(args[1])):
            name, grid = f"{self._stored_name(args[1])}.input", found
        else:
            return
        self._convert(site, args[0], args[0], name=name, grid=grid, is_input=True)

    def _convert(self, site: Site, before: Tensor, after: Tensor, **fields: Any) -> None:
        old = self._values.get(before)
        new = old if after is before else self._write(after)
        conversion = Conversion(site, tuple(self.stack), old, new, **fields)
        scale = conversion.scale or (None if conversion.name else self._scale(before))
        if scale:
            self._scales[new] = scale
        if self._keeps_values and conversion.name and self._is_static(conversion):
            conversion.values = to_cpu(before)
        self._record.events.append(conversion)

    def _is_static(self, conversion: Conversion) -> bool:
        if conversion.grid:
            return not conversion.grid.dynamic
        return not is_dynamic_quantizer(self.layout.quantizers[conversion.site.path])

    def _quantizer_name(self, site: Site) -> str:
        if self.functional is not None:
            return self.functional
        if ao.is_converted(self.layout.modules.get(site.path, self.layout.root)):
            return site.path
        scale_name = self.place.scale_name if self.place else None
        if scale_name:
            return join(self.graph_path, scale_name)
        return operation_name(site.path, site.function, site.ordinal)

    def _given(self, result: Any) -> dict[str, tuple[int | None, Output]]:
        self._read(result)  # so that a tensor that comes back from numpy has its value
        return {
            path: (self._values.get(tensor), Output(tensor.ndim, self._scale(tensor)))
            for path, tensor in flatten(result).items()
        }

    def _scale(self, tensor: Tensor) -> float | None:
        return ao.per_tensor_scale(tensor) or self._scales.get(self._values.get(tensor))

    def _read(self, value: Any) -> list[int]:
        tensors = flatten(value).values()
        if self._in_numpy is None:
            return [self._values[tensor] for tensor in tensors if tensor in self._values]
        # What numpy did cannot be seen, so a tensor from nowhere is taken to be its result.
        for tensor in tensors:
            if not (tensor in self._constants or id(tensor) in self._stored_names):
                self._values.setdefault(tensor, self._in_numpy)
        arrays = [self._in_numpy] if paths_of(value, np.ndarray) else []
        return [self._values[tensor] for tensor in tensors if tensor in self._values] + arrays

    def _write(self, tensor: Tensor) -> int:
        self._values[tensor] = number = next(self._numbers)
        return number

    def _stored_name(self, tensor: Tensor) -> str | None:
        return self._stored_names.get(id(tensor)) or self._constants.get(tensor)

    def _parameters(
        self, function: Any, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Parameters | None:
        if kind not in WEIGHTED and kind is not Kind.BATCH_NORM:
            return None
        if ao.is_kernel(function):
            return self._packed_parameters(args)
        order = _TORCH_BATCH_NORM if function is torch.batch_norm else _FUNCTIONAL_BATCH_NORM
        order = "input weight bias" if kind in WEIGHTED else order
        given = dict(zip(order.split(), args, strict=False)) | kwargs
        tensors = {role: given[key] for role, key in ROLES.items() if given.get(key) is not None}
        names = {
            role: parameter_name(self.stack[-1], role, name)
            for role, tensor in tensors.items()
            if (name := self._stored_name(tensor))
        }
        computed = len(names) < len(tensors)
        if given.get("training"):
            names.pop("mean", None)
        return Parameters(**names, eps=given.get("eps", 1e-5), computed=computed)

    def _packed_parameters(self, args: Sequence[Any]) -> Parameters | None:
        if not (self.place and self.place.node.op == "call_function"):
            return None
        stems = packed_stems(self.layout, self.graph_path)
        stem = stems.get(str(self.place.node.all_input_nodes[1].target))
        if stem is None:
            return Parameters(computed=True)
        return Parameters(f"{stem}weight", None if args[1].bias() is None else f"{stem}bias")


def _shows_values(function: str, args: Sequence[Any], gives_tensors: bool) -> bool:
    """Whether a call lets Python see what a tensor holds, as a value or through a shape."""
    if function == "getitem":
        return any(index.dtype is torch.bool for index in flatten(args[1]).values())
    if function in _SHAPED_BY_VALUES or (function == "where" and len(args) == 1):
        return True
    return function in _TO_PYTHON and not gives_tensors
