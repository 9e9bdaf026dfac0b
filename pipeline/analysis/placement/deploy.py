"""`deploy_device`: accelerator or CPU for each layer, and the partitions that this makes."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.placement.findings import findings_of
from pipeline.analysis.placement.judging import is_named, place
from pipeline.analysis.placement.lowering import lower
from pipeline.analysis.placement.spelling import is_slip_for
from pipeline.analysis.placement.split import Split
from pipeline.analysis.placement.tables import tables_of
from pipeline.analysis.placement.target import Target, load_target
from pipeline.core.errors import InputError, describe, did_you_mean
from pipeline.core.results import Finding, Result
from pipeline.models.base import Model
from pipeline.quantize.onnx_export import to_onnx


@checks_options
def deploy_device(
    models: Models,
    data: Any,
    *,
    target: str | Path | Target | Mapping[str, Any] = "example",
    batch_size: PositiveInt = 1,
    opt_in: Sequence[str] = (),
    require_graph: bool = True,
) -> Result:
    """Estimate the split from a target's published limits. Torch models are exported first.

    `target` is a built-in name, the path of a rule file, or the rules themselves. Without one,
    `bpu_bayes` is shown as an example, and every finding is `info`. `opt_in` names the operator
    types or layers that the compiler is asked to move to the accelerator. Without
    `require_graph`, a model that gives no ONNX graph is listed as not placed, and is no error.
    """
    rules = load_target(target)
    named, stream = line_up(models, data, structure_only=True)
    splits: list[Split] = []
    not_placed: list[Finding] = []
    for name, model in named.items():
        try:
            exported = to_onnx(model, stream)
            lowered = lower(exported, stream.first().resized(batch_size), rules)
        except Exception as error:  # exporters and shape inference fail in many ways
            reason = _why_no_graph(model, error)
            if require_graph:
                raise InputError(f"cannot place {name}: {reason}") from error
            message = f"not placed: {reason}"
            not_placed += [Finding(code="not_placed", severity="info", model=name, message=message)]
        else:
            verdicts = place(lowered.ops, rules, exported.provenance, opt_in)
            splits.append(Split(name, rules, lowered, verdicts))
    _require_named(opt_in, rules, splits)
    _require_no_lost_entry(rules, splits)
    tables = tables_of(splits)
    summary = {
        "target": rules.name,
        "example": rules.example,
        "estimate": True,
        "note": _note(rules),
        "source": rules.source,
        "batch_size": batch_size,
        "opt_in": list(opt_in),
        "partitions": {row["model"]: row["partitions"] for row in tables["coverage"]},
        "mac_share": {row["model"]: row["mac_share"] for row in tables["coverage"]},
    }
    findings = [finding for split in splits for finding in findings_of(split)]
    if rules.example:
        findings = [it.model_copy(update={"severity": "info", "advice": ""}) for it in findings]
    return Result(
        kind="deploy_device", summary=summary, tables=dict(tables), findings=findings + not_placed
    )


def _note(target: Target) -> str:
    if target.is_provider:
        note = "An estimate from onnxruntime's tables and source. The device has the last word."
    else:
        note = "An estimate from the target's published limits. Its compiler has the last word."
    if target.computes_in_integers and not target.is_provider:
        note += " A float model is judged as if that compiler quantized all of it."
    if target.note:
        note += f" {target.note}"
    if target.example:
        note += f" {target.name} is only an example. Choose your own chip with `target`."
    return note


def _why_no_graph(model: Model, error: Exception) -> str:
    if model.keeps_modules and model.provenance.precision != "float":
        return "a quantized eager or FX model gives no ONNX graph. Pass an ONNX export of it."
    return describe(error)


def _require_named(opt_in: Sequence[str], target: Target, splits: Sequence[Split]) -> None:
    """A misspelt entry would silently leave its operator on the CPU."""
    items = [item for split in splits for item in split.lowered.ops]
    for pattern in opt_in if splits else ():
        if pattern not in target.listed and not any(is_named(item, pattern) for item in items):
            hint = did_you_mean(pattern, {*target.on_request, *(item.key.layer for item in items)})
            raise InputError(f"opt_in: '{pattern}' names no operator and no layer. {hint}")


def _require_no_lost_entry(target: Target, splits: Sequence[Split]) -> None:
    """Where a target's base accelerates the operator anyway, a slip would leave no trace."""
    accelerated = {op.written_as for split in splits for op in split.accelerated}
    for name, op_type in product(sorted(target.listed), sorted(accelerated)):
        adds_nothing = target.accelerator.get(name) in ([], target.accelerator.get(op_type, []))
        if is_slip_for(name, op_type) and not adds_nothing:
            raise InputError(
                f"target {target.name}: '{name}' is no ONNX operator, so what is said of it has "
                f"no effect. Did you mean '{op_type}'?"
            )
