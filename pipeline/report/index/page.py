"""The page that lists every experiment's versions under an output root."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from pipeline.report.decisions.wording import figure_notes, headline_figures, interval_text
from pipeline.report.diff.settings import HOUSEKEEPING
from pipeline.report.diff.wording import change_text
from pipeline.report.formats import figure_text, printable
from pipeline.report.index import trends
from pipeline.report.index.headlines import Headline, read_headlines, stamps_under
from pipeline.report.index.trends import Version
from pipeline.report.store import atomic
from pipeline.report.store.report import JOBS_FOLDER
from pipeline.report.views.column_help import meaning_of
from pipeline.report.views.templating import render

_ATTEMPTS = 20
_STALE_SECONDS = 3600.0
_OPEN_VERSIONS = 10  # the older ones are folded away
_WORDS = {"regression": "worse", "worse": "worse", "better": "better"}


@dataclass(frozen=True)
class Cell:
    text: str
    change: str = ""
    word: str = ""  # better or worse, where the change is beyond the tolerance
    hint: str = ""
    interval: str = ""  # only the run's first figure has one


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
    figures: dict[str, str]  # the heading of each figure that any version has
    latest: Entry | None  # the newest complete run with figures
    lines: dict[str, trends.Line | None]


def write_index(root: Path, afresh: bool = False) -> None:
    """Writes index.html. It reads only the reports that changed, or all of them with `afresh`.

    It takes no lock, since a killed run could leave one behind and network drives may have none.
    """
    atomic.remove_partial_files(root, _STALE_SECONDS)
    stamps = stamps_under(root)
    for _ in range(_ATTEMPTS):
        grouped: dict[str, list[Version]] = {}
        for path, headline in read_headlines(root, stamps, afresh, remember=True).items():
            name, _, version = path.rpartition("/")
            grouped.setdefault(name, []).append((version, headline))
        order = sorted(
            grouped, key=lambda name: max(it.started for _, it in grouped[name]), reverse=True
        )
        fields = {
            "experiments": [_experiment(name, grouped[name]) for name in order],
            "open_versions": _OPEN_VERSIONS,
            "meaning_of": meaning_of,
            "printable": printable,
        }
        atomic.write_text(root / "index.html", render("index.html", fields))
        # If another run ended meanwhile, this may have overwritten its newer index, so repeat.
        before, stamps = stamps, stamps_under(root)
        if before == stamps:
            break


def has_our_index(root: Path) -> bool:
    """Whether the folder's index.html is ours, and not a page of the user's."""
    page = root / "index.html"
    return page.is_file() and "<title>Reports · quantscope<".encode() in page.read_bytes()


def _experiment(name: str, versions: list[Version]) -> Experiment:
    figures = trends.figure_names(run for _, it in versions for run in (it, *it.jobs.values()))

    def entry(
        title: str, folder: str, run: Headline, overrides: list[str], earlier: Sequence[Version]
    ) -> Entry:
        said = (
            it
            for it in overrides
            if it.lstrip("+").partition("=")[0] not in (*HOUSEKEEPING, "experiment")
        )
        cells = {figure: _cell(figure, run, earlier) for figure in figures}
        return Entry(
            title, f"{folder}/index.html" if run.has_page else None, run, " ".join(said), cells
        )

    entries: list[Entry] = []
    jobs_so_far: dict[str, list[Version]] = {}  # earlier jobs, by their overrides
    for position, (version, run) in enumerate(versions):
        folder = f"{quote(name, errors='surrogateescape')}/{version}"
        entries.append(entry(version, folder, run, run.overrides, versions[:position]))
        for number, job in run.jobs.items():
            own = [item for item in job.overrides if item not in run.overrides]
            earlier = jobs_so_far.setdefault(" ".join(own), [])
            entries[-1].jobs.append(
                entry(f"job {number}", f"{folder}/{JOBS_FOLDER}/{number}", job, own, earlier)
            )
            earlier.append((f"{version}, job {number}", job))
    complete = [at for at, (_, it) in enumerate(versions) if it.status == "ok" and it.model]
    lines = {it: trends.line(it, versions[: complete[-1] + 1]) for it in figures if complete}
    return Experiment(
        name, entries[::-1], figures, entries[complete[-1]] if complete else None, lines
    )


def _cell(figure: str, headline: Headline, earlier: Sequence[Version]) -> Cell:
    text = trends.text_of(figure, headline)
    if figure not in headline.shown:
        return Cell(text)
    it, group = headline.shown[figure]
    hints = [", ".join(figure_notes(it)), it.noise and f"Noisy: {it.noise}"]
    hints += [f"Against {it.reference}: {group.where}" * (it.about == "speed")]
    hints += [f"An estimate for {group.where}" * (it.about == "placement")]
    is_lead = it.about == "quality" and it in headline_figures(group)[:1]
    interval = interval_text(it).replace("-", "−") * is_lead
    if interval and not it.relative:
        interval += f" against {it.reference}'s {figure_text(it.reference_value, it.unit)}"
    move, since = trends.step(figure, headline, earlier) or (None, "")
    if move is None or move.verdict == "not_comparable":
        return Cell(text, hint=". ".join(filter(None, hints)), interval=interval)
    change = change_text(move)
    is_nil = move.old == move.new or (change and not set(change) & set("123456789"))
    hint = ". ".join(filter(None, [*hints, f"It was {figure_text(move.old, it.unit)} in {since}."]))
    change = "=" if is_nil else change.replace("-", "−")
    return Cell(text, change, _WORDS.get(move.verdict, ""), hint, interval)
