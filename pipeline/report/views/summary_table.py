"""The table of figures that every view starts with: a run's, or a whole sweep's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pipeline.core.measurements import RUN_CONDITIONS, STANDARD
from pipeline.core.results import Measurement, Result, Row
from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.decisions.figures import (
    Figures,
    figures_of,
    scores,
    speed_verdict,
)
from pipeline.report.formats import NOT_MEASURED, Grid, cell, counted, figure_text, label
from pipeline.report.store.manifest import swept_keys
from pipeline.report.store.report import Report

SWEEP = "sweep"
# Keeps a swept `device` or `model` apart from the device and the model of a figure.
_KEY_PREFIX = "sweep."
_COLUMNS = (
    *("model", "accuracy", "agreement", "sqnr_db", "quality_reference", "quality_state"),
    *("size_bytes", "file_bytes", "stage", "runtime", "provider", "device", "hardware"),
    *("batch_size", "threads", "simulated", "median_ms", "p90_ms", "fps", "reference", "speedup"),
    *("speedup_low", "speedup_high", "verdict", "noise", "peak_bytes", "default_peak_bytes"),
    *("integer_kernels", "quantized_layers", "target", "partitions", "mac_share"),
)
Column = Callable[[Row], str]


def _run_rows(report: Report) -> list[Row]:
    """One for each timing of each model. A peak stands beside the timing with its conditions."""
    by_model: dict[str, list[Figures]] = {model: [] for model in scores(report)}
    groups = [it for it in figures_of(report) if it.main or it.about == "quality"]
    for it in groups:
        if (
            it.about != "size"
            and (it.stage != it.model or it.about != "kernels")
            and not _is_a_detail(it)
        ):
            by_model.setdefault(it.model, [])
    for it in (it for it in groups if it.model in by_model):
        by_model[it.model].append(it)
    rows = []
    for model, own in by_model.items():
        shared: Row = {"model": model}
        for it in (it for it in own if it.about not in ("speed", "memory")):
            shared |= {key: value for key, value in _columns(it).items() if key not in shared}
        lines = [_columns(it) for it in own if it.about == "speed"]
        for it in (it for it in own if it.about == "memory"):
            alike = [
                line
                for line in lines
                if all(line.get(key) == it.conditions.get(key) for key in RUN_CONDITIONS)
            ]
            lines += [] if alike else [_columns(it)]
            for line in alike:
                line |= _columns(it) | line
        rows += [dict.fromkeys(_COLUMNS) | shared | line for line in lines or [{}]]
    return rows


def _is_a_detail(own: Figures) -> bool:
    return own.about == "other" and all(it.name in STANDARD for it in own.items)


def _columns(own: Figures) -> Row:
    shown = (
        it for it in own.items if not it.part and (it.name in _COLUMNS or it.name not in STANDARD)
    )
    row: Row = {it.name: it.value for it in shown}
    if own.about == "quality":
        sqnr = own.get("sqnr_db")
        state = sqnr and (sqnr.state or ("not_measured" if sqnr.value is None else "ok"))
        row |= {"quality_reference": own.reference, "quality_state": state}
    elif own.about in ("speed", "memory", "placement"):
        row |= {key: it for key, it in own.conditions.items() if key in _COLUMNS}
    if own.about in ("speed", "memory"):
        row["simulated"] = own.simulated
    if own.about == "speed":
        row |= {
            "stage": own.stage,
            "noise": next(filter(None, (it.noise for it in own.main)), None),
        }
        if (it := own.get("speedup")) and it.value:
            row |= {"speedup_low": it.low, "speedup_high": it.high}
            row |= {"reference": it.reference, "verdict": speed_verdict(it)}
    return row


def sweep_table(report: Report) -> Result:
    """Every job has a row. Each speed-up is its own job's, whose models were timed in turns."""
    records = report.job_records()
    keys = swept_keys(records)
    rows: list[Row] = []
    for record in records:
        job = report.jobs.get(record.number)
        lines = (_run_rows(job) if job else []) or [dict.fromkeys(_COLUMNS)]
        decisions = {it.model: it.decision for it in candidates_of(job)} if job else {}
        alarms = [it for it in job.findings if it.severity != "info"] if job else []
        machine = job.manifest.environment if job else {}
        for line in lines:
            others = {it["model"] for it in lines} - {line["model"], None}
            rows.append(
                {
                    "job": record.number,
                    **{_KEY_PREFIX + key: record.settings.get(key) for key in keys},
                    "status": record.status,
                    "reason": record.reason,
                    **line,
                    "decision": decisions.get(line["model"]),
                    "findings": list(
                        dict.fromkeys(it.code for it in alarms if it.model not in others)
                    ),
                    "host": machine.get("host"),
                    "processor": machine.get("processor"),
                }
            )
    return Result(kind=SWEEP, summary={"keys": keys, "jobs": len(records)}, tables={SWEEP: rows})


