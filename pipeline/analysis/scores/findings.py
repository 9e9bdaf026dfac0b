"""What `evaluate` has to say of its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scipy.special import bdtr

from pipeline.analysis.scores.predictions import Predictions
from pipeline.core.results import RUINED_DB, Finding, Row
from pipeline.models.base import Model
from pipeline.report.decisions import quality
from pipeline.report.formats import counted

_CHANCE = 0.01
_LOW_SQNR_DB = 10.0
_FIND_THE_LAYER = "featuremap_similarity shows which layers lost it."


def label_findings(reference: Row, own: Predictions) -> list[Finding]:
    """Labels that were given, and say nothing of the models."""
    name = reference["model"]
    if own.has_stray_label:
        return [
            Finding(
                code="labels_unused",
                severity="warning",
                message=f"the labels gave no {reference['reason']}",
            )
        ]
    if own.labels_are_unfit:
        return [
            Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{name} itself has an accuracy of {reference['accuracy']:.1%}, which is "
                "no better than a guess, so a drop in accuracy means nothing",
                advice="Check its checkpoint, and that data.classes and data.preprocess are those "
                "that it was trained with.",
            )
        ]
    return []


def quality_findings(row: Row, outputs: Sequence[Row], own: Predictions) -> Iterator[Finding]:
    name, reference, drop = row["model"], row["reference"], row["accuracy_drop"] or 0
    # McNemar's exact test keeps a few unlucky samples from raising an alarm.
    if drop > quality.ALLOWED_DROP and bdtr(own.gained, own.gained + own.lost, 0.5) < _CHANCE:
        yield Finding(
            code="accuracy_drop",
            severity="warning",
            model=name,
            message=f"accuracy is {100 * drop:.1f} points below that of {reference}: "
            f"{own.lost} predictions were lost and {own.gained} gained",
            advice="In featuremap_similarity, start with the layers of lowest local SQNR.",
        )
    for output in outputs:
        subject = quality.output_name(output)
        if output["state"] == "nonfinite":
            yield Finding(
                code="nonfinite",
                severity="error",
                model=name,
                message=f"{subject} holds NaN or infinity in only one of {name} and {reference}",
                advice="featuremap_similarity names the layer where it starts.",
            )
        elif not quality.is_vouched_for(row, output):
            yield from _of_error(name, reference, output)


def _of_error(name: str, reference: str, output: Row) -> Iterator[Finding]:
    """Without an accuracy, the error is the only sign that a model is ruined."""
    subject, sqnr_db = quality.output_name(output), output["sqnr_db"]
    if sqnr_db is not None and sqnr_db < _LOW_SQNR_DB:
        yield Finding(
            code="low_output_sqnr",
            severity="warning",
            model=name,
            message=f"{subject} is far from that of {reference}: its SQNR is {sqnr_db:.1f} dB",
            advice=_FIND_THE_LAYER,
        )
    elif output["ruined_channels"]:
        yield Finding(
            code="ruined_channels",
            severity="error",
            model=name,
            message=quality.ruined_channels(output),
            advice="Values of different sizes probably share one scale. Return them as separate "
            "outputs, or leave the layers that join them in float.",
        )
    elif output["ruined_samples"]:
        yield Finding(
            code="ruined_samples",
            severity="warning",
            model=name,
            message=f"{subject} is under {RUINED_DB:g} dB for "
            f"{counted(output['ruined_samples'], 'sample')}, though all samples together have "
            f"{sqnr_db:.1f} dB. The worst is sample {output['worst_sample']}",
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
