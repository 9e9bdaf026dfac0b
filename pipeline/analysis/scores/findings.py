"""What `evaluate` has to say under any task."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.analysis.scores.objections import (
    is_vouched_for,
    output_name,
    ruined_channels,
    worsened,
)
from pipeline.analysis.scores.scoring import Scores
from pipeline.core.results import RUINED_DB, Finding, Row
from pipeline.metrics.output_errors import OutputFigures
from pipeline.models.base import Model
from pipeline.report.formats import counted, label
from pipeline.tasks.base import FIND_THE_LAYERS

_LOW_SQNR_DB = 10.0


def quality_findings(scores: Scores, reference: str) -> Iterator[Finding]:
    name = scores.name
    yield from (own := list(scores.scorer.findings(name, reference)))
    is_said = any(it.code == "accuracy_drop" for it in own)
    for it in (it for it in worsened(scores) if not (is_said and it is scores.task_score)):
        form = ".1%" if it.is_share else ".4g"
        yield Finding(
            code="score_drop",
            severity="warning",
            model=name,
            message=f"{label(it.metric)} is {it.value:{form}}, and {it.reference_value:{form}} for "
            f"{reference}",
            advice=FIND_THE_LAYERS,
        )
    for path, output in scores.judged.items():
        if output.state == "nonfinite":
            yield Finding(
                code="nonfinite",
                severity="error",
                model=name,
                message=f"{output_name(path)} holds NaN or infinity in only one of {name} and "
                f"{reference}",
                advice="featuremap_similarity names the layer where it starts.",
            )
        elif not is_vouched_for(scores, path):
            yield from _of_error(name, reference, path, output)


def _of_error(name: str, reference: str, path: str, output: OutputFigures) -> Iterator[Finding]:
    """Without a task score, the error is the only sign that a model is ruined."""
    subject, sqnr_db = output_name(path), output.sqnr_db
    if sqnr_db is not None and sqnr_db < _LOW_SQNR_DB:
        yield Finding(
            code="low_output_sqnr",
            severity="warning",
            model=name,
            message=f"{subject} is far from that of {reference}: its SQNR is {sqnr_db:.1f} dB",
            advice="featuremap_similarity shows which layers lost it.",
        )
    elif output.ruined_channels:
        yield Finding(
            code="ruined_channels",
            severity="error",
            model=name,
            message=ruined_channels(path, output),
            advice="Values of different sizes probably share one scale. Return them as separate "
            "outputs, or leave the layers that join them in float.",
        )
    elif output.ruined_samples:
        yield Finding(
            code="ruined_samples",
            severity="warning",
            model=name,
            message=f"{subject} is under {RUINED_DB:g} dB for "
            f"{counted(output.ruined_samples, 'sample')}, though all samples together have "
            f"{sqnr_db:.1f} dB. The worst is sample {output.worst_sample}",
            advice="featuremap_similarity with `worst_samples` shows which layers lose them.",
        )


def unquantized_findings(row: Row, reference: Row, model: Model) -> list[Finding]:
    """For a file that a quantizer was run on, and left as it was. Our own float forms are fused."""
    is_copy = row["state"] == "identical" and row["form"] == reference["form"] != "eager"
    is_float = row["precision"] == "float" and row["size_bytes"] >= reference["size_bytes"]
    finding = Finding(
        code="not_quantized",
        severity="info",
        model=row["model"],
        message=f"{row['model']} is not quantized: it holds float weights, and gives the same "
        f"output as {reference['model']}",
        advice="If it was meant to be, its quantizer found nothing to change. onnxruntime's "
        "leaves If and Loop bodies alone without `EnableSubgraph`.",
    )
    return [finding] if is_copy and is_float and not model.provenance.fused else []


def provider_findings(rows: list[Row]) -> Iterator[Finding]:
    """Of one model's rows."""
    if shared := next((row for row in rows if (row["provider_share"] or 1) < 1), None):
        yield Finding(
            code="provider_fallback",
            severity="info",
            model=shared["model"],
            message=f"{shared['provider']} took {shared['provider_share']:.0%} of the nodes. "
            "The rest ran on another provider, and count in the figures",
            advice="`kernels` names them. Shape arithmetic on the CPU is harmless.",
        )
