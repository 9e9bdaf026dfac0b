"""What one run of an eager module consists of."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import Output
from pipeline.models.naming import Frame, Operation
from pipeline.models.quant_params import QuantParams
from pipeline.models.source_lines import Line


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
    qparams: QuantParams | None = None  # None for a module, which can be asked
    scale: float | None = None  # set when it rounds to one fixed scale
    is_input: bool = False  # a kernel rounds it for its own use
    values: Tensor | None = None  # what the quantizer was given


@dataclass
class Record:
    inputs: list[Call] = field(default_factory=list)
    events: list[Call | Conversion] = field(default_factory=list)
    outputs: dict[str, tuple[int | None, Output]] = field(default_factory=dict)
