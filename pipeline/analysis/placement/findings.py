"""Words a split as findings: one alarm for each cause, however many layers share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from pipeline.analysis.placement.judging import OPEN_AXIS, Cause, Verdict
from pipeline.analysis.placement.split import Part, Split, total
from pipeline.core.results import Finding, Severity

_CAUSES_SHOWN = 3  # for each code and severity. The rest share one finding.
_MOST_TO_MOVE = 3  # layers
_ANY_OPERATOR = (Cause.DYNAMIC_SHAPE, Cause.FLOAT_LAYER, Cause.QUANTIZATION_FORM)

_FIX_AXES = "python -m onnxruntime.tools.make_dynamic_shape_fixed"
_MOVE = ", or move it to the start or end of the model, where it splits no partition"
_REPLACE = f"Replace the operator with one that the accelerator has{_MOVE}."
_ADVICE = {
    Cause.LIMIT: f"Change the layer to fit the limit{_MOVE}.",
    Cause.CPU_OPERATOR: _REPLACE,
    Cause.UNLISTED: _REPLACE,
    Cause.NOT_REQUESTED: "Ask the compiler to move it, and set `opt_in` to see the split then.",
    Cause.NOT_INTEGRATED: "Replace the operator, or give the runtime a kernel of your own for it.",
    Cause.BEYOND_OPSET: "Export the model at the target's opset, with no runtime's own operators.",
    Cause.DYNAMIC_SHAPE: "Give the tensor a fixed size, as with a mask in place of a selection.",
    Cause.FLOAT_LAYER: "Quantize the layer too, or give the compiler the float model.",
    Cause.QUANTIZATION_FORM: "The target does not take this form of quantization. Place the float "
    "model instead.",
}
_OPEN_AXIS_ADVICE = (
    f"Fix the input's axes with {_FIX_AXES}. The target's `fixes_input_shapes: true` shows the "
    "split then."
)


def findings_of(split: Split) -> Iterator[Finding]:
    """The costliest first."""
    by_cause: dict[Hashable, list[Part]] = defaultdict(list)
    for part in split.parts:
        if part.device != "accelerator":
            by_cause[part.device, frozenset(map(_cause_key, part.verdicts))].append(part)
    groups: dict[tuple[str, Severity], list[list[Part]]] = defaultdict(list)
    for parts in sorted(by_cause.values(), key=lambda parts: _cost(split, parts), reverse=True):
        groups[parts[0].device, _severity(split, parts)].append(parts)
    leaders: list[Part] = []
    for (_, severity), causes in groups.items():
        shown = len(causes) if len(causes) <= _CAUSES_SHOWN else _CAUSES_SHOWN - 1
        leaders += [parts[0] for parts in causes[: shown + 1]]
        for parts in causes[:shown]:
            yield _of_cause(split, parts, severity, str(parts[0].reason), _advice(parts))
        if rest := [part for parts in causes[shown:] for part in parts]:
            types = dict.fromkeys(verdict.op for part in rest for verdict in part.verdicts)
            reason = f"{len(causes) - shown} lesser causes, in {', '.join(types)}"
            yield _of_cause(split, rest, severity, reason, "Table `placement` has each reason.")
    yield from _pinned_axes(split)
    # Programs look a layer up by `Finding.layer`, so each that an alarm only counts has a note.
    for part in split.parts:
        if part.device != "accelerator" and not any(part is leader for leader in leaders):
            yield _finding(split, [part], "info", str(part.reason), "")


def _cause_key(verdict: Verdict) -> Hashable:
    return verdict.cause, verdict.fact, "" if verdict.cause in _ANY_OPERATOR else verdict.op


def _cost(split: Split, parts: list[Part]) -> tuple[float, int]:
    """The share of all MACs to a tenth, then the layers that lie between partitions."""
    share = split.share(total([part.macs for part in parts])) or 0
    cutting = sum(any(it.op in split.between_partitions for it in part.items) for part in parts)
    return round(share, 1), cutting


def _severity(split: Split, parts: list[Part]) -> Severity:
    causes = {verdict.cause for part in parts for verdict in part.verdicts}
    if parts[0].device == "unsupported":
        # A list of ONNX operators cannot rule on what an exporter or a runtime could write anew.
        is_spelling = causes <= {Cause.BEYOND_OPSET, Cause.QUANTIZATION_FORM}
        return "warning" if is_spelling and split.target.opset else "error"
    is_free = not _cost(split, parts)[1] and all(part.macs == 0 for part in parts)
    return "info" if is_free and split.partition_count else "warning"


def _advice(parts: list[Part]) -> str:
    verdict = parts[0].verdicts[0]
    assert verdict.cause is not None
    advice = _OPEN_AXIS_ADVICE if verdict.fact == OPEN_AXIS else _ADVICE[verdict.cause]
    can_move = parts[0].device == "cpu" and len(parts) <= _MOST_TO_MOVE  # or else it runs nowhere
    return advice if can_move else advice.replace(_MOVE, "")


def _of_cause(
    split: Split, parts: list[Part], severity: Severity, reason: str, advice: str
) -> Finding:
    if severity == "info":
        reason, advice = f"{reason}. That splits no partition.", ""
    return _finding(split, parts, severity, reason, advice)


def _finding(
    split: Split, parts: list[Part], severity: Severity, reason: str, advice: str
) -> Finding:
    on_cpu, more = parts[0].device == "cpu", len(parts) - 1
    subject = " + ".join(parts[0].covers)
    subject += f" and {more} more layer{'s' * (more > 1)}" if more else ""
    subject = _extent(split, parts) + subject
    if share := split.share(total([part.macs for part in parts])):
        subject += f", with {100 * share:.3g}% of the MACs,"
    outcome = "would leave the accelerator" if on_cpu else "cannot run at all"
    standing = "an example" if split.target.example else "an estimate"
    message = f"{subject} {outcome} on {split.target.name} ({standing}): {reason}"
    return Finding(
        code="cpu_fallback" if on_cpu else "unsupported_op",
        severity=severity,
        model=split.model,
        layer=parts[0].key.layer,
        message=message,
        advice=advice,
    )


def _extent(split: Split, parts: list[Part]) -> str:
    """So that a layer whose own work stays on the accelerator is not said to leave it."""
    if not any(map(_works, parts)):
        return "the quantizers at "
    staying = {part.key for part in split.parts if part.device == "accelerator" and _works(part)}
    return "part of " if all(part.key in staying for part in parts) else ""


def _works(part: Part) -> bool:
    return not all(item.is_quantizer for item in part.items)


def _pinned_axes(split: Split) -> Iterator[Finding]:
    """What was assumed of open axes. That a compiler is told the batch size is no news."""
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
            message=f"the input has open axes, and the split on {split.target.name} holds once "
            f"they are fixed at {shapes}",
            advice="Give the compiler these shapes, and pad the data to them."
            if is_compiled
            else f"Fix them before deploying, with {_FIX_AXES}.",
        )
