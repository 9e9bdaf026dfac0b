"""The table of figures that every view starts with, as text: a run's, or a whole sweep's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.core.results import Row
from pipeline.report.formats import NOT_MEASURED, cell, counted
from pipeline.report.store.files import Report
from pipeline.report.views.figures import figures_of, is_example_target, scored_output, scores
from pipeline.report.views.sweep_table import KEY_PREFIX, TABLE, sweep_table

Column = Callable[[Row], str]


@dataclass(frozen=True)
class Grid:
    """A small table of text, with a line under it."""

    header: list[str]
    rows: list[list[str]]
    note: str = ""
    labels: int = 0  # how many columns, from the left, say what a row is about
    remarks: int = 0  # how many, from the right, hold free text


def figure_grid(report: Report, brief: bool = False) -> Grid | None:
    """A condition that all rows share goes into the note, and an empty column is left out.

    `brief` is for one screen. It leaves out an example's placement, and tensors beside files.
    """
    labels: dict[str, Column] = {}
    remarks: dict[str, Column] = {}
    if report.manifest.jobs is None:
        rows = [asdict(line) for line in figures_of(report)]
    else:
        table = sweep_table(report)
        rows = table.tables[TABLE]
        labels["job"] = lambda row: str(row["job"])
        for key in table.summary["keys"]:
            labels[f"{key.removeprefix('stages.')}="] = _plain(KEY_PREFIX + key)
        labels["status"] = _plain("status")
        remarks = _filled({name: _plain(name) for name in ("findings", "reason")}, rows)
    if not rows:
        return None
    labels |= _filled({"model": _plain("model")}, rows) | _varying_conditions(rows)
    labels |= _filled({"decision": lambda row: row.get("decision") or NOT_MEASURED}, rows)
    figures, notes = _filled(_FIGURES, rows), list(_notes(report, rows))
    left_out = ["tensors"] if brief and "on disk" in figures else []
    if brief and is_example_target(report):
        left_out += ["partitions", "MACs accelerated"]
    else:
        notes += _by_job(report, _placement_note)
    columns = labels | {name: it for name, it in figures.items() if name not in left_out} | remarks
    cells = [[column(row) for column in columns.values()] for row in rows]
    return Grid(list(columns), cells, " ".join(notes), len(labels), len(remarks))


def _plain(name: str) -> Column:
    return lambda row: cell(name, row[name])


def _filled(columns: dict[str, Column], rows: list[Row]) -> dict[str, Column]:
    return {
        name: column
        for name, column in columns.items()
        if any(column(row) != NOT_MEASURED for row in rows)
    }


def _values(rows: list[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows if row.get(name) is not None))


def _varying_conditions(rows: list[Row]) -> dict[str, Column]:
    shown = {}
    for name in ("stage", "runtime", "provider"):  # these mostly follow from the model
        models = _values(rows, "model")
        if any(len(_values([r for r in rows if r["model"] == m], name)) > 1 for m in models):
            shown[name] = _plain(name)
    for name in ("host", "device", "batch_size", "threads"):
        if len(_values(rows, name)) > 1:
            shown[name.removesuffix("_size")] = _plain(name)
    return shown


def _sqnr(row: Row) -> str:
    if row["quality_state"] is None:
        return NOT_MEASURED
    if row["model"] == row["quality_reference"]:
        return "reference"
    return cell("sqnr_db", row["sqnr_db"]) if row["quality_state"] == "ok" else row["quality_state"]


def _speedup(row: Row) -> str:
    if row["simulated"] and row["median_ms"] is not None:
        return "simulated"
    if not row["speedup"]:
        return NOT_MEASURED
    return f"{cell('speedup', row['speedup'])} {row['reference']}" + " (noisy)" * bool(row["noise"])


def _interval(row: Row) -> str:
    if row["simulated"] or row["speedup_low"] is None or row["speedup_high"] is None:
        return NOT_MEASURED
    return f"{row['speedup_low']:.2f} to {row['speedup_high']:.2f}"


def _kernels(row: Row) -> str:
    if not row["quantized_layers"]:
        return NOT_MEASURED
    return f"{row['integer_kernels']} of {row['quantized_layers']}"


_FIGURES: dict[str, Column] = {
    "accuracy": _plain("accuracy"),
    "agreement": _plain("agreement"),
    "SQNR dB": _sqnr,
    "on disk": _plain("file_bytes"),
    "tensors": _plain("size_bytes"),
    "median ms": _plain("median_ms"),
    "speed-up": _speedup,
    "95% interval": _interval,
    "peak memory": lambda row: cell("size_bytes", row["default_peak_bytes"] or row["peak_bytes"]),
    "integer kernels": _kernels,
    "partitions": _plain("partitions"),
    "MACs accelerated": _plain("mac_share"),
}


def _notes(report: Report, rows: list[Row]) -> Iterator[str]:
    yield from _by_job(report, _quality_note)
    timed = [row for row in rows if row["median_ms"] is not None]
    weighed = [row for row in rows if row["peak_bytes"] is not None]
    for subject, own in (("Time", timed), ("Memory", weighed)):
        if conditions := _shared_conditions(own):
            yield f"{subject}: {conditions}."
    if len(_values(timed, "job")) > 1:
        yield "A speed-up is within one job, whose models were timed in turns. Jobs were not."
    if any(row["quantized_layers"] for row in rows):
        yield "Integer kernels: of the quantized layers, so not of any that a recipe leaves float."


def _shared_conditions(rows: list[Row]) -> str:
    batch, device, threads = (_values(rows, name) for name in ("batch_size", "device", "threads"))
    where = [f"a batch of {batch[0]}"] if len(batch) == 1 else []
    where += [f"on {device[0]}"] if len(device) == 1 else []
    parts = [" ".join(where)]
    if len(threads) == 1:
        parts.append(counted(threads[0], "thread"))
    return ", ".join(filter(None, parts))


def _by_job(report: Report, note_of: Callable[[Report], str | None]) -> Iterator[str]:
    """Where a sweep's jobs differ, each note names those that it holds for."""
    jobs: dict[str, list[str]] = {}
    for number, job in (report.jobs or {0: report}).items():
        if note := note_of(job):
            jobs.setdefault(note, []).append(str(number))
    for note, numbers in jobs.items():
        yield f"{note}." if len(jobs) == 1 else f"{note} (job {', '.join(numbers)})."


def _quality_note(report: Report) -> str | None:
    row = next(iter(scores(report).values()), None)
    if row is None:
        return None
    samples = counted(row["samples"], "sample")
    output = f", of the output {path}" if (path := scored_output(report)) else ""
    note = f"Quality: {samples} on {row['device']}, against {row['reference']}{output}"
    if skipped := row.get("skipped_labels"):
        note += f". Accuracy leaves out {counted(skipped, 'skipped label')}"
    return note + f". No {row['reason'].replace('; ', '. No ')}" if row.get("reason") else note


def _placement_note(report: Report) -> str | None:
    target = next((line.target for line in figures_of(report) if line.target), None)
    if target and is_example_target(report):
        return f"Partitions: an estimate for {target}, as an example. Choose your chip with target="
    return f"Partitions: an estimate for {target}" if target else None
