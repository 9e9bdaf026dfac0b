"""What one run of an eager module consists of: calls, conversions and the values between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.models.eager.layout import Layout
from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import Output
from pipeline.models.naming import Frame, Operation
from pipeline.models.nested import flatten, paths_of
from pipeline.models.quant_params import QuantParams
from pipeline.models.source_lines import Line
from pipeline.models.torch_ao.modules import per_tensor_scale


@dataclass(eq=False, repr=False)
class Value:
    """A tensor that depends on the inputs, from one write to the next."""

    writer: Call | None = None  # of this value, or of the one that it was converted from
    origin: Value | None = None  # what it was converted from
    scale: float | None = None  # if a quantizer has rounded it
    uses: int = 0  # by functions, by conversions and as an output of the model
    # Of this value or of any conversion of it. None stands for the model's caller.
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
    """Of a function or a module."""

    site: Site
    stack: tuple[Frame, ...]
    operations: list[Operation]  # none for a module, and two for a kernel such as add_relu
    reads: list[Value]
    writes: list[Value]
    outputs: Outputs
    line: Line | None


@dataclass(eq=False)
class Conversion:
    """A value that goes on as another one: a quantizer has it, or it is dequantized."""

    site: Site
    stack: tuple[Frame, ...]
    before: Value
    after: Value
    name: str | None = None  # of the quantizer
    qparams: QuantParams | None = None  # None for a module, which can be asked
    scale: float | None = None  # set when it rounds to one fixed scale
    is_input: bool = False  # a kernel rounds it for its own use
    values: Tensor | None = None  # what the quantizer was given


@dataclass
class Record:
    layout: Layout
    calls: Counter[str]  # of each module
    inputs: list[tuple[Value, Output]] = field(default_factory=list)
    events: list[Call | Conversion] = field(default_factory=list)
    outputs: Outputs = field(default_factory=dict)
    stored_read: set[str] = field(default_factory=set)
    reads_values: bool = False  # so another batch may take another way through forward


class Values:
    """Follows the tensors of one run: which depend on the inputs, and which stand for weights."""

    def __init__(self, stored_names: Mapping[int, str]) -> None:
        self.in_numpy: Value | None = None  # the last value that left torch
        self._stored_names = stored_names
        self._values = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()  # each with the weight that it stands for, if any

    def read(self, given: Any) -> list[Value]:
        tensors, arrays = flatten(given).values(), []
        if self.in_numpy:
            # What numpy did cannot be seen, so a tensor from nowhere is taken to be its result.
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
        """`form_of` is the weight that it is a rounded copy of."""
        self._constants.setdefault(tensor, None if form_of is None else self.stored_name(form_of))

    def stored_name(self, tensor: Tensor) -> str | None:
        return self._stored_names.get(id(tensor)) or self._constants.get(tensor)

    def scale(self, tensor: Tensor) -> float | None:
        value = self.of(tensor)
        return per_tensor_scale(tensor) or (value.scale if value else None)

    def outputs(self, result: Any) -> Outputs:
        tensors = flatten(result).items()
        return {path: (self.of(t), Output(t.ndim, self.scale(t))) for path, t in tensors}
