"""The summary that a run prints when it ends. It fits one screen."""

from __future__ import annotations

import sys
import textwrap
from enum import IntEnum
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Span, Text

from pipeline.report.decisions.next_step import next_step
from pipeline.report.decisions.steps import Step
from pipeline.report.decisions.topics import topics
from pipeline.report.formats import NOT_MEASURED, Grid, counted, printable
from pipeline.report.store.files import Report
from pipeline.report.views import digest
from pipeline.report.views.breakdowns import breakdowns
from pipeline.report.views.runtime_table import runtime_grids
from pipeline.report.views.summary_table import figure_grid
from pipeline.report.views.worst_samples import privacy_notice

_STYLES = dict.fromkeys(("ship", "good"), "green") | dict.fromkeys(
    ("reject", "bad", "error"), "red"
)
_STYLES |= dict.fromkeys(("check", "attention", "warning"), "yellow")
_FINDINGS_SHOWN = 4
_SCREEN_LINES, _PIPE_WIDTH = 30, 120
_GAP, _INDENT = 2, 2  # between two columns, and of a wrapped line


class _Cut(IntEnum):
    """How much is left to the page. Each level also leaves out what the earlier ones do."""

    NOTHING = 0
    DETAILS = 1  # lesser metrics, remarks, and all findings but two
    STEPS = 2  # the rows of simulations and intermediate models, and one-line breakdowns
    BREAKDOWNS = 3  # all breakdowns, and all findings but one
    TABLE = 4  # the table of models, whose main figures stand under each decision


