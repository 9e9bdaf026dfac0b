"""The four figures at the top of the page, all of the model to ship."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.report.figures import Figures, figures_of, points_gained, scores, worse_output
from pipeline.report.formats import cell, counted, size
from pipeline.report.store import Report

_NOTABLE_RATIO = 1.05


@dataclass(frozen=True)
class Tile:
    label: str
    value: str | None  # None when it was not measured, and the note says why
    unit: str = ""
    note: str = ""


def tiles(report: Report, model: str) -> list[Tile]:
    """None at all where the run has none of the four."""
    lines = [line for line in figures_of(report) if line.model == model] or [Figures(model)]
    made = (
        ("Quality", "evaluate", _quality(report, model)),
        ("Speed", "latency", _speed(lines)),
        ("Size", "evaluate", _size(report, lines[0])),
        ("Accelerator share", "deploy_device", _placement(lines[0])),
    )
    if not any(words for _, _, words in made):
        return []
    return [
        Tile(label, *words) if words else Tile(label, None, note=_why_not(report, kind))
        for label, kind, words in made
    ]


def _quality(report: Report, model: str) -> tuple[str, str, str] | None:
    scored = scores(report)
    if (row := scored.get(model)) is None:
        return None
    reference = scored[row["reference"]]
    against = f"against {reference['model']}"
    notes = [f"{cell('sqnr_db', row['sqnr_db'])} dB SQNR"] if row["sqnr_db"] is not None else []
    worse, samples = worse_output(report, model), counted(row["samples"], "sample")
    notes.append(f"but {worse} · {samples}" if worse else samples)
    if row["accuracy"] is not None:
        if (points := points_gained(row, reference)) is not None:
            notes.insert(0, f"{points:+.1f} points {against}")
        return cell("accuracy", row["accuracy"]), "accuracy", " · ".join(notes)
    if row is reference:
        return None
    if row["agreement"] is not None:
        notes.insert(0, f"with {reference['model']}'s predictions")
        return cell("agreement", row["agreement"]), "agreement", " · ".join(notes)
    if row["sqnr_db"] is not None:
        return cell("sqnr_db", row["sqnr_db"]), "dB SQNR", f"{against} · {notes[-1]}"
    return row["state"].replace("_", " "), "", f"{against} · {notes[-1]}"


def _speed(lines: list[Figures]) -> tuple[str, str, str] | None:
    line = next((line for line in lines if line.median_ms is not None), None)
    if line is None:
        return None
    median = cell("median_ms", line.median_ms)
    notes = [f"a batch of {line.batch_size} on {line.device}", counted(line.threads or 0, "thread")]
    notes += ["simulated in float, so not int8 speed"] * bool(line.simulated)
    notes += ["too noisy to quote"] * bool(line.noise)
    if line.simulated or not line.speedup:
        return median, "ms", " · ".join(notes)
    notes += ["no clear difference"] * (line.verdict == "same")
    note = f"{median} ms for {' · '.join(notes)}"
    return cell("speedup", line.speedup), f"the speed of {line.reference}", note


def _size(report: Report, line: Figures) -> tuple[str, str, str] | None:
    if line.size_bytes is None:
        return None
    other = scores(report).get(line.quality_reference or "")
    if not other or other["model"] == line.model or not (other["size_bytes"] and line.size_bytes):
        return size(line.size_bytes), "", "its stored tensors"
    ratio = other["size_bytes"] / line.size_bytes
    if max(ratio, 1 / ratio) < _NOTABLE_RATIO:
        change = "much the same as"
    else:
        change = f"{ratio:.1f}× smaller than" if ratio > 1 else f"{1 / ratio:.1f}× larger than"
    return size(line.size_bytes), "", f"{change} {other['model']} ({size(other['size_bytes'])})"


def _placement(line: Figures) -> tuple[str, str, str] | None:
    if line.partitions is None:
        return None
    where = f"on {line.target} · an estimate"
    if line.mac_share is None:
        return counted(line.partitions, "partition"), "", where
    note = f"{counted(line.partitions, 'partition')} {where}"
    return cell("mac_share", line.mac_share), "of the MACs", note


def _why_not(report: Report, kind: str) -> str:
    for stage_id, record in report.manifest.stages.items():
        if record.kind == kind and record.status in ("failed", "skipped"):
            return f"stage {stage_id} {'failed' if record.status == 'failed' else 'was skipped'}"
    if kind in report.manifest.stages_left.values():
        return f"the run has not come to its {kind} stage"
    return f"no {kind} stage lists this model"
