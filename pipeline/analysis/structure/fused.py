"""`check_fused`: which patterns can be fused, and what blocks the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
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
# One rounding to these types leaves about 74 and 56 dB, and every layer rounds.
_HALF_KEPT_OUTPUT_DB = {torch.float16: 40.0, torch.bfloat16: 22.0}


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


@checks_options
def check_fused(models: Models, data: Any, *, verify: bool = True) -> Result:
    """List each conv or linear with the BatchNorm, add and ReLU that follow it in the data flow.

    `verify` fuses a copy of each float model and compares the outputs.
    """
    named, stream = line_up(models, data, structure_only=True)
    rows, checks = [], []
    findings: list[Finding] = []
    for name, model in named.items():
        patterns = find_patterns(
            model.layer_graph_over(stream), merge_shared=model.provenance.fused
        )
        for row, finding in (item for pattern in patterns for item in _rows(name, model, pattern)):
            rows.append(row)
            findings += filter(None, [finding])
        has_work = any(row.fusable and row.model == name for row in rows)
        if verify and has_work and model.provenance.precision == "float" and not model.simulated:
            checks.append(_verify(name, model, stream))
    findings += [_changed_output(check) for check in checks if check.keeps_output is False]
    summary = {
        "fusable": sum(row.fusable for row in rows),
        "fused": sum(row.fused for row in rows),
        "blocked": sum(not (row.fusable or row.fused) for row in rows),
    }
    tables = {"patterns": Table(PatternRow, rows), "verification": Table(VerificationRow, checks)}
    return Result(kind="check_fused", summary=summary, tables=dict(tables), findings=findings)


def _rows(name: str, model: Model, pattern: Pattern) -> Iterator[tuple[PatternRow, Finding | None]]:
    def row(members: list[Member], fusable: bool, fused: bool, reason: str | None) -> PatternRow:
        layers = [member.layer for member in members]
        shape = "+".join(kind.value for member in members for kind in kinds_of(member))
        return PatternRow(name, layers, members[0].call, shape, fusable, fused, reason)

    def finding(row: PatternRow, state: str, advice: str, harmful: bool = False) -> Finding:
        return Finding(
            code="unfused",
            severity="warning" if harmful else "info",
            model=name,
            layer=row.layers[0],
            message=f"{' + '.join(row.layers)} {state}",
            advice=advice,
        )

    is_float = model.provenance.precision == "float"
    # Once fused or quantized, an add keeps a kernel of its own by design.
    settled = model.provenance.fused or not is_float
    done = {Kind.ADD} if settled else set()
    if not is_float and (model.simulated or not model.keeps_modules):
        done |= ACTIVATIONS  # no quantizer precedes it, or it would be blocked
    open_joins = [step for step in pattern.steps[1:] if step.kind not in done]
    if open_joins:
        fusable = row(pattern.members, True, False, None)
        advice = "The fuse and calibrate stages do it. With another quantizer, fuse it first."
        yield fusable, finding(fusable, "can be fused", advice)
    elif len(pattern.members) > 1 or len(kinds_of(pattern.members[0])) > 1:
        has_add = any(step.kind is Kind.ADD for step in pattern.steps)
        reason = "fused already" + ("; the add runs as its own step" if has_add else "")
        yield row(pattern.members, False, True, reason), None
    for block in pattern.blocks:
        blocked = row([*pattern.members, *block.step.members], False, False, block.reason)
        advice = "Fuse before quantizing, so that the value between them is not rounded."
        advice = advice if block.by_quantizer else "Restructure it if these layers must run as one."
        # A quantizer is only to blame for what the float model could have fused.
        harmful = block.by_quantizer and not model.provenance.fused
        yield blocked, finding(blocked, f"cannot be fused: {block.reason}", advice, harmful)


def _verify(name: str, model: Model, data: Data) -> VerificationRow:
    try:
        fused = fuse(model, data)
        sums, kept_db = ErrorSums(), KEPT_OUTPUT_DB
        for batch in data.tracked("checking the fused model"):
            after = fused.run(batch)
            for path, before in model.run(batch).items():
                if before.is_floating_point():
                    sums.add(before, after[path])
                    kept_db = min(kept_db, _HALF_KEPT_OUTPUT_DB.get(before.dtype, kept_db))
    except InputError as error:
        return VerificationRow(name, None, "not_measured", None, None, str(error))
    keeps = sums.state == "identical" or (sums.state == "ok" and (sums.sqnr_db or 0) > kept_db)
    measured = sums.state != "not_measured"
    reason = None if measured else "the model has no finite float output"
    return VerificationRow(
        name, keeps if measured else None, sums.state, sums.sqnr_db, sums.max_abs_error, reason
    )


def _changed_output(check: VerificationRow) -> Finding:
    return Finding(
        code="fusion_changes_output",
        severity="warning",
        model=check.model,
        message="the fused copy's output differs from the model's by up to "
        f"{check.max_abs_error or 0:.3g}",
        advice="Run featuremap_similarity on the model and its `fuse` stage to find the layer. "
        "Randomness in forward has the same effect.",
    )
