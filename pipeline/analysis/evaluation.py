"""`evaluate`: each model's accuracy, agreement with the reference, output SQNR and size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.special import bdtr
from torch import Tensor

from pipeline import plugins
from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.metric_options import user_metrics
from pipeline.analysis.metrics import ErrorSums, OutputMetric, shaped_like
from pipeline.analysis.overlap import overlap_findings
from pipeline.analysis.padding import Padding
from pipeline.data.batch import Batch
from pipeline.errors import InputError, did_you_mean
from pipeline.models.base import Model
from pipeline.results import Finding, Result, Row, Table

_NOTABLE_DROP = 0.01
_CHANCE = 0.01
_LOW_SQNR_DB = 10.0
_EMBEDDING = re.compile(r"(hidden_states?|pooler_output|embed(s|dings?))[\W\d]*$")  # a path


@dataclass
class _Share:
    """Hits out of a total, or the reason why there is no such figure."""

    hits: int = 0
    total: int = 0
    reason: str | None = None

    def add(self, matches: Tensor) -> None:
        self.hits += int(matches.sum())
        self.total += matches.numel()

    @property
    def value(self) -> float | None:
        return self.hits / self.total if self.total and not self.reason else None


@dataclass
class Scores:
    accuracy: _Share = field(default_factory=_Share)
    agreement: _Share = field(default_factory=_Share)
    error: ErrorSums = field(default_factory=ErrorSums)
    others: dict[str, ErrorSums] = field(default_factory=dict)  # of the outputs not scored
    lost: int = 0  # predictions that the reference gets right and this model does not
    gained: int = 0
    kept: list[Tensor] = field(default_factory=list)  # only for the user's metrics

    @property
    def accuracy_drop(self) -> float | None:
        if self.accuracy.value is None:
            return None
        return (self.lost - self.gained) / self.accuracy.total


@dataclass
class OtherOutputRow:
    model: str
    reference: str
    output: str
    sqnr_db: float | None
    state: str


@checks_options
def evaluate(
    models: Models,
    data: Any,
    *,
    metrics: Sequence[plugins.Reference] = (),
    output: str | None = None,
    class_axis: int | None = None,
    device: str | None = None,
) -> Result:
    """Score one output of each model: the first, unless `output` gives a path.

    Without `output`, the SQNR of each other output is measured too.

    Each of `metrics` is a function `(outputs, targets) -> number`. It is called once, on all
    samples; the targets are the labels or, without any, the reference's outputs.
    """
    named, stream = line_up(models, data)
    placed = {name: model.on(device) if device else model for name, model in named.items()}
    of_user = [
        OutputMetric(n, plugins.as_callable(item)) for n, item in user_metrics(metrics).items()
    ]
    scores = {name: Scores() for name in named}
    reference_name = next(iter(named))
    targets: list[Tensor] = []
    channel_axis = None
    for batch in stream.tracked("evaluating"):
        outputs = {name: model.run(batch) for name, model in placed.items()}
        path = scored_path(outputs[reference_name], output, reference_name)
        reference = outputs[reference_name][path]
        if len(batch) == 1 and 1 not in reference.shape:  # a bare squeeze() took the batch axis
            reference = reference.unsqueeze(0)
        if channel_axis is None:
            channel_axis = placed[reference_name].flow(batch).output_channel_axis(path)
        axis = class_axis_of(reference, batch.labels, class_axis, channel_axis)
        for name, score in scores.items():
            value = _counterpart(outputs[name], path, reference, name)
            add_batch(score, value, reference, batch, axis, stream.source.assumed_classes)
            if class_axis is None:
                rule_out_embedding(score, path)
            if output is None and name != reference_name:
                _add_others(score, outputs[reference_name], outputs[name], path, Padding(batch))
            score.kept += [value] if of_user else []
        targets += [reference if batch.labels is None else batch.labels] if of_user else []
    rows = [
        _row(name, reference_name, placed[name], score, stream.samples)
        | {metric.name: metric.of(score.kept, targets) for metric in of_user}
        for name, score in scores.items()
    ]
    findings = [_nonfinite(row) for row in rows if row["state"] == "nonfinite"]
    findings += [
        item
        for name, score in scores.items()
        for item in (
            *_accuracy_drop(name, reference_name, score),
            *_low_sqnr(name, reference_name, score, named[name]),
        )
    ]
    others = [
        OtherOutputRow(name, reference_name, other, sums.sqnr_db, sums.state)
        for name, score in scores.items()
        for other, sums in score.others.items()
    ]
    return Result(
        kind="evaluate",
        summary={"samples": stream.samples, "reference": reference_name, "output": path},
        tables={"scores": rows}
        | ({"other_outputs": Table(OtherOutputRow, others)} if others else {}),
        findings=findings + overlap_findings(named, stream),
    )


def _add_others(
    score: Scores,
    expected: Mapping[str, Tensor],
    found: Mapping[str, Tensor],
    scored: str,
    padding: Padding,
) -> None:
    for path, reference in expected.items():
        if path != scored and path in found and reference.is_floating_point():
            value = shaped_like(found[path], reference)
            if value.shape == reference.shape:
                sums = score.others.setdefault(path, ErrorSums())
                sums.add(padding.dropped(reference), padding.dropped(value))


def scored_path(outputs: Mapping[str, Tensor], asked: str | None, model: str) -> str:
    if not outputs:
        raise InputError(f"{model} returns no tensor to score")
    if asked is not None and asked not in outputs:
        raise InputError(f"{model} has no output '{asked}'. {did_you_mean(asked, outputs)}")
    if asked is not None:
        return asked
    return next((path for path, tensor in outputs.items() if tensor.ndim), next(iter(outputs)))


def _counterpart(outputs: Mapping[str, Tensor], path: str, reference: Tensor, model: str) -> Tensor:
    if path not in outputs and len(outputs) != 1:
        raise InputError(f"{model} has no output '{path}'. {did_you_mean(path, outputs)}")
    value = outputs[path] if path in outputs else next(iter(outputs.values()))
    value = shaped_like(value, reference)
    if value.shape != reference.shape:
        raise InputError(
            f"{model} gives shape {list(value.shape)}, but the reference gives "
            f"{list(reference.shape)}"
        )
    return value


def class_axis_of(output: Tensor, labels: Tensor | None, asked: int | None, usual: int) -> int:
    if asked is not None:
        if not -output.ndim <= asked < output.ndim:
            raise InputError(
                f"class_axis {asked} is outside the output's shape {list(output.shape)}"
            )
        return asked
    if labels is None or output.ndim <= 2:
        return usual
    fitting = (axis for axis in (usual, 1, -1) if output.select(axis, 0).shape == labels.shape)
    return next(fitting, usual)


def add_batch(
    score: Scores,
    value: Tensor,
    reference: Tensor,
    batch: Batch,
    axis: int,
    folders: int | None,
) -> None:
    """`folders` is the `assumed_classes` of the data's source."""
    fits_folders = not folders or value[0].numel() == folders
    labels, padding = batch.labels, Padding(batch)
    is_real = padding.real_positions(reference)
    unpadded = padding.dropped(reference), padding.dropped(value)
    score.error.add(*unpadded)
    if is_real is not None and axis % reference.ndim == reference.ndim - 1:
        reference, value = unpadded
        if labels is not None and labels.numel() == is_real.numel():
            labels = labels.reshape(is_real.shape)[is_real]
    _add_predictions(score, value, reference, labels, axis)
    if not fits_folders:
        score.accuracy.reason = f"the output is not a score for each of {folders} folders"


