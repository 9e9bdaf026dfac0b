"""Turns the scores of models into tables and measurements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from pipeline.analysis.scores.findings import quality_findings, unquantized_findings
from pipeline.analysis.scores.objections import objections
from pipeline.analysis.scores.scoring import Scores
from pipeline.core.measurements import measured
from pipeline.core.results import Measurement, Result, Row
from pipeline.metrics.intervals import Score
from pipeline.models.base import Model
from pipeline.report.formats import counted

_FIGURES = ("value", "low", "high", "reference_value", "drop", "drop_low", "drop_high")


def scores_result(models: Mapping[str, Model], scores: Mapping[str, Scores]) -> Result:
    """The result of `evaluate`. Both mappings are keyed by model name, with the reference first."""
    reference, *others = models
    first = scores[reference]
    rows = {name: score_row(scores[name], reference, models[name]) for name in models}
    findings = list(first.scorer.findings(reference, reference))
    for name in others:
        findings += quality_findings(scores[name], reference)
        findings += unquantized_findings(rows[name], rows[reference], models[name])
    outputs = [row for name in others for row in output_rows(scores[name], reference)]
    tables = {
        "scores": list(rows.values()),
        "metrics": [
            {"model": name, "metric": it.metric}
            | {key: getattr(it, key) for key in (*_FIGURES, "higher_is_better", "reason")}
            for name in models
            for it in scores[name].metrics.values()
        ],
        "outputs": outputs,
        "other_outputs": [
            {key: row[key] for key in ("model", "reference", "output", "sqnr_db", "state")}
            for row in outputs
            if not row["scored"] and row["changed_share"] is None
        ],
    }
    quality = (measurements(scores[name], reference, models[name].device) for name in models)
    return Result(
        kind="evaluate",
        summary={
            "samples": first.samples,
            "reference": reference,
            "output": first.scoring.path,
            "task": first.scoring.task.name,
            "task_reason": first.scoring.task.why,
            "notes": list(first.scoring.task.notes),
            "random_input": first.scoring.is_random,
            "task_metrics": [it.metric for it in first.of_user if it.uses_labels],
        },
        tables={name: table for name, table in tables.items() if table},
        findings=findings,
        measurements=[
            *(it for own in quality for it in own),
            *measured(rows.values(), "size_bytes", "file_bytes", reason=None),
        ],
        objections={name: objections(scores[name]) for name in others},
    )


def output_rows(scores: Scores, reference: str) -> list[Row]:
    return [
        {"model": scores.name, "reference": reference, "output": path}
        | {"scored": path in scores.scoring.task.paths, **asdict(figures)}
        for path, figures in scores.output_figures.items()
    ]


def score_row(scores: Scores, reference: str, model: Model) -> Row:
    """A model's row of the table `scores`. The accuracy columns are there for every task."""
    unfit = f"the task is {scores.scoring.task.name}, since {scores.scoring.task.why}"
    accuracy, agreement = (
        scores.metrics.get(name, Score(name, reason=unfit)) for name in ("accuracy", "agreement")
    )
    row: Row = {"model": scores.name, "reference": reference, "form": model.form}
    row |= {"precision": model.provenance.precision}
    row |= {"runtime": model.runtime, "device": model.device}
    for it in (accuracy, agreement):
        row |= {it.metric: it.value, f"{it.metric}_low": it.low, f"{it.metric}_high": it.high}
    row |= {f"accuracy_{key}": getattr(accuracy, key) for key in ("drop", "drop_low", "drop_high")}
    reasons = (
        f"{it.metric}{'' if it.value is None else ' drop'}: {it.reason}"
        for it in (accuracy, agreement)
        if it.drop is None
    )
    return row | {
        **dict.fromkeys(("accuracy_kappa", "agreement_kappa", "lost_classes", "skipped_labels")),
        **scores.scorer.columns(),
        **{name: it.value for name, it in scores.metrics.items()},
        "state": scores.error.state,
        "samples": scores.samples,
        "reason": "; ".join(reasons) or None,
        "parameters": None if model.why_no_layers else model.parameter_count(),
        "size_bytes": model.size_bytes(),
        "file_bytes": model.file_bytes(),
    }


def measurements(scores: Scores, reference: str, device: str = "cpu") -> Iterator[Measurement]:
    """The measurements of a model's quality. The one that a report leads with comes first."""
    shared: dict[str, Any] = {
        "model": scores.name,
        "reference": reference,
        "about": "quality",
        "samples": scores.samples,
        "conditions": {"output": scores.scoring.path, "device": device},
    }
    if scores.scoring.task.pairs_outputs:
        shared["conditions"]["matched"] = True
    skipped, tokens = map(scores.scorer.columns().get, ("skipped_labels", "tokens"))
    note = f"{counted(skipped, 'label')} skipped" if skipped else tokens and f"{tokens:,} tokens"
    for it in (it for it in scores.metrics.values() if it.metric != "sqnr_db"):
        yield Measurement(
            name=it.metric,
            unit="fraction" if it.is_share else "",
            higher_is_better=it.higher_is_better,
            relative=not it.uses_labels,
            reason=it.reason,
            tolerance=it.tolerance,
            note=note if note and it is next(iter(scores.of_task), None) else None,
            **{key: getattr(it, key) for key in _FIGURES},
            **shared,
        )
    shared |= {"unit": "dB", "relative": True}
    for path, own in scores.judged.items():
        part = "" if path == scores.scoring.path else f"output {path}"
        is_infinite = own.state in ("identical", "nonfinite")
        if part and own.changed_share is not None:
            continue  # integers have no SQNR, so a limit on it does not count them
        why = "it holds integers" if own.changed_share is not None else f"its state is {own.state}"
        why = "it is missing, or has another shape" if own.state == "not_measured" else why
        yield Measurement(
            name="sqnr_db",
            value=own.sqnr_db,
            state=own.state if is_infinite else None,
            reason=f"{part or 'the output'} has no SQNR: {why}" if own.sqnr_db is None else None,
            part=part,
            **shared,
        )
        if (worst := own.worst_channel_sqnr_db) is not None:
            yield Measurement(name="worst_channel_sqnr_db", value=worst, part=part, **shared)
        if own.ruined_channels:
            part = f"ruined channel of {part}" if part else "ruined channel"
            yield Measurement(name="sqnr_db", value=worst, part=part, **shared)
