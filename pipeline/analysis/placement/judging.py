"""Gives each operator its device, by a target's rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Literal

import onnx

from pipeline.analysis.placement.decomposition import decomposed
from pipeline.analysis.placement.lowering import LayerOp
from pipeline.analysis.placement.ops import Op, UnknownShapeError
from pipeline.analysis.placement.provider_tables import is_in_table
from pipeline.analysis.placement.rules import Rule
from pipeline.analysis.placement.spelling import is_slip_for
from pipeline.analysis.placement.target import Target
from pipeline.models.base import Provenance
from pipeline.models.layer_graph import Key
from pipeline.models.onnx.ops import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE

Device = Literal["accelerator", "cpu", "unsupported"]

OPEN_AXIS = "has_open_axis"
_NO_OPEN_AXIS = Rule(
    fact=OPEN_AXIS,
    one_of=[False],
    reason="a dynamic shape, which follows an open axis of the model's input",
)

_FUSED_ACTIVATIONS = ("Relu", "Clip")
# onnxruntime has no kernel for these, and so expands them before a provider sees the graph.
_EXPANDED_FOR_PROVIDERS = ("HardSwish", "Mish")


class Cause(StrEnum):
    LIMIT = "limit"
    CPU_OPERATOR = "cpu_operator"
    NOT_REQUESTED = "not_requested"
    NOT_INTEGRATED = "not_integrated"
    UNLISTED = "unlisted"
    BEYOND_OPSET = "beyond_opset"
    DYNAMIC_SHAPE = "dynamic_shape"
    FLOAT_LAYER = "float_layer"
    QUANTIZATION_FORM = "quantization_form"


@dataclass(frozen=True)
class Verdict:
    device: Device
    reason: str | None = None
    cause: Cause | None = None
    op: str = ""  # the type at fault, which for a fused activation is that of its layer
    fact: str = ""  # of the broken rule


ACCELERATED = Verdict("accelerator")


def place(
    ops: Sequence[LayerOp], target: Target, provenance: Provenance, opt_in: Collection[str]
) -> dict[Op, Verdict]:
    """In running order."""
    float_layers = _float_layers(ops, provenance) if target.computes_in_integers else set()
    own: dict[Op, Verdict] = {}
    for item in reversed(ops):  # some limits depend on where an operator's readers run
        verdict = judge(item.op, target, any(is_named(item, pattern) for pattern in opt_in))
        if verdict == ACCELERATED and item.key in float_layers:
            reason = (
                "the layer is float in a quantized model, and the accelerator computes in integers"
            )
            verdict = Verdict("cpu", reason, Cause.FLOAT_LAYER, item.op.type)
        own[item.op], item.op.is_accelerated = verdict, verdict == ACCELERATED
    verdicts: dict[Op, Verdict] = {}
    leaders: dict[Key, Op] = {}
    for item in ops:
        is_fused = len(item.members) > 1 and item.op.type in _FUSED_ACTIVATIONS
        host = leaders.get(item.key) if is_fused and not target.is_provider else None
        host = host or _folded_into(item.op, target)
        verdicts[item.op] = verdicts[host] if host else own[item.op.goes_with or item.op]
        item.op.is_accelerated = verdicts[item.op] == ACCELERATED
        leaders[item.key] = item.op
    return verdicts


def is_named(item: LayerOp, pattern: str) -> bool:
    """By its operator's type, or by a glob on a layer that it covers."""
    return pattern == item.op.type or any(fnmatchcase(m.layer, pattern) for m in item.members)


def judge(op: Op, target: Target, is_requested: bool = False) -> Verdict:
    try:
        return _judge(op, target, is_requested)
    except UnknownShapeError:
        reason = f"{op.type}: a dynamic shape, which is only known at run time"
        return Verdict("cpu", reason, Cause.DYNAMIC_SHAPE, op.type)