def show(report: Report) -> None:
    """Prints as much detail as fits on one screen. The page has the rest."""
    console, cards = make_console(), digest.cards(report)
    step = next_step(report, topics(report))
    for cut in list(_Cut)[: 2 if report.is_sweep else None]:  # a sweep's table is all that it has
        with console.capture() as screen:
            _print_report(console, report, cards, step, cut)
        lines = Text.from_ansi(screen.get()).plain.splitlines()
        if sum(-(-len(it) // console.width) or 1 for it in lines) <= _SCREEN_LINES:
            break
    _print_report(console, report, cards, step, cut)


def _print_report(
    console: Console, report: Report, cards: list[digest.Card], step: Step | None, cut: _Cut
) -> None:
    verdict = digest.verdict(report)
    title = (printable(verdict.title), f"bold {_STYLES[verdict.level]}")
    console.print(Text.assemble("\n", (f"{printable(report.title)}: ", "bold"), title))
    if verdict.detail and not cards:
        console.print(Text(printable(verdict.detail)))
    for problem in report.problems(with_skipped=False)[:_FINDINGS_SHOWN]:
        console.print(Text(printable(problem), style="red"), soft_wrap=True)
    for card in cards:
        console.print()
        name = f"{card.decision} {card.model}: "
        _print_labelled(console, name, card.why, f"bold {_STYLES[card.decision]}", _INDENT)
        for name, text in card.facts:
            _print_labelled(console, f"  {name:<9}", text)
        if card.file:
            _print_file(console, report, card.file)
    for choice, own in runtime_grids(report):
        print_grid(console, own)
        console.print()
        style = "bold green" if choice.is_settled else "bold yellow"
        _print_labelled(console, f"{choice.where or 'Choice'}: ", choice.reason, style, _INDENT)
        for pick in choice.ship[:1]:
            _print_file(console, report, pick.file)
    _print_tables(console, report, bool(cards), cut)
    console.print()
    is_short = cut >= (_Cut.DETAILS if report.is_sweep else _Cut.BREAKDOWNS)
    notes = [("Stayed float: ", it) for it in digest.float_notes(report) if not is_short]
    notes += [("Task: ", it) for it in digest.task_notes(report)]
    for name, text in (*notes, *(("Note: ", it) for it in digest.input_notes(report))):
        _print_labelled(console, name, text, indent=_INDENT)
    most = 1 if cut >= _Cut.BREAKDOWNS else 2 if cut else _FINDINGS_SHOWN
    _print_findings(console, report, most)
    console.print(Text(privacy_notice(report) or "", style="yellow"), soft_wrap=True)
    if step:
        _print_labelled(console, "Next: ", step.text, indent=_INDENT)
    if step and step.command:  # one unbroken line, so that it can be pasted
        console.print(Text(f"  {step.command}", "bold cyan"), soft_wrap=True)
    console.print(Text(f"Report: {report.folder / 'index.html'}"), soft_wrap=True)


def _print_tables(console: Console, report: Report, has_cards: bool, cut: _Cut) -> None:
    only_main = has_cards and cut >= _Cut.STEPS
    grid = None if report.manifest.choices else figure_grid(report, True, only_main)
    if grid and not (has_cards and cut >= _Cut.TABLE):
        print_grid(console, grid.without_details() if cut else grid)
    for part in () if grid and cut >= _Cut.BREAKDOWNS else breakdowns(report):
        if grid and part.brief:
            if cut < _Cut.STEPS:
                console.print(Text(printable(part.brief)))
            continue
        heading = printable(f"{part.title} ({part.stage})")
        console.print(Text.assemble("\n", (heading, "bold")), end="")  # the grid ends the line
        print_grid(console, part.grid.without_details() if cut else part.grid, with_remarks=not cut)


def _print_labelled(
    console: Console, name: str, text: str, style: str = "bold", indent: int | None = None
) -> None:
    """Wraps between words, and indents the following lines: by default, past the label."""
    lines = textwrap.fill(
        printable(name + text),
        console.width,
        subsequent_indent=" " * (indent or len(name)),
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(Text(lines, spans=[Span(0, len(name), style)]), soft_wrap=True)


def _print_file(console: Console, report: Report, name: str) -> None:
    """A file of the report is shown by its path from the current directory, if it is under that."""
    if (file := report.folder / name).is_file():
        name = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
    console.print(Text.assemble(("  File     ", "bold"), printable(name)), soft_wrap=True)


def make_console() -> Console:
    is_terminal = sys.stdout.isatty()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a pipe may only take ASCII
    return Console(
        force_terminal=is_terminal, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def print_grid(console: Console, grid: Grid, with_remarks: bool = True) -> None:
    """Columns that do not fit continue in a second table. Free text follows as lines."""
    for number, columns in enumerate(_parts(grid, console.width)):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for column in columns:
            name = Text(printable(grid.header[column]))
            if column < grid.labels:
                table.add_column(name, overflow="fold")
            else:
                table.add_column(name, justify="right", no_wrap=True)
        for row in grid.rows:
            figures = {row[column] for column in columns[grid.labels :]}
            if not number or figures != {NOT_MEASURED}:  # an empty row is not worth repeating
                table.add_row(*(Text(printable(row[column])) for column in columns))
        console.print()
        console.print(table)
    if grid.note:
        console.print(Text(printable(grid.note), style="dim"))
    for column in range(len(grid.header) - grid.remarks * with_remarks, len(grid.header)):
        _print_remarks(console, grid, column)


def _parts(grid: Grid, width: int) -> list[list[int]]:
    """Splits the columns into tables that each fit the width."""
    widths = [
        max(len(text) for text in (name, *(row[column] for row in grid.rows))) + _GAP
        for column, name in enumerate(grid.header)
    ]
    labels = list(range(grid.labels))
    space = max(width + _GAP - sum(widths[: grid.labels]), width // 3)  # long labels fold
    parts: list[list[int]] = [[]]
    for column in range(grid.labels, len(grid.header) - grid.remarks):
        if parts[-1] and sum(widths[each] for each in (*parts[-1], column)) > space:
            parts.append([])
        parts[-1].append(column)
    return [labels + part for part in parts]


def _print_remarks(console: Console, grid: Grid, column: int) -> None:
    """Prints each text once, after the first cells of the rows that have it."""
    owners: dict[str, dict[str, None]] = {}
    for row in grid.rows:
        if row[column] != NOT_MEASURED:
            owners.setdefault(row[column], {})[row[0]] = None
    for text, own in owners.items():
        where = f"{grid.header[0]} {', '.join(own)}, {grid.header[column]}: "
        console.print(Text.assemble((printable(where), "yellow"), printable(text)), soft_wrap=True)


def _print_findings(console: Console, report: Report, most: int) -> None:
    found = topics(report)
    # A choice of runtime has its own timing, and says itself whether that was noisy.
    told = ["noisy_timing"] * any(it.noise for it in report.manifest.choices)
    shown = [topic for topic in found if topic.is_alarm and topic.code not in told][:most]
    for topic in shown:
        where = f" [{topic.items[0].where}]" if topic.items[0].where else ""
        more = f" (and {len(topic.items) - 1} more like it)" if topic.items[1:] else ""
        name, text = f"{topic.severity} {topic.code}", f"{where}: {topic.lead.message}{more}"
        _print_labelled(console, name, text, _STYLES[topic.severity], _INDENT)
        if topic.remedy:
            _print_labelled(console, "  ", topic.remedy)
    if left := [topic for topic in found if topic not in shown]:
        codes = printable(", ".join(dict.fromkeys(topic.code for topic in left)))
        rest = f"Also in the report: {counted(len(left), 'finding')} ({codes})."
        console.print(Text(rest, style="dim"))