def rule_out_embedding(score: Scores, path: str) -> None:
    """The largest of an embedding's features is no prediction."""
    if _EMBEDDING.search(path):
        score.accuracy.reason = score.agreement.reason = f"{path} is an embedding, not class scores"


def _add_predictions(
    score: Scores, value: Tensor, reference: Tensor, labels: Tensor | None, axis: int
) -> None:
    has_scores = value.is_floating_point()
    if labels is None:
        score.accuracy.reason = "the data has no labels"
    if has_scores and (value.ndim < 2 or value.shape[axis] < 2):
        reason = "the output holds one value per sample, not class scores"
        score.accuracy.reason = score.agreement.reason = reason
        return
    if labels is not None and labels.is_floating_point() and not labels.equal(labels.round()):
        reason = "the labels are not whole numbers, so the outputs are not class scores"
        score.accuracy.reason = score.agreement.reason = reason
        return
    predicted = _classes(value, axis)
    score.agreement.add(predicted == _classes(reference, axis))
    if labels is None:
        return
    if labels.numel() != predicted.numel():
        score.accuracy.reason = (
            f"labels of shape {list(labels.shape[1:])} do not name one class for each prediction"
        )
    elif has_scores and int(labels.long().max()) >= value.shape[axis]:
        score.accuracy.reason = (
            f"a label is {int(labels.long().max())}, but there are {value.shape[axis]} classes"
        )
    else:
        labels = labels.reshape(predicted.shape).long()
        counted = labels >= 0  # a negative label means "ignore"
        right, was_right = (
            (predicted == labels)[counted],
            (_classes(reference, axis) == labels)[counted],
        )
        score.accuracy.add(right)
        score.lost += int((was_right & ~right).sum())
        score.gained += int((right & ~was_right).sum())


