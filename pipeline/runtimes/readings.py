"""What a runtime reports about a model's kernels and memory, under the model's own layer names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Member
from pipeline.models.onnx.macs import OPS_WITH_MACS
from pipeline.profiling.memory.peak import Peak
from pipeline.profiling.ops.events import Role

Reading = TypeVar("Reading", bound=Any)
FloatKind = Literal[
    "float_arithmetic",
    "left_float",
    "not_rounded",
    "no_integer_form",
    "unknown_operator",
    "fallback",
]

SAFE_WEIGHT = 64  # 2 × 255 × 64 still fits in 16 bits
_FEW_TOKENS = 128


def few_tokens(batch: Batch) -> Batch:
    """The start of a language model's first text. That is enough, since each token acts as a
    sample."""
    return replace(batch, inputs=tuple(it[:1, :_FEW_TOKENS] for it in batch.inputs), labels=None)


def renamed(reading: Reading, names: Callable[[str], str]) -> Reading:
    """A copy of any reading that has `layer` and `covers`, with the user's names in them."""
    if reading.layer in (None, NO_LAYER):
        return reading
    covers = type(reading.covers)(map(names, reading.covers))
    return replace(reading, layer=names(reading.layer), covers=covers)


@dataclass(frozen=True)
class Cause:
    """Why a quantized layer runs on a float kernel."""

    reason: str
    remedy: str
    is_by_design: bool = False


@dataclass
class LayerKernel:
    """The kernel that does the main work of one call of a layer, or of a fused group."""

    layer: str
    covers: list[str]
    call: int
    type: str
    op: str  # the file's operator, as it would be in a float model
    kernel: str | None  # this and `integer` are None if the kernel cannot be seen
    integer: bool | None
    provider: str | None
    causes: list[str]  # keys of `Kernels.causes`, for a quantized layer on a float kernel
    reason: str | None  # why the kernel is not an integer one
    other_kernels: list[str]
    conversions: list[str]
    float_kind: FloatKind | None = None  # set for a float layer in a quantized model
    stored_bytes: int = 0


def is_heavy(op: str) -> bool:
    """Whether the operator is a conv or a matrix product."""
    return op in OPS_WITH_MACS or op == "QAttention"


@dataclass
class NodeKernel:
    node: str
    layer: str | None
    call: int | None
    kernel: str
    role: Role
    provider: str | None


@dataclass
class Kernels:
    layers: list[LayerKernel]  # in the file's order, without layers that need no kernel
    nodes: list[NodeKernel]  # in running order
    # The counts `quantized_layers` and `integer_kernels`, and under `kernels` a count of each
    # kernel.
    counts: dict[str, Any]
    causes: Mapping[str, Cause]


@dataclass
class InexactKernel:
    """A kernel that can overflow or that quantizes its input, compared with an exact kernel."""

    model: str = field(default="", kw_only=True)  # filled in by the analysis
    layer: str
    covers: list[str]
    call: int
    kernel: str
    peak_weight: int | None  # set only for a kernel that can overflow
    overflows: bool | None = None
    wrong_share: float | None = None
    sqnr_db: float | None = None
    max_steps: float | None = None
    worst_exact: float | None = None
    worst_real: float | None = None
    reason: str | None = None
    bits: int = 8  # the width of its weights

    @property
    def rounds_input(self) -> bool:
        return self.peak_weight is None


@dataclass(eq=False)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str  # as numpy calls it
    stored_bytes: int = 0
    writer: Operator | None = field(default=None, repr=False)


@dataclass(eq=False)
class Operator:
    name: str  # as the runtime calls it
    op: str  # the matching ONNX operator
    inputs: list[Value]
    outputs: list[Value]
    partition: int | None = None  # from 0. None where it was not delegated
    members: tuple[Member, ...] = ()  # the float model's layers that it belongs to
    role: Role = "other"
    macs: int = 0
    reason: str | None = None  # why it was not delegated
    is_known: bool = True  # whether the delegate has such an operator at all


@dataclass
class Partitioned:
    """A model as its runtime has divided it between a delegate and its own kernels."""

    delegate: str
    inputs: list[Value]
    outputs: list[Value]
    operators: Sequence[Operator]  # in running order


@dataclass
class LayerUsage:
    layer: str
    call: int = 0
    covers: list[str] = field(default_factory=list)
    type: str | None = None
    weight_bytes: int = 0
    output_bytes: int | None = None
    live_bytes: int | None = None
    activation_bytes: int | None = None
    reason: str | None = None  # why the runtime gives no value for some figures


@dataclass
class Usage:
    """What one run of a model, or of a part of it, holds at its peak."""

    weight_bytes: int
    input_bytes: int
    activations: Peak
    layers: list[LayerUsage] | None = None  # None: `Runtime.layer_memory` measures them separately
    # With the runtime's default settings, including its arena.
    default_peak_bytes: int | None = None

    @property
    def peak_bytes(self) -> int | None:
        made = self.activations.peak_bytes
        return None if made is None else self.weight_bytes + self.input_bytes + made

    def columns(self) -> dict[str, Any]:
        made = self.activations
        sizes = {key: getattr(self, key) for key in ("peak_bytes", "weight_bytes", "input_bytes")}
        how = {"method": made.method, "reason": made.reason}
        return sizes | {"activation_bytes": made.peak_bytes} | how
