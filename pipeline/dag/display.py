"""Shows the stages as they run: one live line on a terminal, and plain lines in a pipe."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from pipeline.core import progress
from pipeline.report.formats import counted, printable
from pipeline.report.store.manifest import StageRecord

_STYLES = {"ok": "green", "cached": "green", "failed": "bold red", "skipped": "yellow"}
_REDRAW_SECONDS, _PLAIN_LINE_SECONDS = 0.25, 30.0


class _Bar(BarColumn):
    def render(self, task: Task) -> Text:  # type: ignore[override]
        """Work of unknown length gets no bar."""
        return super().render(task) if task.total else Text()  # type: ignore[return-value]


class Display:
    def __init__(self, screen: TextIO, stage_ids: list[str], prefix: str = "") -> None:
        """Runs that share a screen each have a `prefix`, and print plain lines only."""
        # A pipe stays plain even where the environment asks for colour.
        self._console = Console(file=screen, force_terminal=screen.isatty(), highlight=False)
        with suppress(OSError):  # rich asks the standard streams, which now lead to the log
            self._console.width = os.get_terminal_size(screen.fileno()).columns or 80
        self._is_live = self._console.is_terminal and not prefix
        self._ids = stage_ids
        self._prefix = prefix

    def starting(self) -> None:
        """Imports take seconds, during which a terminal would show nothing."""
        if self._is_live:
            self._console.print(f"Loading PyTorch, then {len(self._ids)} stages.", style="dim")

    def note(self, text: str) -> None:
        self._console.print(Text.assemble(self._prefix, (printable(text), "cyan")), soft_wrap=True)

    @contextmanager
    def running(self, stage_id: str, kind: str, is_measured: bool) -> Iterator[None]:
        """A stage that is timed or profiled gets no drawing thread, which would disturb it."""
        label = self._label(stage_id)
        if progress.is_watched():  # a notebook draws its own bar
            outer = copy_context()

            def pass_on(activity: str, done: int = 0, total: int = 0) -> None:
                outer.run(progress.announce, f"{label} {activity}", done, total)

            pass_on(kind)
            with progress.listening(pass_on):
                yield
        else:
            with (
                self._live(label, kind, is_measured) if self._is_live else self._plain(label, kind)
            ):
                yield

    @contextmanager
    def _plain(self, label: str, kind: str) -> Iterator[None]:
        """Long work prints a line now and then, so that a log shows that it is alive."""
        self._console.print(Text(f"{label} {kind} started"), soft_wrap=True)
        last_said = time.monotonic()

        def say(activity: str, done: int, total: int) -> None:
            nonlocal last_said
            if time.monotonic() - last_said > _PLAIN_LINE_SECONDS:
                last_said, share = time.monotonic(), f": {done} of {total}" * bool(total)
                self._console.print(Text(f"{label} {printable(activity)}{share}"), soft_wrap=True)

        with progress.listening(say):
            yield

    @contextmanager
    def _live(self, label: str, kind: str, is_measured: bool) -> Iterator[None]:
        bar = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            _Bar(20),
            TextColumn("{task.fields[share]}"),
            *[TimeElapsedColumn()] * (not is_measured),
            console=self._console,
            auto_refresh=not is_measured,
            refresh_per_second=1 / _REDRAW_SECONDS,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(f"{label} {kind}", total=None, share="")
        last_drawn = 0.0

        def update(activity: str, done: int, total: int) -> None:
            nonlocal last_drawn
            own, text = bar.tasks[0], f"{label} {printable(activity)}"
            own.total, own.finished_time = total or None, None  # the clock goes on after 100%
            share = f"{done}/{total}" * bool(total)
            bar.update(task, description=text, completed=done, share=share)
            if is_measured and (not done or time.monotonic() - last_drawn > _REDRAW_SECONDS):
                last_drawn = time.monotonic()
                bar.refresh()

        with bar, progress.listening(update):
            yield

    def ended(self, stage_id: str, record: StageRecord, value: Any) -> None:
        detail = f": {printable(record.reason)}" if record.reason else f" in {record.seconds:.1f} s"
        if record.cache_reason and not record.reason:
            detail += f"; {printable(record.cache_reason)}"
        if record.kind == "load_data" and record.succeeded:  # wrong data shows before the long wait
            labels = "with" if value.labelled else "without"
            detail += f"; {counted(value.samples, 'sample')}, {labels} labels"
        line = Text.assemble(
            f"{self._label(stage_id)} ", (record.status, _STYLES[record.status]), detail
        )
        self._console.print(line, soft_wrap=True)

    def _label(self, stage_id: str) -> str:
        count, width = str(len(self._ids)), max(map(len, self._ids))
        number = self._ids.index(stage_id) + 1
        return f"{self._prefix}[{number:>{len(count)}}/{count}] {stage_id:<{width}}"
