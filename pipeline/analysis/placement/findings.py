"""The findings of a placement: one warning for each cause, however many layers share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

from pipeline.analysis.placement.judging import OPEN_AXIS
from pipeline.analysis.placement.ops import Cause, Verdict
from pipeline.analysis.placement.split import Part, Split
from pipeline.core.results import Finding, Severity
from pipeline.models.layer_graph import Key

_CAUSES_SHOWN = 3  # for each code and severity. The rest share one finding.
_MOST_TO_MOVE = 3  # layers
_ANY_OPERATOR = (Cause.DYNAMIC_SHAPE, Cause.FLOAT_LAYER, Cause.QUANTIZATION_FORM)

_FIX_AXES = "python -m onnxruntime.tools.make_dynamic_shape_fixed"
_MOVE = ", or move it to the start or end of the model, where it does not split a partition"
_REPLACE = f"Replace the operator with one that the accelerator supports{_MOVE}."
_ADVICE = {
    Cause.LIMIT: f"Change the layer to fit the limit{_MOVE}.",
    Cause.CPU_OPERATOR: _REPLACE,
    Cause.UNLISTED: _REPLACE,
    Cause.NOT_REQUESTED: "Ask the vendor's compiler to move it to the accelerator, and name it in "
    "`opt_in` to see the result here.",
    Cause.NOT_INTEGRATED: "Replace the operator, or write a custom kernel for it.",
    Cause.BEYOND_OPSET: "Export the model at the target's opset, and without onnxruntime's own "
    "operators.",
    Cause.DYNAMIC_SHAPE: "Give the tensor a fixed size, for example by masking values instead of "
    "selecting them.",
    Cause.FLOAT_LAYER: "Quantize the model with this `target`, or give the float model to the "
    "vendor's compiler.",
    Cause.QUANTIZATION_FORM: "The target does not support this form of quantization. Quantize the "
    "model with this `target`, or check the float model instead.",
}
_OPEN_AXIS_ADVICE = (
    f"Give the input's axes fixed lengths with `{_FIX_AXES}`. To preview the result, set "
    "`target.fixes_input_shapes=true`."
)


def findings_of(split: Split) -> Iterator[Finding]:
    """The costliest cause comes first. A finding names one layer, so each other layer with the same
    cause gets a note."""
    by_cause: dict[Hashable, list[Part]] = defaultdict(list)
    for part in split.parts:
        if part.device != "accelerator":
            by_cause[part.device, frozenset(_cause_key(op.verdict) for op in part.ops)].append(part)
    groups: dict[tuple[str, Severity], list[list[Part]]] = defaultdict(list)
    for parts in sorted(by_cause.values(), key=lambda parts: _cost(split, parts), reverse=True):
        groups[parts[0].device, _severity(split, parts)].append(parts)
    staying = {op.key for op in split.accelerated if not op.is_quantizer}
    notes: dict[Part, Finding] = {}
    for (_, severity), causes in groups.items():
        shown = len(causes) if len(causes) <= _CAUSES_SHOWN else _CAUSES_SHOWN - 1
        alarms = [(parts, str(parts[0].reason), _advice(parts)) for parts in causes[:shown]]
        if rest := [part for parts in causes[shown:] for part in parts]:
            types = dict.fromkeys(op.verdict.op for part in rest for op in part.ops)
            reason = f"{len(causes) - shown} smaller causes affect {', '.join(types)}"
            alarms.append((rest, reason, "The table `placement` gives the reason for each layer."))
        for parts, cause, advice in alarms:
            finding = partial(_finding, split, staying, cause)
            if severity == "info":
                yield finding(
                    parts, f"{cause}. This does not split a partition, so it costs little."
                )
            else:
                yield finding(parts, cause, severity, advice)
            notes |= {part: finding([part], str(part.reason)) for part in parts[1:]}
    yield from _pinned_axes(split)
    yield from (notes[part] for part in split.parts if part in notes)


def _cause_key(verdict: Verdict) -> Hashable:
    return verdict.cause, verdict.fact, "" if verdict.cause in _ANY_OPERATOR else verdict.op


def _cost(split: Split, parts: list[Part]) -> tuple[float, int]:
    """The share of all MACs, rounded to a tenth, and the number of layers between partitions."""
    cutting = sum(not split.between_partitions.isdisjoint(part.ops) for part in parts)
    return round(split.share(parts) or 0, 1), cutting


def _severity(split: Split, parts: list[Part]) -> Severity:
    if parts[0].device == "unsupported":
        # An exporter or a runtime could rewrite these with listed operators, so they may still run.
        causes = {op.verdict.cause for part in parts for op in part.ops}
        is_spelling = causes <= {Cause.BEYOND_OPSET, Cause.QUANTIZATION_FORM}
        return "warning" if is_spelling and split.target.opset else "error"
    is_free = not _cost(split, parts)[1] and all(part.macs == 0 for part in parts)
    return "info" if is_free and split.partition_count else "warning"


def _advice(parts: list[Part]) -> str:
    verdict = parts[0].ops[0].verdict
    assert verdict.cause is not None
    advice = _OPEN_AXIS_ADVICE if verdict.fact == OPEN_AXIS else _ADVICE[verdict.cause]
    # An unsupported layer runs nowhere, so moving it does not help.
    can_move = parts[0].device == "cpu" and len(parts) <= _MOST_TO_MOVE
    return advice if can_move else advice.replace(_MOVE, "")


def _finding(
    split: Split,
    staying: set[Key],
    cause: str,
    parts: list[Part],
    reason: str,
    severity: Severity = "info",
    advice: str = "",
) -> Finding:
    """A layer whose main operator is `staying` on the accelerator is not said to leave it."""
    first, more = parts[0], len(parts) - 1
    subject, before = " + ".join(first.covers), first.ops[0]
    while before.key == first.key and before.writers:
        before = before.writers[0]
    if ":" in first.covers[0] and before.key != first.key:  # `:erf` does not say where it is
        subject = f"the operation {subject} after {before.key.layer}"
    subject += f" and {more} more layer{'s' * (more > 1)}" if more else ""
    if all(op.is_quantizer for part in parts for op in part.ops):
        subject = f"the quantizers at {subject}"
    elif all(part.key in staying for part in parts):
        subject = f"part of {subject}"
    if share := split.share(parts):
        subject += f", with {100 * share:.3g}% of the multiply-accumulates,"
    outcome = "would fall back to the CPU" if first.device == "cpu" else "cannot run at all"
    standing = "an example" if split.target.example else "an estimate"
    if split.is_measured:
        outcome, standing = "could not be delegated", "measured"
    return Finding(
        code="cpu_fallback" if first.device == "cpu" else "unsupported_op",
        severity=severity,
        model=split.model,
        layer=first.key.layer,
        call=first.key.call,
        covers=first.covers,
        cause=cause,
        message=f"{subject} {outcome} on {split.target.name} ({standing}): {reason}",
        advice=advice,
    )


def _pinned_axes(split: Split) -> Iterator[Finding]:
    """A note on the lengths assumed for dynamic axes. A compiler is always given a batch size, so
    that axis alone needs no note."""
    axes, is_compiled = split.lowered.open_axes, not split.target.is_provider
    if split.target.fixes_input_shapes:
        pinned = [name for name in axes if axes[name] != [0] or not is_compiled]
    else:
        pinned = list(axes) if all(found == [0] for found in axes.values()) else []
    if pinned:
        shapes = ", ".join(f"{name} {split.lowered.input_shapes[name]}" for name in pinned)
        yield Finding(
            code="dynamic_shape",
            severity="info",
            model=split.model,
            message=f"the model's input has dynamic axes, and the estimate for {split.target.name} "
            f"holds only if they are fixed at {shapes}",
            advice="Give the compiler these shapes, and pad the data to them."
            if is_compiled
            else f"Fix them before deploying, with `{_FIX_AXES}`.",
        )
