"""The one screen that a run ends with."""

from __future__ import annotations

import sys
from dataclasses import replace
from enum import IntEnum

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.decisions.figures import figures_of
from pipeline.report.decisions.next_step import next_step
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
_GAP = 2  # between two columns


class _Cut(IntEnum):
    """What is left to the page. Each includes those before it."""

    NOTHING = 0
    DETAILS = 1  # lesser metrics, remarks, and findings beyond two
    STEPS = 2  # the rows of models that are only on the way, and breakdowns of one line
    BREAKDOWNS = 3  # and findings beyond one


def show(report: Report) -> None:
    """Where all of it would not fit the screen, the details are left to the page."""
    console = make_console()
    for cut in list(_Cut)[: 2 if report.is_sweep else None]:  # a sweep's table is all that it has
        with console.capture() as screen:
            _print_report(console, report, cut)
        lines = Text.from_ansi(screen.get()).plain.splitlines()
        if sum(-(-len(it) // console.width) or 1 for it in lines) <= _SCREEN_LINES:
            break
    _print_report(console, report, cut)


def _print_report(console: Console, report: Report, cut: _Cut) -> None:
    verdict = digest.verdict(report)
    title = (printable(verdict.title), f"bold {_STYLES[verdict.level]}")
    console.print(Text.assemble("\n", (f"{printable(report.title)}: ", "bold"), title))
    candidates = candidates_of(report)
    if verdict.detail and not candidates:
        console.print(Text(printable(verdict.detail)))
    for it in candidates:
        label = (printable(f"{it.decision} {it.model}"), _STYLES[it.decision])
        console.print(Text.assemble(label, printable(f": {it.reason}")))
        if it.file:
            file = report.folder / it.file if (report.folder / it.file).is_file() else it.file
            console.print(Text(printable(f"  File: {file}")), soft_wrap=True)
    for note in digest.float_notes(report) if cut < _Cut.BREAKDOWNS else ():
        console.print(Text.assemble(("Stayed float: ", "bold"), printable(note)))
    for task in digest.task_notes(report):
        console.print(Text.assemble(("Task: ", "bold"), printable(task)))
    if action := next_step(report, topics(report)):
        console.print(Text.assemble(("Next: ", "bold"), printable(action)), soft_wrap=True)
    for choice, own in runtime_grids(report):
        print_grid(console, own)
        sentence = printable(f"{choice.where}: " * bool(choice.where) + choice.reason)
        console.print(
            Text(sentence, "bold green" if choice.is_settled else "yellow"), soft_wrap=True
        )
    if grid := None if report.manifest.choices else figure_grid(report, brief=True):
        if cut >= _Cut.STEPS and candidates:
            grid = replace(grid, rows=[it for it in grid.rows if it[0] in _main_models(report)])
        print_grid(console, grid.without_details() if cut else grid)
    for part in () if grid and cut >= _Cut.BREAKDOWNS else breakdowns(report):
        if grid and part.brief:
            if cut < _Cut.STEPS:
                console.print(Text(printable(part.brief)), soft_wrap=True)
            continue
        heading = printable(f"{part.title} ({part.stage})")
        console.print(Text.assemble("\n", (heading, "bold")), end="")  # the grid ends the line
        print_grid(console, part.grid.without_details() if cut else part.grid, with_remarks=not cut)
    for note in digest.input_notes(report):
        console.print(Text.assemble(("note ", "cyan"), printable(note)))
    for problem in report.problems(with_skipped=False)[:_FINDINGS_SHOWN]:
        console.print(Text(printable(problem), style="red"), soft_wrap=True)
    _print_findings(console, report, 1 if cut >= _Cut.BREAKDOWNS else 2 if cut else _FINDINGS_SHOWN)
    console.print(Text(privacy_notice(report) or "", style="yellow"), soft_wrap=True)
    console.print(Text(f"Report: {report.folder / 'index.html'}"), soft_wrap=True)


def _main_models(report: Report) -> set[str | None]:
    """The candidates, and those that they are held against."""
    own = {it.model for it in candidates_of(report)}
    return {*own, *(it.reference for it in figures_of(report) if it.model in own)}


def make_console() -> Console:
    is_terminal = sys.stdout.isatty()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a pipe may only take ASCII
    return Console(
        force_terminal=is_terminal, highlight=False, width=None if is_terminal else _PIPE_WIDTH
    )


def print_grid(console: Console, grid: Grid, with_remarks: bool = True) -> None:
    """Figures that do not fit go on below, under the same labels. Remarks follow as lines."""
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
    """The columns of each table that it takes."""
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
    """Each text once, with the first cells of the rows that have it."""
    owners: dict[str, dict[str, None]] = {}
    for row in grid.rows:
        if row[column] != NOT_MEASURED:
            owners.setdefault(row[column], {})[row[0]] = None
    for text, own in owners.items():
        where = f"{grid.header[0]} {', '.join(own)}, {grid.header[column]}: "
        console.print(Text.assemble((printable(where), "yellow"), printable(text)), soft_wrap=True)


def _print_findings(console: Console, report: Report, most: int) -> None:
    found = topics(report)
    shown = [topic for topic in found if topic.is_alarm][:most]
    for topic in shown:
        where = f" [{topic.items[0].where}]" if topic.items[0].where else ""
        more = f" (and {len(topic.items) - 1} more like it)" if topic.items[1:] else ""
        label = (f"{topic.severity} {printable(topic.code)}", _STYLES[topic.severity])
        console.print(Text.assemble(label, printable(f"{where}: {topic.lead.message}{more}")))
        if topic.remedy:
            console.print(Text(f"  {printable(topic.remedy)}", style="dim"))
    if left := found[len(shown) :]:
        codes = printable(", ".join(dict.fromkeys(topic.code for topic in left)))
        rest = f"Also in the report: {counted(len(left), 'finding')} ({codes})."
        console.print(Text(rest, style="dim"))
