"""Records one real run of an eager module: its calls, its conversions and the values between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.models import torchao_tensors
from pipeline.models.eager.fx import packed_stems, scale_name
from pipeline.models.eager.layout import Layout, join
from pipeline.models.eager.watch import Event, Site, Watcher
from pipeline.models.layer_graph import WEIGHTED, Kind, Output, Parameters
from pipeline.models.naming import Frame, Operation, kind_of, operation_name, parameters_of
from pipeline.models.nested import flatten, paths_of
from pipeline.models.quant_params import QuantParams
from pipeline.models.source_lines import Line
from pipeline.models.state import fake_quantizer_scale, is_dynamic_quantizer, per_tensor, to_cpu
from pipeline.models.torch_ao import modules as ao
from pipeline.models.torch_ao.modules import per_tensor_scale
from pipeline.models.torch_ao.quantizers import activation_qparams, dynamic_qparams

_TO_NUMPY = ("numpy", "array")
_TO_PYTHON = (*_TO_NUMPY, "bool", "int", "float", "index", "item", "tolist", "equal", "allclose")
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "masked_select")
_FUNCTIONAL_BATCH_NORM = "input running_mean running_var weight bias training momentum eps"
_TORCH_BATCH_NORM = "input weight bias running_mean running_var training momentum eps"


@dataclass(eq=False, repr=False)
class Value:
    """A tensor that depends on the inputs, from one write to the next."""

    writer: Call | None = None  # the call that wrote this value, or the one it came from
    origin: Value | None = None  # the value that this one was converted from
    scale: float | None = None  # set if the value is quantized
    uses: int = 0  # counts functions, conversions and the model's outputs
    # The calls that read this value or any conversion of it. None means the model's caller.
    readers: list[Call | None] = field(default_factory=list)

    def with_origins(self) -> Iterator[Value]:
        yield self
        yield from self.origin.with_origins() if self.origin else ()

    def read_by(self, reader: Call | None) -> None:
        self.uses += reader is None or bool(reader.writes)
        for value in self.with_origins():
            value.readers.append(reader)


Outputs = dict[str, tuple[Value | None, Output]]


@dataclass(eq=False)
class Call:
    """One call of a function or a module."""

    site: Site
    stack: tuple[Frame, ...]
    operations: list[Operation]  # none for a module, and two for a kernel such as add_relu
    reads: list[Value]
    writes: list[Value]
    outputs: Outputs
    line: Line | None


@dataclass(eq=False)
class Conversion:
    """A value passing through a quantizer, or being dequantized."""

    site: Site
    stack: tuple[Frame, ...]
    before: Value
    after: Value
    name: str | None = None  # the quantizer's name
    qparams: QuantParams | None = None  # None if the quantizer is a module, which holds them
    scale: float | None = None  # set if it quantizes with one fixed scale
    is_input: bool = False  # a kernel quantizes this input internally
    values: Tensor | None = None  # what the quantizer was given


@dataclass
class Record:
    layout: Layout
    calls: Counter[str]  # how often each module was called
    inputs: list[tuple[Value, Output]] = field(default_factory=list)
    events: list[Call | Conversion] = field(default_factory=list)
    outputs: Outputs = field(default_factory=dict)
    stored_read: set[str] = field(default_factory=set)
    reads_values: bool = False  # if so, another batch may take another path through forward


class Values:
    """Tracks the tensors of one run: which depend on the inputs, and which are derived from
    weights."""

    def __init__(self, stored_names: Mapping[int, str]) -> None:
        self.in_numpy: Value | None = None  # the last value that left torch
        self._stored_names = stored_names
        self._values = WeakIdKeyDictionary()
        # Maps a constant to the weight it came from, if any.
        self._constants = WeakIdKeyDictionary()

    def read(self, given: Any) -> list[Value]:
        tensors, arrays = flatten(given).values(), []
        if self.in_numpy:
            # numpy's work cannot be seen, so a tensor of unknown origin is assumed to be its
            # result.
            for tensor in tensors:
                if not (tensor in self._constants or id(tensor) in self._stored_names):
                    self._values.setdefault(tensor, self.in_numpy)
            arrays = [self.in_numpy] if paths_of(given, np.ndarray) else []
        return [self._values[tensor] for tensor in tensors if tensor in self._values] + arrays

    def of(self, tensor: Tensor) -> Value | None:
        return next(iter(self.read(tensor)), None)

    def write(self, tensor: Tensor, **fields: Any) -> Value:
        self._values[tensor] = value = Value(**fields)
        return value

    def add_constant(self, tensor: Tensor, form_of: Tensor | None = None) -> None:
        """Notes a tensor that does not depend on the inputs. It may be a quantized copy of
        `form_of`."""
        self._constants.setdefault(tensor, None if form_of is None else self.stored_name(form_of))

    def stored_name(self, tensor: Tensor) -> str | None:
        return self._stored_names.get(id(tensor)) or self._constants.get(tensor)

    def scale(self, tensor: Tensor) -> float | None:
        value = self.of(tensor)
        return per_tensor_scale(tensor) or (value.scale if value else None)

    def outputs(self, result: Any) -> Outputs:
        tensors = flatten(result).items()
        return {path: (self.of(t), Output(t.ndim, self.scale(t))) for path, t in tensors}


class Recorder(Watcher):
    """Records a run. With `keeps_values`, it also keeps the input of each static quantizer."""

    def __init__(self, layout: Layout, keeps_values: bool = False) -> None:
        super().__init__(layout)
        self._keeps_values = keeps_values
        self._record = Record(layout, self.calls)
        self._values = Values(layout.stored_names())
        self._stems = {path: packed_stems(layout, path) for path in layout.graphs}
        self._open_modules: list[tuple[list[Value], Line | None]] = []

    def record(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> Record:
        given = (*args, *kwargs.values())
        self._record.inputs = [(self._values.write(t), Output(t.ndim)) for t in given]
        self._record.outputs = self._values.outputs(self.run(args, kwargs))
        for value, _ in self._record.outputs.values():
            if value:
                value.read_by(None)
        return self._record

    def entered(self, arguments: Any) -> None:
        self._open_modules.append((self._values.read(arguments), self.line()))

    def left(self, frame: Frame, result: Any) -> Any:
        reads, line = self._open_modules.pop()
        writes, outputs = self._values.read(result), self._values.outputs(result)
        site, stack = Site(frame.path, frame.call), (*self.stack, frame)
        self._record.events.append(Call(site, stack, [], reads, writes, outputs, line))
        return result

    def rounded(self, site: Site, before: Tensor, result: Tensor) -> Tensor:
        quantizer = self.layout.quantizers[site.path]
        scale = None if is_dynamic_quantizer(quantizer) else fake_quantizer_scale(quantizer)
        # A fused container calls its observer as a child, and then again from a hook.
        last = self._record.events[-1] if self._record.events else None
        is_repeat = (
            isinstance(last, Conversion)
            and last.name == site.path
            and last.after is self._values.of(before)
        )
        name = None if is_repeat else site.path
        self._convert(site, before, result, name=name, scale=per_tensor(scale))
        return result

    def called(self, event: Event) -> Any:
        site, function = event.site, event.site.function
        reads, written = self._values.read(event.arguments), flatten(event.written)
        self._record.reads_values |= bool(reads) and shows_values(event, bool(written))
        if reads and function in _TO_NUMPY:
            self._values.in_numpy = Value()
            leaving = Operation(tuple(self.stack), "numpy", Kind.OTHER, True)
            self._add(site, [leaving], reads, [self._values.in_numpy], None)
        elif function == "dequantize" or function.startswith("quantize_per_"):
            self._change_type(event)
        elif written:
            given = flatten(event.arguments).values()
            self._record.stored_read.update(filter(None, map(self._values.stored_name, given)))
            self._note_input_rounding(event)
            self._add_function(event, reads)
        return event.result

    def _add_function(self, event: Event, reads: list[Value]) -> None:
        site, function, args, kwargs, result = event
        is_kernel, written = ao.is_kernel(function), event.written
        names = ao.kernel_functions(site.function) if is_kernel else [site.function]
        kinds = [kind_of(name, args, kwargs) for name in names]
        returns_input = bool(args) and written is args[0]
        is_no_op = result is written and returns_input and kinds[0] in (Kind.MOVE, Kind.IDENTITY)
        writes: list[Value] = []
        if not reads:
            for tensor in flatten(written).values():
                self._values.add_constant(tensor)
        elif not is_no_op:
            writes = [self._values.write(tensor) for tensor in flatten(written).values()]
            if returns_input and args[0]._base is not None:
                writes.append(self._values.write(args[0]._base))
        parameters = self._parameters(event, kinds[0])
        operations = [
            Operation(tuple(self.stack), name, kind, bool(writes), parameters)
            for name, kind in zip(names, kinds, strict=True)
        ]
        self._add(site, operations, reads, writes, written)
        if reads and is_kernel and ao.sets_qparams([*args, *kwargs.values()], result):
            own = activation_qparams(result.dtype, result.q_scale(), result.q_zero_point(), True)
            self._convert(site, result, result, name=self._quantizer_name(site), qparams=own)

    def _add(
        self,
        site: Site,
        what: list[Operation],
        reads: list[Value],
        writes: list[Value],
        result: Any,
    ) -> None:
        outputs, line = self._values.outputs(result), self.line() if writes else None
        call = Call(site, tuple(self.stack), what, reads, writes, outputs, line)
        self._record.events.append(call)
        for value in reads:
            value.read_by(call)
        for value in writes:
            value.writer = call

    def _change_type(self, event: Event) -> None:
        site, name = event.site, self._quantizer_name(event.site)
        tensors = flatten(event.args[0]).values(), flatten(event.result).values()
        for before, after in zip(*tensors, strict=True):
            if (scale := ao.per_tensor_scale(after)) is None:
                self._convert(site, before, after)
            elif site.function.endswith("dynamic"):
                self._convert(site, before, after, name=name, qparams=dynamic_qparams())
            else:
                qparams = activation_qparams(after.dtype, scale, after.q_zero_point(), False)
                self._convert(site, before, after, name=name, qparams=qparams, scale=scale)

    def _note_input_rounding(self, event: Event) -> None:
        """Notes a functional layer's dynamic input quantizer. A module's is listed elsewhere."""
        site, function, args = event[:3]
        if len(args) < 2 or not isinstance(args[0], Tensor) or not self._values.of(args[0]):
            return
        is_graph_kernel = self.place and self.place.node.target is function
        if is_graph_kernel and ao.is_kernel(function) and site.function.endswith("dynamic"):
            name = operation_name(site.path, site.function, site.ordinal)
            qparams = dynamic_qparams()
        elif site.function == "linear" and (found := torchao_tensors.input_qparams(args[1])):
            name, qparams = f"{self._values.stored_name(args[1])}.input", found
        else:
            return
        self._convert(site, args[0], args[0], name=name, qparams=qparams, is_input=True)

    def _convert(self, site: Site, before: Tensor, after: Tensor, **fields: Any) -> None:
        if (old := self._values.of(before)) is None:
            self._values.add_constant(after, before)
            return
        new = old if after is before else self._values.write(after, writer=old.writer, origin=old)
        old.uses += new is not old
        event = Conversion(site, tuple(self.stack), old, new, **fields)
        new.scale = event.scale or (None if event.name else self._values.scale(before)) or new.scale
        if self._keeps_values and event.name:
            quantizer = self.layout.quantizers.get(site.path, self.layout.root)
            if not (event.qparams.dynamic if event.qparams else is_dynamic_quantizer(quantizer)):
                event.values = to_cpu(before)
        self._record.events.append(event)

    def _quantizer_name(self, site: Site) -> str:
        if self.functional is not None:
            return self.functional
        if ao.is_converted(self.layout.modules.get(site.path, self.layout.root)):
            return site.path
        if self.place and (stored_as := scale_name(self.place.node)):
            return join(self.graph_path, stored_as)
        return operation_name(site.path, site.function, site.ordinal)

    def _parameters(self, event: Event, kind: Kind) -> Parameters | None:
        """The stored tensors that a conv, linear or batch_norm reads."""
        if kind not in WEIGHTED and kind is not Kind.BATCH_NORM:
            return None
        if not ao.is_kernel(event.function):
            order = (
                _TORCH_BATCH_NORM if event.function is torch.batch_norm else _FUNCTIONAL_BATCH_NORM
            )
            order = "input weight bias" if kind in WEIGHTED else order
            given = dict(zip(order.split(), event.args, strict=False)) | event.kwargs
            found = parameters_of(self.stack[-1], given, self._values.stored_name)
            return replace(found, mean=None) if given.get("training") else found
        if not (self.place and self.place.node.op == "call_function"):
            return None
        stem = self._stems[self.graph_path].get(str(self.place.node.all_input_nodes[1].target))
        if stem is None:
            return Parameters(computed=True)
        return Parameters(f"{stem}weight", None if event.args[1].bias() is None else f"{stem}bias")


def shows_values(event: Event, gives_tensors: bool) -> bool:
    """Whether a call lets Python see what a tensor holds, as a value or through a shape."""
    function = event.site.function
    if function == "getitem":
        return any(index.dtype is torch.bool for index in flatten(event.args[1]).values())
    if function in _SHAPED_BY_VALUES or (function == "where" and len(event.args) == 1):
        return True
    return function in _TO_PYTHON and not gives_tensors
