"""Gives operations their layer names.

An eager run and an exported graph both reduce to a list of torch function calls, each under a
stack of modules. Naming that list in one place is what makes the forms agree.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Kind, Member, Parameters

# The argument of a conv, linear or batch_norm call that fills each field of Parameters.
ROLES = {"weight": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}

_SYNONYMS = {
    **dict.fromkeys(("iadd", "radd"), "add"),
    **dict.fromkeys(("isub", "rsub", "subtract"), "sub"),
    **dict.fromkeys(("imul", "rmul", "multiply"), "mul"),
    **dict.fromkeys(("idiv", "rdiv", "truediv", "itruediv", "rtruediv", "true_divide"), "div"),
    **dict.fromkeys(("ipow", "rpow"), "pow"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "native_batch_norm_legit_no_training": "batch_norm",
}
_MOVES = """
    alias as_strided bfloat16 bool broadcast_to chunk clone contiguous cpu cuda detach double
    expand expand_as flatten float get getitem half int long movedim narrow numpy_T pad permute
    reshape reshape_as select setitem slice split split_with_sizes squeeze swapaxes t to to_copy
    transpose type type_as unbind unflatten unsafe_view unsqueeze view view_as
"""
_KINDS = {
    **dict.fromkeys(_MOVES.split(), Kind.MOVE),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), Kind.CONV),
    **{f"conv_transpose{rank}d": Kind.CONV_TRANSPOSE for rank in (1, 2, 3)},
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), Kind.IDENTITY),
    **dict.fromkeys(("alpha_dropout", "feature_dropout", "feature_alpha_dropout"), Kind.IDENTITY),
    "linear": Kind.LINEAR,
    "batch_norm": Kind.BATCH_NORM,
    "add": Kind.ADD,
    "relu": Kind.RELU,
    "relu6": Kind.RELU6,
}
_FUSABLE = WEIGHTED | ACTIVATIONS | {Kind.BATCH_NORM, Kind.ADD}
_FUSED_CLASS = re.compile(r"(?:Conv|Linear|BN)((?:Bn|Add|LeakyReLU|ReLU|Tanh)+)(?:\dd)?")
_FUSED_FUNCTIONS = {"Bn": "batch_norm", "LeakyReLU": "leaky_relu"}
_STANDARD_WEIGHTED_MODULES = ("torch.nn.modules.conv.", "torch.nn.modules.linear.")


@dataclass(frozen=True)
class Frame:
    """One call of a module. `type` is its class's full name."""

    path: str
    type: str
    call: int

    @property
    def is_sealed(self) -> bool:
        # torch.ao's fused and quantized modules count as one layer, whatever they contain.
        return self.type.startswith("torch.ao.nn.")


@dataclass(frozen=True, eq=False)
class Operation:
    """One call of a torch function. The stack starts at the root, whose path is empty."""

    stack: tuple[Frame, ...]
    function: str
    kind: Kind
    on_data: bool  # false when it only works on weights and other constants
    parameters: Parameters | None = None


def function_name(raw: str) -> str:
    """`__iadd__`, `add_` and `add.Tensor` are all `add`."""
    name = raw.split(".")[0].strip("_")
    return _SYNONYMS.get(name, name)


def kind_of(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    if function == "hardtanh":
        given = dict(zip(("input", "min_val", "max_val"), args, strict=False)) | dict(kwargs)
        return Kind.RELU6 if (given.get("min_val"), given.get("max_val")) == (0, 6) else Kind.OTHER
    return _KINDS.get(function, Kind.OTHER)


def fused_functions(class_name: str) -> list[str]:
    """What a fused class runs after its first layer: for ConvBnReLU2d, batch_norm and relu."""
    match = _FUSED_CLASS.fullmatch(class_name)
    parts = re.findall("Bn|Add|LeakyReLU|ReLU|Tanh", match[1]) if match else []
    return [_FUSED_FUNCTIONS.get(part, part.lower()) for part in parts]


def parameters_of(
    frame: Frame, given: Mapping[str, Any], stored_as: Callable[[Any], str | None]
) -> Parameters:
    """The names of the stored tensors among `given`, a conv, linear or batch_norm call's arguments.

    A standard layer's tensor is named after the layer's path, even if it is tied or renamed.
    """
    is_standard = frame.path and frame.type.startswith(_STANDARD_WEIGHTED_MODULES)
    read = {
        role: stored_as(given[key]) for role, key in ROLES.items() if given.get(key) is not None
    }
    names = {role: f"{frame.path}.{role}" if is_standard else n for role, n in read.items() if n}
    return Parameters(**names, eps=given.get("eps", 1e-5), computed=len(names) < len(read))


def operation_name(path: str, function: str, ordinal: int) -> str:
    return f"{path}:{function}" + (f"#{ordinal}" if ordinal else "")


class Naming:
    """Decides which modules are layers, and names the operations outside them.

    A module is a layer if no module inside it does any work. The exception is a module that holds a
    whole fusable pattern as functional calls: its calls become layers, so that the pattern can be
    seen.
    """

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.containers = {""}
        work: dict[Frame, list[Kind]] = defaultdict(list)
        for operation in operations:
            stack = _cut_at_sealed(operation.stack)
            self.containers.update(frame.path for frame in stack[:-1])
            if operation.on_data and operation.kind is not Kind.IDENTITY:
                work[stack[-1]].append(operation.kind)
        for frame, kinds in work.items():
            fusable = [kind for kind in kinds if kind in _FUSABLE]
            if len(fusable) > 1 and WEIGHTED.intersection(fusable) and not frame.is_sealed:
                self.containers.add(frame.path)
        self._work = work
        self._with_addmm = {it.stack[-1] for it in operations if it.function == "addmm"}
        self._members = self._name(operations)

    def member_of(self, operation: Operation) -> Member:
        return self._members[operation]

    def layer_frame(self, stack: Sequence[Frame]) -> Frame | None:
        """The module in the stack that is a layer, if there is one."""
        return next((frame for frame in stack if frame.path not in self.containers), None)

    def module_member(self, frame: Frame) -> Member:
        kind = _module_kind(self._work.get(frame, []))
        member = Member(frame.path, frame.call, frame.type.rpartition(".")[2], kind)
        is_linear = member.stores_inputs_first and frame in self._with_addmm
        return replace(member, kind=Kind.LINEAR) if is_linear else member

    def _name(self, operations: Sequence[Operation]) -> dict[Operation, Member]:
        totals = Counter((operation.stack[-1], operation.function) for operation in operations)
        seen: Counter[tuple[Frame, str]] = Counter()
        members = {}
        for operation in operations:
            layer = self.layer_frame(operation.stack)
            if layer is not None:
                members[operation] = self.module_member(layer)
                continue
            frame, function = scope = operation.stack[-1], operation.function
            name = operation_name(frame.path, function, seen[scope])
            members[operation] = Member(name, frame.call, function, operation.kind, totals[scope])
            seen[scope] += 1
        return members


def _cut_at_sealed(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    for depth, frame in enumerate(stack[1:], start=1):
        if frame.is_sealed:
            return stack[: depth + 1]
    return stack


def _module_kind(work: list[Kind]) -> Kind:
    if not work:
        return Kind.IDENTITY
    *before, last = work
    only_moves_before = all(kind is Kind.MOVE for kind in before)
    if not before or (only_moves_before and last in WEIGHTED | {Kind.MOVE}):  # pad, then conv
        return last
    return Kind.OTHER
