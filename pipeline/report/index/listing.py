"""Prints the list of stored versions for `report list`."""

from __future__ import annotations

from pathlib import Path

from rich.text import Text

from pipeline.report.formats import NOT_MEASURED, Grid, printable
from pipeline.report.index.headlines import Headline, read_headlines, stamps_under
from pipeline.report.index.trends import figure_names, text_of
from pipeline.report.views import terminal


def print_versions(root: Path) -> None:
    if not (versions := read_headlines(root, stamps_under(root))):
        print(f"No reports under {root}.")
        return
    runs: dict[str, Headline] = {}
    for name, version in versions.items():
        runs |= {name: version} | {
            f"{name}/jobs/{number}": job for number, job in version.jobs.items()
        }
    figures = figure_names(runs.values())
    if all("accuracy" in run.shown or "agreement" not in run.shown for run in runs.values()):
        figures.pop("agreement", None)  # so that a row fits the terminal's width
    rows = [
        [name, run.started[:16].replace("T", " "), run.state, run.model or NOT_MEASURED]
        + [text_of(figure, run) for figure in figures]
        for name, run in runs.items()
    ]
    console = terminal.make_console()
    terminal.print_grid(
        console, Grid(["report", "started", "status", "model", *figures.values()], rows, labels=4)
    )
    if any(text.endswith("*") for row in rows for text in row[4:]):
        console.print("* a noisy timing")
    verdicts: dict[str, list[str]] = {}
    for name, version in versions.items():
        verdicts.setdefault(version.verdict, []).append(name)
    console.print()
    for verdict, names in verdicts.items():
        if verdict:
            said = Text.assemble((printable(", ".join(names)), "dim"), f": {printable(verdict)}")
            console.print(said, soft_wrap=True)