def _judge(op: Op, target: Target, is_requested: bool) -> Verdict:
    name = _listed_name(op, target)
    if name in target.cpu:
        reason = f"{name} runs on the CPU on {target.name}"
        if name in target.accelerator:  # as when a file adds it to a target that it extends
            reason += ", whose `cpu` list counts before `accelerator`"
        return _off(op, target, Cause.CPU_OPERATOR, reason)
    if (rules := _accelerator_rules(op, name, target)) is not None:
        return _by_rules(op, rules, target)
    if name in target.on_request:
        verdict = _by_rules(op, target.on_request[name], target)
        if is_requested or verdict != ACCELERATED:
            return verdict
        reason = f"{name} runs on the CPU on {target.name}, unless `opt_in` names it"
        return _off(op, target, Cause.NOT_REQUESTED, reason)
    if name in target.not_integrated:
        reason = f"{name} is listed for the CPU on {target.name}, as not yet integrated"
        return _off(op, target, Cause.NOT_INTEGRATED, reason)
    has_parts = not target.is_provider or name in _EXPANDED_FOR_PROVIDERS
    if not has_parts or (parts := decomposed(op)) is None:
        return _unlisted(op, name, target)
    for part in parts:
        same_setting = replace(part, model_batch=op.model_batch, has_open_axis=op.has_open_axis)
        verdict = _judge(same_setting, target, is_requested)
        if verdict != ACCELERATED:
            reason = f"{op.type} is made of simpler operators, and {verdict.reason}"
            return replace(verdict, reason=reason, op=op.type)
    return ACCELERATED


def _listed_name(op: Op, target: Target) -> str:
    """A target that says nothing of integer operators takes them as the float ones."""
    is_literal = target.is_provider or (op.domain and target.opset)
    return op.written_as if is_literal or op.written_as in target.listed else op.type


def _accelerator_rules(op: Op, name: str, target: Target) -> list[Rule] | None:
    if target.onnxruntime_table is None:
        return target.accelerator.get(name)
    if is_in_table(target.onnxruntime_table, op.domain, name):
        return target.accelerator.get(name, target.accelerator.get(op.type, []))
    return None


def _by_rules(op: Op, own: Sequence[Rule], target: Target) -> Verdict:
    if any(item.known_shape is None for item in op.tensors):
        raise UnknownShapeError
    for rule in (*own, *target.limits, *(() if target.takes_open_axes else [_NO_OPEN_AXIS])):
        if reason := rule.broken_by(op):
            return _with_cause(Verdict(rule.otherwise, reason, Cause.LIMIT, op.type, rule.fact), op)
    return ACCELERATED


def _with_cause(broken: Verdict, op: Op) -> Verdict:
    """Where an input is not constant only because it cannot be folded, that is what to change."""
    asks_for_constants = broken.fact in ("computed_inputs", "has_constant_weights")
    unfolded = {item.unfolded_by for item in op.inputs if item and asks_for_constants}
    if "quantizer" in unfolded:
        reason = f"{broken.reason}, and what a {DEQUANTIZE} of its own gives is no constant"
        return replace(broken, reason=reason, cause=Cause.QUANTIZATION_FORM, fact="")
    if "open axis" in unfolded or broken.fact == OPEN_AXIS:
        return replace(broken, cause=Cause.DYNAMIC_SHAPE, fact=OPEN_AXIS)
    return broken


def _unlisted(op: Op, name: str, target: Target) -> Verdict:
    cause, reason = Cause.UNLISTED, f"{target.name} has no {name} operator"
    if misspelt := sorted(other for other in target.listed if is_slip_for(other, name)):
        reason += f" (it lists '{misspelt[0]}', and spelling and case matter)"
    elif target.opset and (op.domain or not onnx.defs.has(name, target.opset)):
        cause = Cause.BEYOND_OPSET
        reason += f": its list covers ONNX up to opset {target.opset}, which has none"
    return replace(_off(op, target, cause, reason), device=target.unlisted)


def _off(op: Op, target: Target, cause: Cause, reason: str) -> Verdict:
    """The verdict on an operator whose very type keeps it off the accelerator."""
    if note := target.notes.get(op.written_as):
        reason += f" ({note})"
    if op.integer_type or op.type in (QUANTIZE, DEQUANTIZE, DYNAMIC_QUANTIZE):
        cause = Cause.QUANTIZATION_FORM
    return Verdict("cpu", reason, cause, op.written_as)


def _folded_into(op: Op, target: Target) -> Op | None:
    hosts = target.folded_into.get(op.type, ())
    return next((w for w in op.writers if w.type in hosts and w.sole_reader is op), None)


def _float_layers(ops: Sequence[LayerOp], provenance: Provenance) -> set[Key]:
    keys = {Key(layer, call) for layer, calls in provenance.float_layers.items() for call in calls}
    if provenance.precision != "float":
        keys.update(item.key for item in ops if item.has_float_weights)
    return keys
