"""Writes a comparison for the terminal, for a pull-request comment, or as JSON."""

from __future__ import annotations

import json
import math
from typing import Any

from rich.text import Text

from pipeline.core.results import Finding
from pipeline.report.diff.changes import Change, Comparison, Move
from pipeline.report.diff.wording import Section, headline, sections
from pipeline.report.formats import figure_text, printable
from pipeline.report.views.templating import render
from pipeline.report.views.terminal import make_console, print_grid


def print_comparison(found: Comparison, in_full: bool = False) -> None:
    console = make_console()
    for number, (title, own, parts) in enumerate(_blocks(found, in_full)):
        verdict = (
            printable(headline(own)),
            "bold green" if own.outcome == "no_regression" else "bold red",
        )
        lead = ("\n" * bool(number) + f"{printable(title)}: ", "bold")
        console.print(Text.assemble(lead, verdict), soft_wrap=True)
        if own.score:
            console.print(Text(printable(own.score)), soft_wrap=True)
        for part in parts:
            heading = Text.assemble("\n", (part.title, "bold"))
            console.print(heading, end="" if part.grid else "\n")  # the grid ends the line
            if part.grid:
                print_grid(console, part.grid)
            for line in part.lines:
                console.print(Text(printable(line)), soft_wrap=True)


def as_markdown(found: Comparison, in_full: bool = False) -> str:
    blocks = [
        (title, headline(own), own.score, parts) for title, own, parts in _blocks(found, in_full)
    ]
    return render("diff.md", {"blocks": blocks})


def as_json(found: Comparison) -> str:
    return json.dumps(_plain(found), indent=1, allow_nan=False, default=str) + "\n"


def _blocks(found: Comparison, in_full: bool) -> list[tuple[str, Comparison, list[Section]]]:
    """The blocks to print. A change in every job is listed once. An unchanged job is one line."""
    own = sections(found, in_full)
    jobs = {label: sections(job, in_full) for label, job in found.jobs.items()}
    changed = [[it for it in parts if it.title == "Changed"] for parts in jobs.values()]
    if changed and all(changed):
        shared = [it for it in changed[0][0].lines if all(it in each[0].lines for each in changed)]
        own += [Section("Changed in every job", lines=shared)] if shared else []
        for (section,) in changed:
            section.lines = [line for line in section.lines if line not in shared]
    blocks = [(f"{found.old} -> {found.new}", found, own)]
    for label, job in found.jobs.items():
        is_plain = all(move.verdict == "same" for move in job.moves) and not job.incomplete
        parts = [
            part
            for part in jobs[label]
            if (part.grid or part.lines) and (in_full or not is_plain or part.title == "Changed")
        ]
        blocks.append((label, job, parts))
    return blocks


def _plain(value: Any, is_figure: bool = False) -> Any:
    """Converts to JSON types. An infinite SQNR becomes its state, and an infinite setting text."""
    if isinstance(value, Comparison):
        return _plain(
            {"outcome": value.outcome, "regressions": len(value.regressions)} | vars(value)
        )
    if isinstance(value, Move | Change | Finding):
        return {key: _plain(it, isinstance(value, Move)) for key, it in vars(value).items()}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return figure_text(value, "") if is_figure else str(value)
    return value
