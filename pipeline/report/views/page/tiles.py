"""The four figures at the top of the page, all of the model to ship."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.report.decisions import gains
from pipeline.report.decisions.quality import accuracy_notes
from pipeline.report.formats import cell, counted, size
from pipeline.report.store.files import Report
from pipeline.report.views.figures import (
    Figures,
    figures_of,
    is_example_target,
    scores,
    worse_output,
)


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
        ("Speed", "latency", _speed(report, model, lines)),
        ("Size", "evaluate", _size(report, model)),
        ("Accelerator share", "deploy_device", _placement(lines[0], is_example_target(report))),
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
        notes[:0] = filter(None, [", ".join(accuracy_notes(row))])
        return cell("accuracy", row["accuracy"]), "accuracy", " · ".join(notes)
    if row is reference:
        return None
    if row["agreement"] is not None:
        notes.insert(0, f"with {reference['model']}'s predictions")
        return cell("agreement", row["agreement"]), "agreement", " · ".join(notes)
    if row["sqnr_db"] is not None:
        return cell("sqnr_db", row["sqnr_db"]), "dB SQNR", f"{against} · {notes[-1]}"
    return row["state"].replace("_", " "), "", f"{against} · {notes[-1]}"


def _speed(report: Report, model: str, lines: list[Figures]) -> tuple[str, str, str] | None:
    line = next((line for line in lines if line.median_ms is not None), None)
    if line is None:
        return None
    median = cell("median_ms", line.median_ms)
    notes = [f"a batch of {line.batch_size} on {line.device}", counted(line.threads or 0, "thread")]
    notes += ["simulated in float, so not int8 speed"] * bool(line.simulated)
    notes += ["too noisy to quote"] * bool(line.noise)
    timing = gains.first_timing(report, model)
    if line.simulated or timing is None or not timing.speedup:
        return median, "ms", " · ".join(notes)
    if not timing.differs:
        return median, "ms", " · ".join([timing.in_words, *notes])
    note = f"{cell('median_ms', timing.median_ms)} ms for {' · '.join(notes)}"
    return cell("speedup", timing.speedup), f"the speed of {timing.reference}", note


def _size(report: Report, model: str) -> tuple[str, str, str] | None:
    if (sizes := gains.sizes_of(report, model)) is None:
        return None
    return size(sizes.own), "on disk" if sizes.on_disk else "of tensors", sizes.against


def _placement(line: Figures, is_example: bool) -> tuple[str, str, str] | None:
    if line.partitions is None:
        return None
    where = f"on {line.target} · an estimate" + ", and only an example" * is_example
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
