"""The large figures at the top of the page, which are those of the featured model."""

from __future__ import annotations

from typing import NamedTuple

from pipeline.core.results import About
from pipeline.report.decisions import wording
from pipeline.report.decisions.candidates import evidence
from pipeline.report.decisions.figures import KIND_ABOUT, Figures, first
from pipeline.report.formats import cell, counted, figure_text, label, size
from pipeline.report.store.report import Report

Words = tuple[str, str, str]  # a tile's value, its unit and its note


class Tile(NamedTuple):
    label: str
    value: str | None  # None when it was not measured, and the note says why
    unit: str
    note: str


def tiles(report: Report, model: str) -> list[Tile]:
    """Empty if the run measured none of them. Placement is left out if no stage is for it."""
    quality, timing, placed = (first(report, it, model) for it in ("quality", "speed", "placement"))
    quality = evidence(report, model).quality or quality  # the scores that the decision is based on
    sizes = wording.sizes_of(report, model)
    made: list[tuple[str, About, Words | None]] = [
        ("Quality", "quality", _quality(quality) if quality else None),
        ("Speed", "speed", _speed(timing) if timing else None),
        ("Size", "quality", (size(sizes.own), sizes.kind, sizes.against) if sizes else None),
        ("Accelerator share", "placement", _placement(placed) if placed else None),
    ]
    if not placed and KIND_ABOUT["placement"] not in report.manifest.kinds.values():
        made.pop()
    if not any(words for _, _, words in made):
        return []
    return [
        Tile(title, *words) if words else Tile(title, None, "", _why_not(report, KIND_ABOUT[about]))
        for title, about, words in made
    ]


def _quality(own: Figures) -> Words:
    lead, *others = wording.headline_figures(own) or own.main
    notes = [f"against {lead.reference}"] if lead.relative else []
    notes += [", ".join(wording.figure_notes(lead))]
    notes += [f"{figure_text(it.ranked, it.unit)} {label(it.name)}" for it in others]
    notes += [f"but {loss}"] if (loss := wording.hidden_loss(own)) else []
    notes += [counted(lead.samples, "sample")] if lead.samples else []
    return figure_text(lead.ranked, lead.unit), label(lead.name), " · ".join(filter(None, notes))


def _speed(own: Figures) -> Words:
    median, where = cell("median_ms", own.value("median_ms")), own.conditions
    notes = [f"a batch of {where.get('batch_size')} on {where.get('device')}"]
    notes += [counted(where.get("threads", 0), "thread")]
    notes += ["a simulation in float, so this is not int8 speed"] * own.simulated
    is_noisy = any(it.noise for it in own.main[:1]) and not own.value("speedup")
    notes += ["the timing was noisy"] * is_noisy  # the words on a speed-up say so themselves
    if rate := own.value("decode_tokens_per_s") or own.value("prefill_tokens_per_s"):
        notes[:0] = wording.speed_words(own), f"context {where.get('context_length')}"
        return cell("", rate), "tokens a second", " · ".join(notes)
    if wording.shown_speed(own):
        speedup = cell("speedup", own.value("speedup"))
        return speedup, f"the speed of {own.reference}", f"{median} ms for {' · '.join(notes)}"
    return (
        median,
        "ms",
        " · ".join([wording.speed_words(own), *notes] if own.value("speedup") else notes),
    )


def _placement(own: Figures) -> Words:
    where = f"on {own.where} · an estimate" + ", for an example chip" * own.items[0].example
    partitions = counted(int(own.value("partitions") or 0), "partition")
    if (share := own.value("mac_share")) is None:
        return partitions, "", where
    return cell("mac_share", share), "of the MACs", f"{partitions} {where}"


def _why_not(report: Report, kind: str) -> str:
    for stage, record in report.manifest.stages.items():
        if record.kind == kind and not record.succeeded:
            return f"stage {stage} {'failed' if record.status == 'failed' else 'was skipped'}"
    if kind in report.manifest.stages_left.values():
        return f"the run has not reached its {kind} stage"
    return f"no {kind} stage lists this model"
