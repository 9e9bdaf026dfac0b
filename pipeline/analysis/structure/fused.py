"""`check_fused`: which patterns can be fused, and what blocks the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.analysis.structure.options import CheckFusedOptions
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Result, Table
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ErrorSums
from pipeline.models.base import Model
from pipeline.models.layer_graph import ACTIVATIONS, Kind, Member
from pipeline.models.patterns import Pattern, find_patterns, kinds_of
from pipeline.quantize.fusion import fuse

# Folding reorders float32 arithmetic, which alone leaves more than 100 dB.
KEPT_OUTPUT_DB = 60.0
# Rounding once to these types leaves about 74 and 56 dB, and every layer rounds.
_HALF_KEPT_OUTPUT_DB = {torch.float16: 40.0, torch.bfloat16: 22.0}
_ADVICE = {  # by the cause of an `unfused` finding
    "fusable": "quantscope fuses these layers when it quantizes. With another tool, fuse them "
    "first, or the values between them get quantized too.",
    "quantizer": "Fuse before quantizing, so that the value between these layers is not quantized.",
    "structure": "If these layers must run as one kernel, change the model so that nothing "
    "blocks them.",
}


@dataclass
class PatternRow:
    model: str
    layers: list[str]
    call: int
    pattern: str
    fusable: bool
    fused: bool
    reason: str | None


@dataclass
class VerificationRow:
    model: str
    keeps_output: bool | None
    state: str
    sqnr_db: float | None
    max_abs_error: float | None
    reason: str | None


@analysis(CheckFusedOptions)
def check_fused(models: Models, data: Any, options: CheckFusedOptions) -> Passes[Result]:
    """List each conv or linear with the BatchNorm, add and ReLU that follow it in the data flow.

    `verify` fuses a copy of each float model and compares the outputs.
    """
    named, stream = line_up(models, data, structure_only=True)
    rows: list[PatternRow] = []
    findings: list[Finding] = []
    checks: list[VerificationRow] = []
    for name, model in named.items():
        patterns = find_patterns(model.layer_graph_over(stream), model.provenance.fused)
        found = [item for pattern in patterns for item in _rows(name, model, pattern)]
        rows += [row for row, _ in found]
        findings += [_unfused(row, cause, model) for row, cause in found if cause]
        is_plain_float = model.provenance.precision == "float" and not model.simulated
        # Fusing leaves an add as it is, and tracing a language model takes minutes.
        changes = (row.fusable and row.pattern != "linear+add" for row, _ in found)
        if options.verify and is_plain_float and any(changes):
            checks.append((yield from _verify(name, model, stream)))
    findings += [_changed_output(check) for check in checks if check.keeps_output is False]
    summary = {
        "fusable": sum(row.fusable for row in rows),
        "fused": sum(row.fused for row in rows),
        "blocked": sum(not (row.fusable or row.fused) for row in rows),
    }
    tables = {"patterns": Table(PatternRow, rows), "verification": Table(VerificationRow, checks)}
    return Result(kind="check_fused", summary=summary, tables=dict(tables), findings=findings)


def _rows(name: str, model: Model, pattern: Pattern) -> Iterator[tuple[PatternRow, str | None]]:
    """The pattern's rows, each with the cause of its finding, or None if it raises none."""

    def row(members: list[Member], fusable: bool, fused: bool, reason: str | None) -> PatternRow:
        layers = [member.layer for member in members]
        shape = "+".join(kind.value for member in members for kind in kinds_of(member))
        return PatternRow(name, layers, members[0].call, shape, fusable, fused, reason)

    is_float = model.provenance.precision == "float"
    # Once fused or quantized, an add keeps a kernel of its own by design.
    done = {Kind.ADD} if model.provenance.fused or not is_float else set()
    if not is_float and (model.simulated or not model.keeps_modules):
        done |= ACTIVATIONS  # no quantizer precedes it, or it would be blocked
    if any(step.kind not in done for step in pattern.steps[1:]):
        yield row(pattern.members, True, False, None), "fusable"
    elif len(pattern.members) > 1 or len(kinds_of(pattern.members[0])) > 1:
        has_add = any(step.kind is Kind.ADD for step in pattern.steps)
        reason = "fused already" + ("; the add runs as its own step" if has_add else "")
        yield row(pattern.members, False, True, reason), None
    for block in pattern.blocks:
        blocked = row([*pattern.members, *block.step.members], False, False, block.reason)
        yield blocked, "quantizer" if block.by_quantizer else "structure"


def _unfused(row: PatternRow, cause: str, model: Model) -> Finding:
    state = "can be fused" if row.fusable else f"cannot be fused: {row.reason}"
    return Finding(
        code="unfused",
        # Warn only if a quantizer blocks what the float model could have fused.
        severity="warning" if cause == "quantizer" and not model.provenance.fused else "info",
        model=row.model,
        layer=row.layers[0],
        call=row.call,
        covers=row.layers,
        cause=cause,
        message=f"{' + '.join(row.layers)} {state}",
        advice=_ADVICE[cause],
    )


def _verify(name: str, model: Model, data: Data) -> Passes[VerificationRow]:
    sums, least_db = ErrorSums(), {KEPT_OUTPUT_DB}

    def visit(runs: Runs) -> None:
        after = runs.outputs(fused)
        for path, before in runs.outputs(model).items():
            if before.is_floating_point():
                sums.add(before, after[path])
                least_db.add(_HALF_KEPT_OUTPUT_DB.get(before.dtype, KEPT_OUTPUT_DB))

    try:
        fused = fuse(model, data)
        yield Pass(data, "checking the fused model", visit)
    except InputError as error:
        return VerificationRow(name, None, "not_measured", None, None, str(error))
    if sums.state == "not_measured":
        reason = "the model has no finite float output"
        return VerificationRow(name, None, sums.state, None, None, reason)
    keeps = sums.state == "identical" or (
        sums.state == "ok" and (sums.sqnr_db or 0) > min(least_db)
    )
    return VerificationRow(name, keeps, sums.state, sums.sqnr_db, sums.max_abs_error, None)


def _changed_output(check: VerificationRow) -> Finding:
    return Finding(
        code="fusion_changes_output",
        severity="warning",
        model=check.model,
        message="the fused copy's output differs from the model's by up to "
        f"{check.max_abs_error or 0:.3g}",
        advice="Run `featuremap_similarity` on the model and its `fuse` stage to find the "
        "layer. Randomness in `forward` has the same effect.",
    )