def figure_grid(report: Report, brief: bool = False) -> Grid | None:
    """A condition that all rows share goes into the note, and an empty column is left out.

    `brief` is for one screen. It leaves out an example's placement, and figures that others repeat.
    """
    labels: dict[str, Column] = {}
    if report.is_sweep:
        table = sweep_table(report)
        rows, labels["job"] = table.tables[SWEEP], lambda row: str(row["job"])
        labels |= {
            f"{key.removeprefix('stages.')}=": _plain(_KEY_PREFIX + key)
            for key in table.summary["keys"]
        }
    elif not (rows := _run_rows(report)):
        return None

    def filled(columns: dict[str, Column]) -> dict[str, Column]:
        return {
            key: it for key, it in columns.items() if any(it(row) != NOT_MEASURED for row in rows)
        }

    labels |= filled({name: _plain(name) for name in ("status", "model")}) | _varying_conditions(
        rows
    )
    labels |= filled({"decision": _plain("decision")})
    figures, notes = filled(_figure_columns(report)), list(_notes(report, rows))
    if brief and "on disk" in figures:
        figures.pop("tensors", None)
    if brief and scores(report):  # a decision gives the interval that matters
        figures.pop("95% interval", None)
    if (
        brief
        and not report.is_sweep
        and any(it.items[0].example for it in figures_of(report, "placement")[:1])
    ):
        figures = {
            key: it for key, it in figures.items() if key not in ("partitions", "MACs accelerated")
        }
    else:
        notes += _by_job(report, _placement_note)
    remarks = filled({name: _plain(name) for name in ("findings", "reason")})
    columns = labels | figures | remarks
    cells = [[column(row) for column in columns.values()] for row in rows]
    return Grid(list(columns), cells, " ".join(notes), len(labels), len(remarks))


def _plain(name: str) -> Column:
    return lambda row: cell(name, row.get(name))


def _figure_columns(report: Report) -> dict[str, Column]:
    """A task's metrics stand with the standard ones of quality, and a user's other figures last."""

    def column(it: Measurement) -> Column:
        return lambda row: figure_text(row.get(it.name), it.unit)

    own = [
        it
        for run in report.runs.values()
        for each in figures_of(run)
        for it in each.main
        if it.name not in STANDARD
    ]
    return {
        "accuracy": _plain("accuracy"),
        **{it.name: column(it) for it in own if it.about == "quality"},
        "agreement": _plain("agreement"),
        "SQNR dB": _sqnr,
        "on disk": _plain("file_bytes"),
        "tensors": _plain("size_bytes"),
        "median ms": _plain("median_ms"),
        "speed-up": _speedup,
        "95% interval": lambda row: (
            f"{row['speedup_low']:.2f} to {row['speedup_high']:.2f}"
            if row["speedup_low"]
            else NOT_MEASURED
        ),
        "peak memory": lambda row: cell(
            "size_bytes", row["default_peak_bytes"] or row["peak_bytes"]
        ),
        "integer kernels": lambda row: (
            f"{row['integer_kernels'] or 0:.0f} of {row['quantized_layers']:.0f}"
            if row["quantized_layers"]
            else NOT_MEASURED
        ),
        "partitions": _plain("partitions"),
        "MACs accelerated": _plain("mac_share"),
        **{it.name: column(it) for it in own if it.about != "quality"},
    }