def _classes(output: Tensor, axis: int) -> Tensor:
    """−1 where the scores hold a NaN, which argmax would otherwise take for the winner."""
    if not output.is_floating_point():
        return output
    return torch.where(output.isnan().any(axis), -1, output.argmax(axis))


def _row(name: str, reference: str, model: Model, score: Scores, samples: int) -> Row:
    shares = {"accuracy": score.accuracy, "agreement": score.agreement}
    reasons = [f"{figure}: {share.reason}" for figure, share in shares.items() if share.reason]
    return {
        "model": name,
        "reference": reference,
        "form": model.form,
        "precision": model.provenance.precision,
        "device": model.device,
        **{figure: share.value for figure, share in shares.items()},
        "sqnr_db": score.error.sqnr_db,
        "state": score.error.state,
        "parameters": model.parameter_count(),
        "size_bytes": model.size_bytes(),
        "samples": samples,
        "reason": "; ".join(reasons) or None,
    }


def _accuracy_drop(name: str, reference: str, score: Scores) -> Iterator[Finding]:
    """McNemar's exact test keeps a few unlucky samples from raising an alarm."""
    drop = score.accuracy_drop or 0
    if drop > _NOTABLE_DROP and bdtr(score.gained, score.gained + score.lost, 0.5) < _CHANCE:
        yield Finding(
            code="accuracy_drop",
            severity="warning",
            model=name,
            message=f"accuracy is {100 * drop:.1f} points below that of {reference}: "
            f"{score.lost} predictions were lost and {score.gained} gained",
            advice="In featuremap_similarity, start with the layers of lowest local SQNR.",
        )


def _low_sqnr(name: str, reference: str, score: Scores, model: Model) -> Iterator[Finding]:
    """Without an accuracy, the output's SQNR is the only sign that a model is ruined."""
    sqnr_db = score.error.sqnr_db
    if score.accuracy.value is None and sqnr_db is not None and sqnr_db < _LOW_SQNR_DB:
        yield Finding(
            code="low_output_sqnr",
            severity="warning",
            model=name,
            message=f"the output is far from that of {reference}: its SQNR is {sqnr_db:.1f} dB",
            advice="featuremap_similarity shows which layers lost it."
            + " Check QAT's loss, and lower its `lr`." * bool(model.provenance.tuned_weights_id),
        )


def _nonfinite(row: Row) -> Finding:
    return Finding(
        code="nonfinite",
        severity="error",
        model=row["model"],
        message=f"the output holds NaN or infinity in only one of {row['model']} and "
        f"{row['reference']}",
        advice="featuremap_similarity names the layer where it starts.",
    )
