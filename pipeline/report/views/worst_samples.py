"""Lists the samples on which a model is furthest from its reference, with any stored content."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.results import Result, Row, ShownSample
from pipeline.report.decisions.candidates import featured
from pipeline.report.formats import NOT_MEASURED, Grid, cell, label
from pipeline.report.store import atomic
from pipeline.report.store.report import Report

TABLE = "worst_samples"
_NAMES = ("model", "reference", "index", "file")
_HEADINGS = {"sqnr_db": "SQNR dB"}


@dataclass(frozen=True)
class Card:
    title: str
    figures: str
    sample: ShownSample
    files: list[str]  # the file of each panel's picture, in the stage's folder


@dataclass(frozen=True)
class Worst:
    stage: str
    model: str
    grid: Grid
    cards: list[Card]


def worst_samples(report: Report) -> list[Worst]:
    """The samples whose content was stored, or else a plain list for the report's main model."""
    found = [
        _worst(stage, result, result.shown_samples[0].model)
        for stage, result in report.results.items()
        if result.shown_samples
    ]
    model = featured(report) or ""
    listing = (it for it in report.of_kind("evaluate").items() if _rows(it[1], model))
    return found or [_worst(stage, result, model) for stage, result in listing][:1]


def privacy_notice(report: Report) -> str | None:
    if not any(it.shown_samples for run in report.runs.values() for it in run.results.values()):
        return None
    return (
        "This report holds samples of your data (show_samples), so take care who you share it with."
    )


def write_pictures(folder: Path, result: Result) -> None:
    """Save the pictures as files, since GitHub shows no picture embedded in report.md."""
    for number, sample in enumerate(result.shown_samples):
        for name, panel in zip(_files(number, sample), sample.panels, strict=True):
            if panel.picture:
                atomic.write_bytes(folder / name, base64.b64decode(panel.picture))


def _files(number: int, sample: ShownSample) -> list[str]:
    return [f"sample-{number + 1}-{place + 1}.jpg" for place in range(len(sample.panels))]


def _rows(result: Result, model: str) -> list[Row]:
    rows = (it for it in result.tables.get(TABLE, ()) if it["model"] == model)
    return list({it["index"]: it for it in rows}.values())  # a model may be listed twice


def _worst(stage: str, result: Result, model: str) -> Worst:
    rows = _rows(result, model)
    filled = dict.fromkeys(key for row in rows for key, it in row.items() if it is not None)
    labels = [it for it in ("index", "file") if it in filled]
    figures = {
        it: _HEADINGS.get(it) or label(it).replace("_", " ") for it in filled if it not in _NAMES
    }
    texts = {
        row["index"]: {it: cell(it, row.get(it)) for it in (*labels, *figures)}
        | {"index": str(row["index"])}
        for row in rows
    }
    cards = []
    for number, sample in enumerate(result.shown_samples):
        own = texts.get(sample.index, {})
        said = (f"{figures[it]}: {own[it]}" for it in own if it in figures)
        title = f"sample {sample.index}" + f": {own.get('file')}" * ("file" in own)
        words = " · ".join(it for it in said if not it.endswith(NOT_MEASURED))
        cards.append(Card(title, words, sample, _files(number, sample)))
    note = "The worst come first. `show_samples=true` puts their content in the report."
    cells = [list(it.values()) for it in texts.values()]
    return Worst(stage, model, Grid([*labels, *figures.values()], cells, note, len(labels)), cards)
