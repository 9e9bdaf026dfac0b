"""The page that lists every experiment's versions under an output root."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from pipeline.report.diff.settings import HOUSEKEEPING
from pipeline.report.diff.wording import change_text, value_text
from pipeline.report.formats import NOT_MEASURED, printable
from pipeline.report.index import trends
from pipeline.report.index.headlines import Headline, Shelf
from pipeline.report.index.trends import FIGURES, Version
from pipeline.report.store import atomic
from pipeline.report.store import files as store
from pipeline.report.store.atomic import remove_partial_files
from pipeline.report.views.templating import render

_ATTEMPTS = 20
_STALE_SECONDS = 3600.0
_OPEN_VERSIONS = 10  # the older ones are folded away
_WORDS = {"regression": "worse", "worse": "worse", "better": "better"}
_MEANINGS = {
    "accuracy": "The share of samples whose top class is the label",
    "agreement": "The share of samples whose top class is the reference's",
    "sqnr_db": "The reference's output over the error in this one. Higher is closer",
    "speedup": "How many times as fast as the first model timed with the same runtime",
    "file_bytes": "The model's file, with its side files",
    "size_bytes": "Its stored tensors alone",
    "partitions": "Pieces of the graph that the accelerator runs in one go",
}


@dataclass(frozen=True)
class Cell:
    text: str
    change: str = ""
    word: str = ""  # better or worse, where the change is beyond the tolerance
    hint: str = ""


@dataclass
class Entry:
    """A row: a version, or one job of a sweep."""

    name: str
    link: str | None
    headline: Headline
    overrides: str
    cells: dict[str, Cell]
    jobs: list[Entry] = field(default_factory=list)


@dataclass
class Experiment:
    name: str
    entries: list[Entry]  # newest first
    figures: list[str]  # those that any version has
    latest: Entry | None  # the newest complete run with figures
    lines: dict[str, trends.Line | None]


def write_index(root: Path, afresh: bool = False) -> None:
    """`afresh` reads every report again, where otherwise only those that changed are.

    It takes no lock, for a killed run to hold or a network file system to lack.
    """
    remove_partial_files(root, _STALE_SECONDS)
    shelf = Shelf(root, afresh)
    stamps = shelf.stamps()
    for _ in range(_ATTEMPTS):
        fields = {
            "experiments": _experiments(shelf.headlines(stamps)),
            "names": FIGURES,
            "meanings": _MEANINGS,
            "open_versions": _OPEN_VERSIONS,
            "value_text": value_text,
            "printable": printable,
        }
        atomic.write_text(root / "index.html", render("index.html", fields))
        # A run that ended meanwhile may have written its index first, which this one replaced.
        before, stamps = stamps, shelf.stamps()
        if before == stamps:
            break
    shelf.remember()


def _experiments(headlines: dict[str, Headline]) -> list[Experiment]:
    """The one that ran last comes first."""
    grouped: dict[str, list[Version]] = {}
    for path, headline in headlines.items():
        name, _, version = path.rpartition("/")
        grouped.setdefault(name, []).append((version, headline))
    order = sorted(
        grouped, key=lambda name: max(it.started for _, it in grouped[name]), reverse=True
    )
    return [_experiment(name, grouped[name]) for name in order]


def _experiment(name: str, versions: list[Version]) -> Experiment:
    entries: list[Entry] = []
    jobs_so_far: dict[str, list[Version]] = {}  # a job follows those with the same overrides
    for position, (version, headline) in enumerate(versions):
        folder = f"{quote(name, errors='surrogateescape')}/{version}"
        entry = _entry(version, folder, headline, versions[:position])
        for number, job in headline.jobs.items():
            own = [item for item in job.overrides if item not in headline.overrides]
            earlier = jobs_so_far.setdefault(" ".join(own), [])
            place = f"{folder}/{store.JOBS_FOLDER}/{number}"
            entry.jobs.append(_entry(f"job {number}", place, job, earlier))
            entry.jobs[-1].overrides = " ".join(own)
            earlier.append((f"{version}, job {number}", job))
        entries.append(entry)
    rows = [row for entry in entries for row in (entry, *entry.jobs)]
    figures = [it for it in FIGURES if any(row.cells[it].text != NOT_MEASURED for row in rows)]
    complete = [at for at, (_, it) in enumerate(versions) if it.status == "ok" and it.model]
    lines = {it: trends.line(it, versions[: complete[-1] + 1]) for it in figures if complete}
    latest = entries[complete[-1]] if complete else None
    return Experiment(name, entries[::-1], figures, latest, lines)


def _entry(name: str, folder: str, headline: Headline, earlier: Sequence[Version]) -> Entry:
    said = (
        item
        for item in headline.overrides
        if item.lstrip("+").partition("=")[0] not in (*HOUSEKEEPING, "experiment")
    )
    cells = {figure: _cell(figure, headline, earlier) for figure in FIGURES}
    link = f"{folder}/index.html" if headline.has_page else None
    return Entry(name, link, headline, " ".join(said), cells)


def _cell(figure: str, headline: Headline, earlier: Sequence[Version]) -> Cell:
    text, hints = trends.text_of(figure, headline), []
    if figure == "speedup" and (timing := headline.timing) and timing.speedup:
        hints += [f"Against {timing.reference}: {timing.where}."]
        hints += [f"Noisy: {timing.speedup_noise}."] * bool(timing.speedup_noise)
    if figure == "partitions" and headline.placement:
        hints += [f"An estimate for {headline.placement.target}."]
    step = trends.step(figure, headline, earlier)
    if step is None or step.move.verdict == "not_comparable":
        return Cell(text, hint=" ".join(hints))
    change = change_text(step.move)
    is_nil = step.move.old == step.move.new or (change and not set(change) & set("123456789"))
    hints += [f"It was {value_text(figure, step.move.old)} in {step.since}."]
    word = _WORDS.get(step.move.verdict, "")
    return Cell(text, "=" if is_nil else change.replace("-", "−"), word, " ".join(hints))