def _sqnr(row: Row) -> str:
    if row["model"] and row["model"] == row["quality_reference"]:
        return "reference"
    return cell(
        "sqnr_db",
        row["quality_state"]
        if row["quality_state"] in ("identical", "nonfinite")
        else row["sqnr_db"],
    )


def _speedup(row: Row) -> str:
    if row["simulated"] and row["median_ms"] is not None:
        return "simulated"
    if not row["speedup"]:
        return NOT_MEASURED
    return f"{cell('speedup', row['speedup'])} {row['reference']}" + " (noisy)" * bool(row["noise"])


def _values(rows: list[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows if row.get(name) is not None))


def _varying_conditions(rows: list[Row]) -> dict[str, Column]:
    by_model = [[row for row in rows if row["model"] == it] for it in _values(rows, "model")]
    # The first three mostly follow from the model.
    names = [
        it
        for it in ("stage", "runtime", "provider")
        if any(_values(own, it)[1:] for own in by_model)
    ]
    names += [it for it in ("host", "device", "batch_size", "threads") if _values(rows, it)[1:]]
    return {name.removesuffix("_size"): _plain(name) for name in names}


def _notes(report: Report, rows: list[Row]) -> Iterator[str]:
    yield from _by_job(report, _quality_note)
    timed, weighed = (
        [row for row in rows if row[it] is not None] for it in ("median_ms", "peak_bytes")
    )
    for subject, own in (("Time", timed), ("Memory", weighed)):
        batch, device, threads = (_values(own, it) for it in ("batch_size", "device", "threads"))
        where = [f"a batch of {it}" for it in batch if not batch[1:]] + [
            f"on {it}" for it in device if not device[1:]
        ]
        parts = [" ".join(where), *(counted(it, "thread") for it in threads if not threads[1:])]
        if any(parts):
            yield f"{subject}: {', '.join(filter(None, parts))}."
    if _values(timed, "job")[1:]:
        yield "A speed-up compares the models of one job. Do not compare the times of two jobs."
    if any(row["quantized_layers"] for row in rows):
        yield "Integer kernels: how many of the quantized layers run on integers."


def _by_job(report: Report, note_of: Callable[[Report], str | None]) -> Iterator[str]:
    """Where a sweep's jobs differ, each note names those that it holds for."""
    jobs: dict[str, list[str]] = {}
    for number, job in report.runs.items():
        if note := note_of(job):
            jobs.setdefault(note, []).append(str(number))
    for note, numbers in jobs.items():
        yield f"{note}." if len(jobs) == 1 else f"{note} (job {', '.join(numbers)})."


def _quality_note(report: Report) -> str | None:
    if (own := next(reversed(scores(report).values()), None)) is None:
        return None
    samples, device, output = (
        own.items[0].samples,
        own.conditions.get("device"),
        own.conditions.get("output"),
    )
    parts = [counted(samples, "sample") + f" on {device}" * bool(device) if samples else None]
    parts += [own.reference and f"against {own.reference}", output and f"of the output {output}"]
    parts += dict.fromkeys(it.note for it in own.main)
    gaps: dict[str, list[str]] = {}
    for it in own.items:
        if it.ranked is None and it.reason and not it.part:
            gaps.setdefault(it.reason, []).append(label(it.name))
    missing = (f"No {' or '.join(names)}: {reason}" for reason, names in gaps.items())
    return (
        ". ".join([f"Quality: {', '.join(filter(None, parts))}", *missing]) if any(parts) else None
    )


def _placement_note(report: Report) -> str | None:
    own = next((it for it in figures_of(report, "placement") if it.main), None)
    if own is None:
        return None
    example = ", as an example. Choose your chip with target=" * own.items[0].example
    return f"Partitions: an estimate for {own.where}{example}"
