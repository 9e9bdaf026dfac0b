"""What profiling, sensitivity and tuning found, as small tables that follow the models' figures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pipeline.core.results import NO_LAYER, Result, Row
from pipeline.report.decisions.figures import in_leading_order, scores
from pipeline.report.decisions.gates import lesser_figures
from pipeline.report.formats import (
    NOT_MEASURED,
    Grid,
    cell,
    counted,
    figure_text,
    group_name,
    label,
    model_label,
)
from pipeline.report.store.report import STAGES_FOLDER, Report

_ROLES = {"integer": "integer", "float": "float", "conversion": "conversions", "other": "other"}
_HEADINGS = {
    "sqnr_db": "SQNR dB",
    "median_ms": "median ms",
    "speedup": "speed-up",
    "on_frontier": "frontier",
}
_NO_FIGURES = (
    "model",
    "trial",
    "changes",
    "chosen",
    "size_bytes",
    "file_bytes",
    "speedup_low",
    "speedup_high",
)


@dataclass
class Breakdown:
    title: str
    grid: Grid
    files: list[str] = field(default_factory=list)  # in the stage's folder
    brief: str | None = None  # one line that the terminal may show in place of the table
    stage: str = ""
    menu: str = ""  # its short name in the page's menu


def breakdowns(report: Report) -> list[Breakdown]:
    found = []
    for stage, result in report.results.items():
        menu, table, make = _BREAKDOWNS.get(result.kind, ("", "", None))
        if make and result.tables.get(table):
            part, folder = make(result, report), report.folder / STAGES_FOLDER / stage
            # A stage's `folder` option may have sent its files elsewhere.
            part.stage, part.files = stage, [it for it in part.files if (folder / it).is_file()]
            found.append(replace(part, menu=menu))
    return found


def _time(result: Result, report: Report) -> Breakdown:
    rows = [
        [
            model_label(row),
            *(cell("share", row[f"{role}_share"]) for role in _ROLES),
            _costliest([own for own in result.tables["layers"] if own["model"] == row["model"]]),
        ]
        for row in result.tables["totals"]
    ]
    note = f"Each model's time by kind of kernel, profiled with {_setting(result)}."
    gaps = (
        it for it in result.tables.get("not_measured", []) if it["figure"] in ("role", "device_ms")
    )
    note += "".join(f" {it['model']}: {it['reason']}." for it in gaps)
    grid = Grid(["model", *_ROLES.values(), "costliest layer"], rows, note, labels=1)
    # In a run that measures quality, one line about time by layer is enough.
    brief = (
        f"The slowest layer of {rows[-1][0]}: {rows[-1][-1]} of its time."
        if scores(report)
        else None
    )
    return Breakdown(
        "Where the time goes", grid, [it["file"] for it in result.tables.get("files", [])], brief
    )


def _costliest(layers: Sequence[Row]) -> str:
    named = (row for row in layers if row["layer"] != NO_LAYER)
    if (row := max(named, key=lambda row: row["self_ms"], default=None)) is None:
        return NOT_MEASURED
    return (
        f"{group_name(row['covers'] or [row['layer']], row['call'])}, {cell('share', row['share'])}"
    )


def _module(result: Result, report: Report) -> Breakdown:
    growth = {row["model"]: row for row in result.tables.get("growth", [])}
    spans = {
        "length": "sequence_length",
        "median ms": "median_ms",
        "activations": "activation_bytes",
    }
    powers = ["time exponent", "memory exponent"] if growth else []
    rows = []
    for model, sample in {row["model"]: row for row in result.tables["lengths"]}.items():
        own = [
            it
            for it in result.tables["lengths"]
            if it["model"] == model and it["median_ms"] is not None
        ]
        ends = own[:1] + own[1:][-1:]
        fitted = (growth.get(model, {}).get(name.replace(" ", "_")) for name in powers)
        rows.append(
            [
                model_label(sample),
                *(
                    " to ".join(cell(it, row[it]) for row in ends) or NOT_MEASURED
                    for it in spans.values()
                ),
                *(NOT_MEASURED if power is None else f"{power:.2f}" for power in fitted),
            ]
        )
    note = f"Measured on {_setting(result)}."
    note += " An exponent of 1 is linear in the length, and 2 quadratic." * bool(growth)
    return Breakdown(
        f"{result.summary['module']} alone", Grid(["model", *spans, *powers], rows, note, labels=1)
    )


def _setting(result: Result) -> str:
    return (
        f"a batch of {result.summary['batch_size']}, {counted(result.summary['threads'], 'thread')}"
    )


def _worst_by_kl(result: Result) -> Breakdown:
    models, columns = result.summary["models"], ("bits", "kl", "predicted_kl", "error_share")
    worst = [it for it in result.tables["layers"] if it.get("kl") is not None]
    advised = {(it["model"], it["layer"]) for it in result.tables["advice"]}
    worst = [it for it in worst if (it["model"], it["layer"]) in advised]
    rows = [
        [it["layer"] + f" [{it['model']}]" * (len(models) > 1), *(cell(n, it[n]) for n in columns)]
        for it in worst
    ]
    note = "KL alone is the model's KL divergence with only that layer quantized." + "".join(
        f" The estimates for {model} add up to {cell('kl', it['predicted_kl'])}, and its measured "
        f"KL is {cell('kl', it['kl'])}, on {counted(it['layer_samples'], 'sample')}."
        for model, it in models.items()
        if it.get("predicted_kl")
    )
    grid = Grid(["layer", "bits", "KL alone", "estimate", "share of all"], rows, note, labels=1)
    named = ", ".join(f"{row[0]} ({row[2]})" for row in rows[:3])
    return Breakdown("Most sensitive layers", grid, brief=f"Highest KL alone: {named}.")


def _advice(result: Result, report: Report) -> Breakdown:
    if any(row.get("kl") for row in result.tables["advice"]):
        return _worst_by_kl(result)
    advice, several = result.tables["advice"], len(result.summary["models"]) > 1
    rows = [
        [
            group_name(row["covers"], row["call"]) + f" [{row['model']}]" * several,
            row["cause"].replace("_", " "),
            *(
                cell(name, row.get(f"balanced_{name}", row[name]))
                for name in ("sqnr_db", "gain_db")
            ),
            row["override_text"] or row.get("remedy") or NOT_MEASURED,
        ]
        for row in advice
    ]
    note = "Alone is the SQNR of the model's output with only that layer quantized. "
    is_estimate = any(row.get("gain_is_estimate") for row in advice)
    note += (
        f"Gain is the {'estimated ' * is_estimate}rise in SQNR from the override, in simulation."
    )
    model, samples = advice[-1]["model"], result.summary["samples"]
    used = result.summary["models"][model].get("layer_samples", samples)
    basis = f" Estimated from {used} of the {samples} samples." * (used < samples)
    note += basis
    grid = Grid(
        ["layer", "cause", "alone dB", "gain dB", "override"], rows, note, labels=2, remarks=1
    )
    worst = [
        f"{row['covers'][0]} ({texts[2]} dB alone)"
        for row, texts in zip(advice, rows, strict=True)
        if row["model"] == model and texts[2] != NOT_MEASURED
    ]
    is_sound = worst and all(it.severity == "info" for it in result.findings)
    brief = f"Most of {model}'s error comes from {', '.join(worst[:2])}.{basis}"
    return Breakdown("Most sensitive layers", grid, brief=brief if is_sound else None)


def _frontier(result: Result, report: Report) -> Breakdown:
    points, summary = result.tables["frontier"], result.summary
    units = {it.name: it.unit for it in result.measurements}

    def text(row: Row, name: str) -> str:
        value = row.get(name)
        return figure_text(value, units[name], False) if name in units else cell(name, value)

    leading = in_leading_order(it for it in result.measurements if it.about == "quality")
    names = [
        it
        for it in dict.fromkeys([*leading, *points[0]])
        if it not in _NO_FIGURES and any(p.get(it) is not None for p in points)
    ]
    rows = [
        [
            it["trial"] + " (chosen)" * it["chosen"],
            *(text(it, name) for name in names),
            it["changes"],
        ]
        for it in points
    ]
    note = f"Measured on {summary['samples']['holdout']} samples that the search never saw."
    goals = (
        f"{it['goal']} {it['wanted']} {'met' if it['met'] else 'MISSED'}"
        for it in result.tables["goals"]
    )
    note += f" Goals: {', '.join(goals)}." * bool(result.tables["goals"])
    if noise := summary.get("noise"):
        note += f" The times are too noisy to quote: {noise}."
    grid = Grid(
        ["trial", *(_HEADINGS.get(it) or label(it) for it in names), "changes"],
        rows,
        note,
        labels=1,
        remarks=1,
        details=[*map(label, lesser_figures(report))],
    )
    return Breakdown("Tuning", grid, [summary["file"], summary["recipe_file"]])


# For each kind of result: its name in the menu, the table that it needs, and what builds it.
_BREAKDOWNS: dict[str, tuple[str, str, Callable[[Result, Report], Breakdown] | None]] = {
    "profile_ops": ("Time", "totals", _time),
    "profile_module": ("Module", "lengths", _module),
    "sensitivity": ("Sensitivity", "advice", _advice),
    "tune": ("Tuning", "frontier", _frontier),
}
