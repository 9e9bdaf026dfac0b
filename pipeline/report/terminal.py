"""The one screen that a run ends with."""

from __future__ import annotations

import sys

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report import digest
from pipeline.report.formats import counted, printable
from pipeline.report.input_notes import input_notes
from pipeline.report.store import Report

_STYLES = {
    "good": "green",
    "attention": "yellow",
    "warning": "yellow",
    "bad": "red",
    "error": "red",
}
_TEXT_COLUMNS = ("job", "model", "overrides", "status", "outcome", "report", "started", "verdict")
_FINDINGS_SHOWN, _PER_TOPIC = 4, 2
_PIPE_WIDTH = 120


def show(report: Report) -> None:
    console = make_console()
    verdict = digest.verdict(report)
    title = (printable(verdict.title), f"bold {_STYLES[verdict.level]}")
    console.print(Text.assemble("\n", (f"{printable(report.title)}: ", "bold"), title))
    if verdict.detail:
        console.print(Text(printable(verdict.detail)))
    for grid in filter(None, (digest.job_grid(report), digest.model_grid(report))):
        print_grid(console, grid)
    for note in input_notes(report):
        console.print(Text.assemble(("note ", "cyan"), printable(note)), soft_wrap=True)
    for problem in digest.stage_problems(report)[:_FINDINGS_SHOWN]:
        if " failed: " in problem:
            console.print(Text(printable(problem), style="red"), soft_wrap=True)
    _print_findings(console, report)
    console.print(Text(f"\nReport: {report.folder / 'index.html'}"), soft_wrap=True)


def make_console() -> Console:
    is_terminal = sys.stdout.isatty()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a pipe may only take ASCII
    return Console(
        force_terminal=is_terminal, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def print_grid(console: Console, grid: digest.Grid) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in grid.header:
        table.add_column(
            name, justify="left" if name in _TEXT_COLUMNS else "right", overflow="fold"
        )
    for row in grid.rows:
        table.add_row(*(Text(printable(value)) for value in row))
    console.print()
    console.print(table)
    if grid.note:
        console.print(Text(printable(grid.note), style="dim"))


def _print_findings(console: Console, report: Report) -> None:
    topics = digest.topics(report)
    serious = [(t, item) for t in topics if t.severity != "info" for item in t.items[:_PER_TOPIC]]
    shown = serious[:_FINDINGS_SHOWN]
    last_advice = None
    for topic, (finding, models) in shown:
        where = f" [{', '.join(models)}]" if models else ""
        label = (f"{topic.severity} {printable(topic.code)}", _STYLES[topic.severity])
        console.print(Text.assemble(label, printable(f"{where}: {finding.message}")))
        if finding.advice and topic is not last_advice:
            console.print(Text(f"  {printable(finding.advice)}", style="dim"))
        last_advice = topic
    left = {t.code: len(t.items) - sum(t is topic for topic, _ in shown) for t in topics}
    rest = [f"{count} {printable(code)}" for code, count in left.items() if count]
    if rest:
        console.print(
            Text(
                f"Also in the report: {counted(sum(left.values()), 'finding')} "
                f"({', '.join(rest)}).",
                style="dim",
            )
        )
