"""The index, for the terminal."""

from __future__ import annotations

from pathlib import Path

from rich.text import Text

from pipeline.report.formats import NOT_MEASURED, printable
from pipeline.report.index.headlines import Shelf
from pipeline.report.index.trends import FIGURES, text_of, value_of
from pipeline.report.views import terminal
from pipeline.report.views.tables import Grid


def print_versions(root: Path) -> None:
    shelf = Shelf(root)
    versions = shelf.headlines(shelf.stamps()) if root.is_dir() else {}
    if not versions:
        print(f"No reports under {root}.")
        return
    runs = {}
    for name, version in versions.items():
        runs[name] = version
        runs |= {f"{name}/jobs/{number}": job for number, job in version.jobs.items()}
    figures = [it for it in FIGURES if any(value_of(it, run) is not None for run in runs.values())]
    if "accuracy" in figures and all(
        value_of("accuracy", run) is not None or value_of("agreement", run) is None
        for run in runs.values()
    ):
        figures = [it for it in figures if it != "agreement"]  # to fit a line
    rows = [
        [
            name,
            run.started[:16].replace("T", " "),
            run.state,
            run.model or NOT_MEASURED,
            *(text_of(figure, run) for figure in figures),
        ]
        for name, run in runs.items()
    ]
    header = ["report", "started", "status", "model", *(FIGURES[it] for it in figures)]
    console = terminal.make_console()
    terminal.print_grid(console, Grid(header, rows, labels=4))
    if any(text_of("speedup", run).endswith("*") for run in runs.values()):
        console.print("* a noisy timing")
    verdicts: dict[str, list[str]] = {}
    for name, version in versions.items():
        verdicts.setdefault(version.brief_verdict, []).append(name)
    console.print()
    for verdict, names in verdicts.items():
        if verdict:
            said = Text.assemble((printable(", ".join(names)), "dim"), f": {printable(verdict)}")
            console.print(said, soft_wrap=True)
