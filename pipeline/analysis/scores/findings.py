"""The findings of `evaluate` that apply to every task."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.analysis.scores.objections import (
    is_judged_by_task,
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
            message=f"{label(it.metric)} is {it.value:{form}}, which is worse than the "
            f"{it.reference_value:{form}} of {reference}",
            advice=FIND_THE_LAYERS,
        )
    for path, output in scores.judged.items():
        if output.state == "nonfinite":
            yield Finding(
                code="nonfinite",
                severity="error",
                model=name,
                message=f"{output_name(path)} holds NaN or infinity in only one of {name} and "
                f"{reference}, so the two models give different results",
                advice="Run `featuremap_similarity`, which names the first layer that gives NaN "
                "or infinity.",
            )
        elif not is_judged_by_task(scores, path):
            yield from _of_error(name, reference, path, output)


def _of_error(name: str, reference: str, path: str, output: OutputFigures) -> Iterator[Finding]:
    """Findings on an output's error, which is the only sign of damage without a task score."""
    subject, sqnr_db = output_name(path), output.sqnr_db
    if sqnr_db is not None and sqnr_db < _LOW_SQNR_DB:
        yield Finding(
            code="low_output_sqnr",
            severity="warning",
            model=name,
            message=f"{subject} is very different from that of {reference}: its SQNR is only "
            f"{sqnr_db:.1f} dB",
            advice="Run `featuremap_similarity` to see which layers add the error.",
        )
    elif output.ruined_channels:
        yield Finding(
            code="ruined_channels",
            severity="error",
            model=name,
            message=ruined_channels(path, output),
            advice="Large and small values probably share one quantization scale, so the small "
            "ones are lost. Return them as separate outputs, or leave the layers that join them "
            "in float.",
        )
    elif output.ruined_samples:
        yield Finding(
            code="ruined_samples",
            severity="warning",
            model=name,
            message=f"{subject} has an SQNR under {RUINED_DB:g} dB for "
            f"{counted(output.ruined_samples, 'sample')}, although the SQNR over all samples is "
            f"{sqnr_db:.1f} dB. The worst is sample {output.worst_sample}",
            advice="Run `featuremap_similarity` with `worst_samples` to see which layers add the "
            "error on those samples.",
        )


def unquantized_findings(row: Row, reference: Row, model: Model) -> list[Finding]:
    """Notes a file that a quantizer left unchanged. The float models that we fused are exempt."""
    is_copy = row["state"] == "identical" and row["form"] == reference["form"] != "eager"
    is_float = row["precision"] == "float" and row["size_bytes"] >= reference["size_bytes"]
    finding = Finding(
        code="not_quantized",
        severity="info",
        model=row["model"],
        message=f"{row['model']} is not quantized: it holds float weights, and gives the same "
        f"output as {reference['model']}",
        advice="If it should be quantized, the tool that made it found nothing to change. "
        "onnxruntime's quantizer skips If and Loop bodies unless `EnableSubgraph` is set.",
    )
    return [finding] if is_copy and is_float and not model.provenance.fused else []


def provider_findings(rows: list[Row]) -> Iterator[Finding]:
    """Notes that part of a model ran on another execution provider. `rows` are one model's."""
    if shared := next((row for row in rows if (row["provider_share"] or 1) < 1), None):
        yield Finding(
            code="provider_fallback",
            severity="info",
            model=shared["model"],
            message=f"{shared['provider']} ran {shared['provider_share']:.0%} of the nodes. The "
            "rest ran on another provider, so the figures describe a mix of providers",
            advice="Run `kernels` to list those nodes. Shape arithmetic on the CPU is harmless.",
        )
