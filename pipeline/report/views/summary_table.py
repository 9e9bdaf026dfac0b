"""The table of figures that every view shows: for one run, or for a whole sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pipeline.core.measurements import RUN_CONDITIONS, STANDARD, conditions_text
from pipeline.core.results import Result, Row
from pipeline.report.decisions.candidates import candidates_of, is_simulation
from pipeline.report.decisions.choice import contenders
from pipeline.report.decisions.figures import (
    Figures,
    figures_of,
    first,
    in_leading_order,
    model_to_ship,
    scores,
    speed_verdict,
)
from pipeline.report.decisions.gates import lesser_figures
from pipeline.report.decisions.wording import headline_figures, interval_text
from pipeline.report.formats import NOT_MEASURED, Grid, cell, counted, figure_text, label
from pipeline.report.store.manifest import swept_keys
from pipeline.report.store.report import Report

SWEEP = "sweep"
# Keeps the column of a swept `device` or `model` apart from the figures' columns of those names.
_KEY_PREFIX = "sweep."
_COLUMNS = (
    *("model", "accuracy", "agreement", "sqnr_db", "quality_reference", "quality_state"),
    *("size_bytes", "file_bytes", "stage", "runtime", "provider", "device", "hardware"),
    *("batch_size", "threads", "simulated", "median_ms", "p90_ms", "fps", "reference", "speedup"),
    *("speedup_low", "speedup_high", "verdict", "noise", "peak_bytes", "default_peak_bytes"),
    *("integer_kernels", "quantized_layers", "target", "partitions", "mac_share", "task"),
)
_OF_GENERATION = (  # only a language model's rows have these
    *("context_length", "decode_tokens_per_s", "prefill_tokens_per_s", "prefill_speedup"),
    *("first_token_ms", "process_peak_bytes"),
)
_OF_THE_SCORE = ("low", "high", "reference_value", "drop", "drop_low", "drop_high")
_PEAKS = ("process_peak_bytes", "default_peak_bytes", "peak_bytes")
_INTERVALS = ("change (95%)", "(95%)")
Column = Callable[[Row], str]


def _run_rows(report: Report) -> list[Row]:
    """A row for each timing of each model. Peak memory joins the row with the same conditions."""
    groups = [it for it in figures_of(report) if it.main or it.about == "quality"]
    rows = []
    for model in dict.fromkeys([*scores(report), *(it.model for it in groups if _earns_a_row(it))]):
        own = [it for it in groups if it.model == model]
        shared: Row = {}
        for it in (it for it in own if it.about not in ("speed", "memory")):
            shared = _columns(it) | shared  # the first stage's figure wins
        lines = [_columns(it) for it in own if it.about == "speed"]
        for peak in (_columns(it) for it in own if it.about == "memory"):
            alike = [it for it in lines if all(it.get(k) == peak.get(k) for k in RUN_CONDITIONS)]
            for line in alike:
                line |= peak | line
            lines += [] if alike else [peak]
        rows += [dict.fromkeys(_COLUMNS) | shared | it | {"model": model} for it in lines or [{}]]
    return rows


def _earns_a_row(own: Figures) -> bool:
    """A model that was only made, or only compared layer by layer, gets no row."""
    if own.about == "other":
        return any(it.name not in STANDARD for it in own.items)
    return own.about != "size" and not (own.about == "kernels" and own.stage == own.model)


def _columns(own: Figures) -> Row:
    whole = (it for it in own.items if not it.part)
    known = _COLUMNS + _OF_GENERATION
    row: Row = {it.name: it.value for it in whole if it.name in known or it.name not in STANDARD}
    if own.about == "quality":
        sqnr = own.get("sqnr_db")
        state = sqnr and (sqnr.state or ("not_measured" if sqnr.value is None else "ok"))
        row |= {"quality_reference": own.reference, "quality_state": state, "task": own.task}
        if (lead := next(iter(headline_figures(own)), None)) and lead.name != "sqnr_db":
            row |= {"score": lead.name, "score_change": interval_text(lead) or None}
            row |= {f"score_{key}": getattr(lead, key) for key in _OF_THE_SCORE}
    elif own.about == "placement":
        row["target"] = own.conditions.get("target")
    elif own.about in ("speed", "memory"):
        row |= {key: it for key, it in own.conditions.items() if key in known}
        row["simulated"] = own.simulated
    if own.about == "speed":
        noises = (it.noise for it in own.main if it.name not in _OF_GENERATION)
        row |= {"stage": own.stage, "noise": next(filter(None, noises), None)}
        if (it := own.get("speedup")) and it.value:
            row |= {"speedup_low": it.low, "speedup_high": it.high}
            row |= {"reference": it.reference, "verdict": speed_verdict(it)}
        if (it := own.get("common_speedup")) and it.value:
            row |= {"common_speedup": it.value, "common_reference": it.reference}
    return row


def job_status(job: Report | None, status: str) -> str:
    """A job fails nothing when its device or runtime is absent, but it is not `ok` either."""
    is_absent = job and any(it.code == "device_absent" for it in job.findings)
    return "skipped" if is_absent and status == "ok" else status


def sweep_table(report: Report) -> Result:
    """Every job has at least one row. A speed-up compares two models of the same job."""
    records = report.job_records()
    keys = swept_keys(records)
    rows: list[Row] = []
    for record in records:
        job = report.jobs.get(record.number)
        lines = (_run_rows(job) if job else []) or [dict.fromkeys(_COLUMNS)]
        decisions = {it.model: it.decision for it in candidates_of(job)} if job else {}
        alarms = [it for it in job.findings if it.severity != "info"] if job else []
        machine = job.manifest.environment if job else {}
        head: Row = {_KEY_PREFIX + key: record.settings.get(key) for key in keys}
        head = {"job": record.number, **head, "status": record.status, "reason": record.reason}
        for line in lines:
            others = {it["model"] for it in lines} - {line["model"], None}
            codes = dict.fromkeys(it.code for it in alarms if it.model not in others)
            tail = {"decision": decisions.get(line["model"]), "findings": list(codes)}
            rows.append(head | line | tail | {it: machine.get(it) for it in ("host", "processor")})
    compared = [it for at in range(len(report.manifest.choices)) for it in contenders(report, at)]
    tables = {SWEEP: rows} | ({"runtimes": compared} if compared else {})
    return Result(kind=SWEEP, summary={"keys": keys, "jobs": len(records)}, tables=tables)


def _with_roles(report: Report, rows: list[Row], only_main: bool) -> list[Row]:
    """The candidates and the models that they are compared with come first. Others are labelled."""
    own = {it.model for it in candidates_of(report)}
    compared = (*figures_of(report, "quality"), *figures_of(report, "speed"))
    main = {*own, *(it.reference for it in compared if it.model in own)}
    main |= {it for it in report.results if report.is_given(it)}
    if not own:
        return rows
    later = [
        row | {"form": "simulation" if is_simulation(report, row["model"]) else "intermediate"}
        for row in rows
        if row["model"] not in main and not only_main
    ]
    return [*(row for row in rows if row["model"] in main), *later]


def figure_grid(report: Report, brief: bool = False, only_main: bool = False) -> Grid | None:
    """A condition that all rows share goes into the note, and an empty column is left out.

    `brief` leaves out placement on the example target, and figures that are shown elsewhere.
    `only_main` leaves out simulations and intermediate models.
    """
    table = sweep_table(report) if report.is_sweep else None
    rows = table.tables[SWEEP] if table else _with_roles(report, _run_rows(report), only_main)
    if not rows:
        return None
    for row in rows if table else ():
        row["status"] = job_status(job := report.jobs.get(row["job"]), row["status"])
        if job and row["status"] == "skipped":  # its own reason, without the stages' names
            own = (it for stage, it in job.manifest.stages.items() if stage in job.results)
            row["reason"] = next((it.reason for it in own if it.status == "skipped"), row["reason"])
    labels = _filled(_plain("job"), rows)
    for key in table.summary["keys"] if table else ():
        labels[f"{key.removeprefix('stages.')}="] = _column(_KEY_PREFIX + key)
    labels |= _filled(_plain("status", "model") | _varying(rows) | _plain("decision"), rows)
    if any("form" in row for row in rows):
        labels["made as"] = lambda row: row.get("form", "")
    figures, notes = _filled(_figure_columns(report), rows), list(_notes(report, rows))
    left_out = ["tensors"] * ("on disk" in figures) + ["95% interval"] * bool(scores(report))
    if not report.is_sweep and candidates_of(report) and brief:
        left_out += _INTERVALS  # they are shown with the decisions
    if brief and any(it.items[0].example for it in figures_of(report, "placement")[:1]):
        left_out += ["partitions", "MACs accelerated"]
    else:
        notes += _by_job(report, _placement_note)
    figures = {key: it for key, it in figures.items() if not (brief and key in left_out)}
    remarks = _filled(_plain("findings", "reason"), rows)
    columns = labels | figures | remarks
    cells = [[column(row) for column in columns.values()] for row in rows]
    details = {label(it) for run in report.runs.values() for it in lesser_figures(run)}
    return Grid(list(columns), cells, " ".join(notes), len(labels), len(remarks), details)


def _filled(columns: dict[str, Column], rows: list[Row]) -> dict[str, Column]:
    return {key: it for key, it in columns.items() if set(map(it, rows)) != {NOT_MEASURED}}


def _column(name: str, unit: str | None = None) -> Column:
    return lambda row: (
        cell(name, row.get(name)) if unit is None else figure_text(row.get(name), unit)
    )


def _plain(*names: str) -> dict[str, Column]:
    return {name.removesuffix("_size"): _column(name) for name in names}


def _figure_columns(report: Report) -> dict[str, Column]:
    """The task's score and its interval come first, and a user's other figures last."""
    groups = (it for run in report.runs.values() for it in figures_of(run))
    found = [it for group in groups for it in group.main]
    own = [it for it in found if it.name not in STANDARD]
    quality = in_leading_order(it for it in found if it.about == "quality" and it.name != "sqnr_db")
    columns = [(label(name), _column(name, it.unit)) for name, it in quality.items()]
    if lead := next(iter(quality.values()), None):

        def interval(row: Row) -> str:
            return cell("", row.get("score_change") if row.get("score") == lead.name else None)

        columns.insert(1, (_INTERVALS[lead.relative], interval))
    return {
        **dict(columns),
        "SQNR dB": _sqnr,
        "on disk": _column("file_bytes"),
        "tensors": _column("size_bytes"),
        "median ms": lambda it: cell("", None if "first_token_ms" in it else it["median_ms"]),
        "decode tokens/s": _column("decode_tokens_per_s"),
        "speed-up": _speedup,
        "95% interval": _pair("{:.2f} to {:.2f}", "speedup_low", "speedup_high"),
        "common speed-up": partial(_speedup, prefix="common_"),
        "prefill tokens/s": _column("prefill_tokens_per_s"),
        "first token ms": _column("first_token_ms"),
        "peak memory": lambda it: cell("peak_bytes", next(filter(None, map(it.get, _PEAKS)), None)),
        "integer kernels": _pair("{:.0f} of {:.0f}", "integer_kernels", "quantized_layers"),
        "partitions": _column("partitions"),
        "MACs accelerated": _column("mac_share"),
        **{it.name: _column(it.name, it.unit) for it in own if it.about != "quality"},
    }


def _pair(form: str, one: str, two: str) -> Column:
    return lambda row: form.format(row[one] or 0, row[two]) if row[two] else NOT_MEASURED


def _sqnr(row: Row) -> str:
    if row["model"] and row["model"] == row["quality_reference"]:
        return "reference"
    is_infinite = row["quality_state"] in ("identical", "nonfinite")
    return row["quality_state"] if is_infinite else cell("sqnr_db", row["sqnr_db"])


def _speedup(row: Row, prefix: str = "") -> str:
    if row["simulated"] and row["median_ms"] is not None and not prefix:
        return "simulated"
    if not (ratio := row.get(f"{prefix}speedup")):
        return NOT_MEASURED
    return f"{cell('speedup', ratio)} {row[f'{prefix}reference']}" + " (noisy)" * bool(row["noise"])


def _values(rows: list[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows if row.get(name) is not None))


def _varying(rows: list[Row]) -> dict[str, Column]:
    """A column for each condition that differs. Stage, runtime and provider only count where
    they differ for one model."""
    by_model = [[row for row in rows if row["model"] == it] for it in _values(rows, "model")]
    names = [
        it for own in by_model for it in ("stage", "runtime", "provider") if _values(own, it)[1:]
    ]
    names += ["runtime"] * any(row.get("common_speedup") for row in rows)
    names += [it for it in ("host", *RUN_CONDITIONS[1:]) if _values(rows, it)[1:]]
    return _plain(*names)


def _notes(report: Report, rows: list[Row]) -> Iterator[str]:
    yield from _by_job(report, _quality_note)
    timed = [row for row in rows if row["median_ms"] is not None]
    for subject, own in (("Time", timed), ("Memory", [it for it in rows if it["peak_bytes"]])):
        each = {name: _values(own, name) for name in RUN_CONDITIONS}
        if text := conditions_text({name: it[0] for name, it in each.items() if len(it) == 1}):
            yield f"{subject}: {text}."
    if timed and any(run.of_kind("quantize") for run in report.runs.values()):
        yield "Part of a speed-up can come from simplifying the float graph."
    if _values(timed, "job")[1:]:
        yield "A speed-up compares the models of one job. Do not compare the times of two jobs."
    if any(row["quantized_layers"] for row in rows):
        yield "Integer kernels: how many of the quantized layers compute in integers."


def _by_job(report: Report, note_of: Callable[[Report], str | None]) -> Iterator[str]:
    """Where a sweep's jobs have different notes, each note names its jobs."""
    jobs: dict[str, list[str]] = {}
    for number, job in report.runs.items():
        if note := note_of(job):
            jobs.setdefault(note, []).append(str(number))
    for note, numbers in jobs.items():
        yield f"{note}." if len(jobs) == 1 else f"{note} (job {', '.join(numbers)})."


def _quality_note(report: Report) -> str | None:
    last = next(reversed(scores(report).values()), None)
    if (own := last or first(report, "quality", model_to_ship(report))) is None:
        return None
    samples = own.items[0].samples
    device, output = map(own.conditions.get, ("device", "output"))
    parts = [counted(samples, "sample") + f" on {device}" * bool(device) if samples else None]
    parts += [own.reference and f"against {own.reference}", output and f"of the output {output}"]
    parts += dict.fromkeys(it.note for it in own.main)
    gaps: dict[str, list[str]] = {}
    for it in own.items:
        if it.reason and not it.part and (it.ranked is None or it.drop is None):
            gaps.setdefault(it.reason, []).append(
                "change in " * (it.ranked is not None) + label(it.name)
            )
    missing = (f". No {_either(names)}: {reason}" for reason, names in gaps.items())
    return f"Quality: {', '.join(filter(None, parts))}{''.join(missing)}" if any(parts) else None


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _placement_note(report: Report) -> str | None:
    own = next((it for it in figures_of(report, "placement") if it.main), None)
    if own is None:
        return None
    example = ", as an example. Choose your chip with target=" * own.items[0].example
    return f"Partitions: {'an estimate ' * own.items[0].estimated}for {own.where}{example}"
