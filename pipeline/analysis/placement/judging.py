"""Assigns each operator to the accelerator or the CPU, by a target's rules."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import onnx

from pipeline.analysis.placement.decomposition import decomposed
from pipeline.analysis.placement.ops import ACCELERATED, Cause, Op, UnknownShapeError, Verdict
from pipeline.analysis.placement.rules import Rule
from pipeline.analysis.placement.target import Target, is_slip_for
from pipeline.models.base import Provenance
from pipeline.models.layer_graph import Key

OPEN_AXIS = "has_open_axis"
_NO_OPEN_AXIS = Rule(
    fact=OPEN_AXIS,
    one_of=[False],
    reason="the chip needs fixed shapes, and the shape here depends on a dynamic input axis",
)
_FLOAT_LAYER = "the accelerator computes in integers, and this layer was left in float"
_FORM_FACTS = ("dequantizes_weights", "input_type_pair")
_FUSED_ACTIVATIONS = ("Relu", "Clip")
# onnxruntime has no kernel for these, and so expands them before a provider sees the graph.
_EXPANDED_FOR_PROVIDERS = ("HardSwish", "Mish")


def place(
    ops: Sequence[Op], target: Target, provenance: Provenance, opt_in: Collection[str]
) -> None:
    """Set the verdict of each operator. `ops` must be in running order."""
    floats = {Key(layer, n) for layer, calls in provenance.float_layers.items() for n in calls}
    if provenance.precision != "float":
        floats.update(op.key for op in ops if op.has_float_weights)
    for op in reversed(ops):  # some limits depend on where an operator's readers run
        op.verdict = judge(op, target, any(is_named(op, pattern) for pattern in opt_in))
        if op.is_accelerated and op.key in floats and target.computes_in_integers:
            op.verdict = Verdict("cpu", _FLOAT_LAYER, Cause.FLOAT_LAYER, op.type)
    own = {op: op.verdict for op in ops}
    leaders: dict[Key, Op] = {}
    for op in ops:
        is_fused = len(op.members) > 1 and op.type in _FUSED_ACTIVATIONS and not target.is_provider
        hosts = target.folded_into.get(op.type, ())
        host = leaders.get(op.key) if is_fused else None
        host = host or next(
            (w for w in op.writers if w.type in hosts and w.sole_reader is op), None
        )
        op.verdict = host.verdict if host else own[op.goes_with or op]
        leaders[op.key] = op


def is_named(op: Op, pattern: str) -> bool:
    """Whether the pattern is the operator's type, or a glob for a layer that it covers."""
    return pattern == op.type or any(fnmatchcase(member.layer, pattern) for member in op.members)


def judge(op: Op, target: Target, is_requested: bool = False) -> Verdict:
    try:
        return _judge(op, target, is_requested)
    except UnknownShapeError:
        reason = (
            f"the chip needs fixed shapes, and this {op.type}'s shape is known only at run time"
        )
        return Verdict("cpu", reason, Cause.DYNAMIC_SHAPE, op.type)


def _judge(op: Op, target: Target, is_requested: bool) -> Verdict:
    # A target that does not list an integer operator treats it as the float operator.
    is_literal = target.is_provider or (op.domain and target.opset)
    name = op.written_as if is_literal or op.written_as in target.listed else op.type
    if name in target.cpu:
        reason = f"{name} always runs on the CPU on {target.name}"
        if name in target.accelerator:  # as when a file adds it to a target that it extends
            reason += ", because its `cpu` list takes priority over `accelerator`"
        return _off(op, target, Cause.CPU_OPERATOR, reason)
    if target.accelerates(name, op.domain):
        rules = target.accelerator.get(name, target.accelerator.get(op.type, []))
        return _by_rules(op, rules, target)
    if name in target.on_request:
        verdict = _by_rules(op, target.on_request[name], target)
        if is_requested or verdict != ACCELERATED:
            return verdict
        reason = f"{target.name} runs {name} on the CPU unless `opt_in` names it"
        return _off(op, target, Cause.NOT_REQUESTED, reason)
    if name in target.not_integrated:
        reason = f"{target.name} lists {name} for the CPU, but has no kernel for it yet"
        return _off(op, target, Cause.NOT_INTEGRATED, reason)
    has_parts = not target.is_provider or name in _EXPANDED_FOR_PROVIDERS
    if not has_parts or (parts := decomposed(op)) is None:
        return _unlisted(op, name, target)
    for part in parts:
        same_setting = replace(part, model_batch=op.model_batch, has_open_axis=op.has_open_axis)
        verdict = _judge(same_setting, target, is_requested)
        if verdict != ACCELERATED:
            reason = f"{op.type} is split into simpler operators, and {verdict.reason}"
            return replace(verdict, reason=reason, op=op.type)
    return ACCELERATED


def _by_rules(op: Op, own: Sequence[Rule], target: Target) -> Verdict:
    if any(item.known_shape is None for item in op.tensors):
        raise UnknownShapeError
    for rule in (*own, *target.limits, *(() if target.takes_open_axes else [_NO_OPEN_AXIS])):
        if reason := rule.broken_by(op):
            return _with_cause(Verdict(rule.otherwise, reason, Cause.LIMIT, op.type, rule.fact), op)
    return ACCELERATED


def _with_cause(broken: Verdict, op: Op) -> Verdict:
    """Refine the cause. If an input is not constant only because the runtime cannot fold it, then
    the quantizer or dynamic axis that prevents the folding is what the user must change."""
    asks_for_constants = broken.fact in ("computed_inputs", "has_constant_weights")
    unfolded = {item.unfolded_by for item in op.inputs if item and asks_for_constants}
    if "quantizer" in unfolded:
        reason = f"{broken.reason}. Weights behind a separate DequantizeLinear are not constant"
        return replace(broken, reason=reason, cause=Cause.QUANTIZATION_FORM, fact="")
    if broken.fact in _FORM_FACTS:
        return replace(broken, cause=Cause.QUANTIZATION_FORM)
    if "open axis" in unfolded or broken.fact == OPEN_AXIS:
        return replace(broken, cause=Cause.DYNAMIC_SHAPE, fact=OPEN_AXIS)
    return broken


def _unlisted(op: Op, name: str, target: Target) -> Verdict:
    cause, reason = Cause.UNLISTED, f"{target.name} has no {name} operator"
    if misspelt := sorted(other for other in target.listed if is_slip_for(other, name)):
        reason += f" (it lists '{misspelt[0]}', and spelling and case matter)"
    elif target.opset and (op.domain or not onnx.defs.has(name, target.opset)):
        cause = Cause.BEYOND_OPSET
        reason += f". Its list covers ONNX up to opset {target.opset}, which lacks this operator"
    return replace(_off(op, target, cause, reason), device=target.unlisted)


def _off(op: Op, target: Target, cause: Cause, reason: str) -> Verdict:
    """The verdict for an operator whose type alone keeps it off the accelerator."""
    if note := target.notes.get(op.written_as):
        reason += f" ({note})"
    if op.integer_type or op.is_quantizer:
        cause = Cause.QUANTIZATION_FORM
    return Verdict("cpu", reason, cause, op.written_as)
