"""`evaluate`: each model's accuracy, agreement with the reference, output SQNR and size."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.scores.findings import label_findings, quality_findings, unquantized_findings
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.scores.scoring import Scores, Scoring
from pipeline.core import plugins
from pipeline.core.results import Result, Row
from pipeline.metrics.error_sums import ExtraMetrics, ExtraSums, OutputMetric
from pipeline.metrics.options import user_metrics
from pipeline.models.base import Model

_OF_ERROR = ("cosine", "mse", "l1")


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

    Without `output`, the error of each other output is measured too.

    Each of `metrics` is `kl`, `cosine`, `mse`, `l1`, or a function `(outputs, targets) -> number`.
    That is called once, on all samples; the targets are the labels or, without any, the
    reference's outputs.
    """
    named, stream = line_up(models, data)
    placed = {name: model.on(device) if device else model for name, model in named.items()}
    of_user = [
        OutputMetric(n, plugins.as_callable(item)) for n, item in user_metrics(metrics).items()
    ]
    reference = next(iter(named))
    scores: dict[str, Scores] = {}
    kept: dict[str, list[Tensor]] = {name: [] for name in named}  # only for the user's metrics
    targets: list[Tensor] = []
    for indices, batch in zip(stream.batches, stream.tracked("evaluating"), strict=True):
        outputs = {name: model.run(batch) for name, model in placed.items()}
        if not scores:
            scoring = Scoring.of(placed[reference], outputs[reference], stream, output, class_axis)
            # An export to another format often leaves some outputs out on purpose.
            runtime = named[reference].runtime
            scores = {n: Scores(n, scoring, it.runtime == runtime) for n, it in named.items()}
            axis = scoring.axis_of(outputs[reference][scoring.path], batch.labels)
            kl = {name: ExtraSums(ExtraMetrics("kl" in metrics, {}), axis) for name in named}
        for name, score in scores.items():
            expected, value = score.add(outputs[reference], outputs[name], batch, indices)
            kl[name].add(expected, value, batch)
            kept[name] += [value] if of_user else []
        targets += [expected if batch.labels is None else batch.labels] if of_user else []
    rows: list[Row] = [
        score_row(name, reference, placed[name], score)
        | {metric: getattr(score.error, metric) for metric in _OF_ERROR if metric in metrics}
        | kl[name].figures()
        | {metric.name: metric.of(kept[name], targets) for metric in of_user}
        for name, score in scores.items()
    ]
    by_output = {
        name: [{"model": name, "reference": reference} | own for own in score.output_rows()]
        for name, score in scores.items()
        if name != reference
    }
    findings = label_findings(rows[0], scores[reference].predictions)
    for name, row in zip(by_output, rows[1:], strict=True):
        findings += quality_findings(row, by_output[name], scores[name].predictions)
        findings += unquantized_findings(row, rows[0], named[name])
    every_output = [row for own in by_output.values() for row in own]
    others = [
        {key: row[key] for key in ("model", "reference", "output", "sqnr_db", "state")}
        for row in every_output
        if not row["scored"] and row["changed_share"] is None
    ]
    tables = {"scores": rows, "outputs": every_output, "other_outputs": others}
    return Result(
        kind="evaluate",
        summary={
            "samples": stream.samples,
            "reference": reference,
            "output": scoring.path,
            "random_input": stream.source.is_random,
            "task_metrics": [metric.name for metric in of_user if stream.labelled],
        },
        tables={name: table for name, table in tables.items() if table},
        findings=findings + overlap_findings(named, stream),
    )


def score_row(name: str, reference: str, model: Model, scores: Scores) -> Row:
    return {
        "model": name,
        "reference": reference,
        "form": model.form,
        "precision": model.provenance.precision,
        "device": model.device,
        **scores.figures(),
        "parameters": model.parameter_count(),
        "size_bytes": model.size_bytes(),
        "file_bytes": model.file_bytes(),
    }
