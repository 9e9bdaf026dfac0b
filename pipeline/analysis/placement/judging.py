"""Gives each operator its device, by a target's rules."""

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
    reason="a dynamic shape, which follows an open axis of the model's input",
)
_FLOAT_LAYER = "the layer is float in a quantized model, and the accelerator computes in integers"
_FORM_FACTS = ("dequantizes_weights", "input_type_pair")
_FUSED_ACTIVATIONS = ("Relu", "Clip")
# onnxruntime has no kernel for these, and so expands them before a provider sees the graph.
_EXPANDED_FOR_PROVIDERS = ("HardSwish", "Mish")


def place(
    ops: Sequence[Op], target: Target, provenance: Provenance, opt_in: Collection[str]
) -> None:
    """Gives each its verdict. They are in running order."""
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
    """By its type, or by a glob on a layer that it covers."""
    return pattern == op.type or any(fnmatchcase(member.layer, pattern) for member in op.members)


def judge(op: Op, target: Target, is_requested: bool = False) -> Verdict:
    try:
        return _judge(op, target, is_requested)
    except UnknownShapeError:
        reason = f"{op.type}: a dynamic shape, which is only known at run time"
        return Verdict("cpu", reason, Cause.DYNAMIC_SHAPE, op.type)


def _judge(op: Op, target: Target, is_requested: bool) -> Verdict:
    # A target that says nothing of integer operators takes them as the float ones.
    is_literal = target.is_provider or (op.domain and target.opset)
    name = op.written_as if is_literal or op.written_as in target.listed else op.type
    if name in target.cpu:
        reason = f"{name} runs on the CPU on {target.name}"
        if name in target.accelerator:  # as when a file adds it to a target that it extends
            reason += ", whose `cpu` list counts before `accelerator`"
        return _off(op, target, Cause.CPU_OPERATOR, reason)
    if target.accelerates(name, op.domain):
        rules = target.accelerator.get(name, target.accelerator.get(op.type, []))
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
        reason = f"{broken.reason}, and what a DequantizeLinear of its own gives is no constant"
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
        reason += f": its list covers ONNX up to opset {target.opset}, which has none"
    return replace(_off(op, target, cause, reason), device=target.unlisted)


def _off(op: Op, target: Target, cause: Cause, reason: str) -> Verdict:
    """The verdict on an operator whose very type keeps it off the accelerator."""
    if note := target.notes.get(op.written_as):
        reason += f" ({note})"
    if op.integer_type or op.is_quantizer:
        cause = Cause.QUANTIZATION_FORM
    return Verdict("cpu", reason, cause, op.written_as)
