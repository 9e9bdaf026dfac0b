"""`deploy_device`: accelerator or CPU for each layer, and the partitions that this makes."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.placement.findings import findings_of
from pipeline.analysis.placement.judging import is_named, place
from pipeline.analysis.placement.lowering import lower
from pipeline.analysis.placement.options import DeployDeviceOptions
from pipeline.analysis.placement.real import real_split
from pipeline.analysis.placement.split import Split
from pipeline.analysis.placement.tables import COLUMNS, tables_of
from pipeline.analysis.placement.target import Target, is_slip_for, load_target
from pipeline.core.errors import InputError, describe, did_you_mean
from pipeline.core.measurements import measured
from pipeline.core.results import Finding, Result, Row
from pipeline.data.model_facts import facts_of
from pipeline.models.base import Model
from pipeline.models.onnx.kv_cache import completed
from pipeline.quantize.onnx_export import to_onnx

_MEASURED = (
    "These partitions are read from the file itself, at the largest input that it takes. "
    "`accelerator` means the delegate, and `cpu` means the runtime's own kernels."
)


@analysis(DeployDeviceOptions)
def deploy_device(models: Models, data: Any, options: DeployDeviceOptions) -> Result:
    """Estimate which layers an accelerator takes, from its published limits.

    Torch models are exported to ONNX first. `target` is a built-in name, the path of a rule file,
    or the rules themselves. Without a target, an ExecuTorch program gives its real partitions.
    Other models are then shown on `bpu_bayes` as an example, and every finding is `info`.
    """
    target = load_target(options.target)
    named, stream = line_up(models, data, structure_only=True)
    real = {name: it.backend.partitions(it) for name, it in named.items() if target.example}
    splits = [real_split(name, found) for name, found in real.items() if found]
    target, is_estimate = splits[0].target if splits else target, not splits
    if options.opt_in and not is_estimate:
        raise InputError(
            "`opt_in` applies only to an estimate, and these partitions are read from the file. "
            "Name a `target` to get an estimate."
        )
    not_placed: list[Row] = []
    for name, model in named.items():
        # Torch only supplies names.
        if not is_estimate and (real[name] or model.runtime == "torch"):
            continue
        is_causal = target.example and not options.require_graph and facts_of(model, None).is_causal
        if is_causal or not is_estimate:
            which = "a language model" if is_causal else f"beside an ExecuTorch program, {name}"
            reason = f"not placed: {which} is checked against a chip only if you name a `target`"
            not_placed.append({"model": name, "reason": reason})
            continue
        try:
            exported = to_onnx(model.source_graph() or model, stream)
            batch = stream.first().resized(options.batch_size)
            batch = completed(batch, exported.inputs) if exported.cache_names else batch
            lowered = lower(exported, batch, target)
        except Exception as error:  # exporters and shape inference fail in many ways
            reason = _why_no_graph(model, error)
            if options.require_graph:
                raise InputError(f"cannot place {name}: {reason}") from error
            not_placed.append({"model": name, "reason": f"not placed: {reason}"})
        else:
            place(lowered.ops, target, exported.provenance, options.opt_in)
            splits.append(Split(name, target, lowered))
    _require_named(options.opt_in, target, splits)
    _require_no_lost_entry(target, splits)
    tables = tables_of(splits)
    summary = {
        "target": target.name,
        "example": target.example,
        "estimate": is_estimate,
        "note": _note(target) if is_estimate else _MEASURED,
        "source": target.source,
        "batch_size": options.batch_size if is_estimate else None,
        "opt_in": options.opt_in,
        "partitions": {row["model"]: row["partitions"] for row in tables["coverage"]},
        "mac_share": {row["model"]: row["mac_share"] for row in tables["coverage"]},
    }
    findings = [finding for split in splits for finding in findings_of(split)]
    if target.example:
        findings = [it.model_copy(update={"severity": "info", "advice": ""}) for it in findings]
    findings += [
        Finding(code="not_placed", severity="info", model=row["model"], message=row["reason"])
        for row in not_placed
    ]
    on = {
        "conditions": {"target": target.name},
        "example": target.example,
        "estimated": is_estimate,
    }
    return Result(
        kind="deploy_device",
        summary=summary,
        tables=tables,
        columns={name: COLUMNS[name] for name, rows in tables.items() if not rows},
        findings=findings,
        measurements=measured(tables["coverage"] + not_placed, "partitions", "mac_share", **on)
        + measured(tables["placement"], "device", **on),
    )


def _note(target: Target) -> str:
    if target.is_provider:
        note = "An estimate from onnxruntime's tables and source. The device has the last word."
    else:
        note = "An estimate from the target's published limits. Its compiler has the last word."
    if target.computes_in_integers and not target.is_provider:
        note += " A float model is judged as if the compiler quantized all of it."
    if target.note:
        note += f" {target.note}"
    if target.example:
        note += f" {target.name} is only an example. Choose your own chip with `target`."
    return note


def _why_no_graph(model: Model, error: Exception) -> str:
    if model.keeps_modules and model.provenance.precision != "float":
        return "a quantized eager or FX model cannot be exported here. Pass an ONNX export of it."
    return model.why_no_layers or describe(error)


def _require_named(opt_in: Sequence[str], target: Target, splits: Sequence[Split]) -> None:
    """A misspelt entry would silently leave its operator on the CPU."""
    ops = [op for split in splits for op in split.ops]
    for pattern in opt_in if splits else ():
        if pattern not in target.listed and not any(is_named(op, pattern) for op in ops):
            hint = did_you_mean(pattern, {*target.on_request, *(op.key.layer for op in ops)})
            raise InputError(f"opt_in: '{pattern}' matches no operator and no layer. {hint}")


def _require_no_lost_entry(target: Target, splits: Sequence[Split]) -> None:
    """Refuse a misspelt operator that would go unnoticed because the real one is accelerated."""
    accelerated = {op.written_as for split in splits for op in split.accelerated}
    for name, op_type in product(sorted(target.listed), sorted(accelerated)):
        adds_nothing = target.accelerator.get(name) in ([], target.accelerator.get(op_type, []))
        if is_slip_for(name, op_type) and not adds_nothing:
            raise InputError(
                f"target {target.name}: '{name}' is not an ONNX operator, so its entry has no "
                f"effect. Did you mean '{op_type}'?"
            )
