"""Shows the stages as they run: a live bar on a terminal, plain lines in a pipe."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from pipeline.core import progress
from pipeline.report.formats import printable
from pipeline.report.store.manifest import StageRecord

_STYLES = {"ok": "green", "cached": "green", "failed": "bold red", "skipped": "yellow"}
_REDRAW_SECONDS = 0.1


class Display:
    def __init__(self, screen: TextIO, stage_ids: list[str], prefix: str = "") -> None:
        """A `prefix` tells this run's lines from others' on one screen, where bars would clash."""
        # A pipe stays plain even where the environment asks for colour.
        self._console = Console(file=screen, force_terminal=screen.isatty(), highlight=False)
        self._ids = stage_ids
        self._prefix = prefix

    def note(self, text: str) -> None:
        self._console.print(Text.assemble(self._prefix, (printable(text), "cyan")), soft_wrap=True)

    @contextmanager
    def running(self, stage_id: str, kind: str) -> Iterator[None]:
        label = self._label(stage_id)
        if self._prefix or not self._console.is_terminal:
            self._console.print(Text(f"{label} {kind} started"), soft_wrap=True)
            yield
            return
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        # Redrawn only when a stage reports, so that no thread of ours runs during a timing.
        bar = Progress(
            *columns,
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(f"{label} {kind}", total=None)
        last_drawn = 0.0

        def redraw(activity: str, done: int, total: int) -> None:
            nonlocal last_drawn
            if done == 0 or time.monotonic() - last_drawn > _REDRAW_SECONDS:
                last_drawn = time.monotonic()
                bar.tasks[0].total = total or None
                bar.update(task, description=f"{label} {activity}", completed=done, refresh=True)

        with bar, progress.listening(redraw):
            yield

    def ended(self, stage_id: str, record: StageRecord) -> None:
        detail = f": {printable(record.reason)}" if record.reason else f" in {record.seconds:.1f} s"
        if record.cache_reason and not record.reason:
            detail += f"; {printable(record.cache_reason)}"
        line = Text.assemble(
            f"{self._label(stage_id)} ", (record.status, _STYLES[record.status]), detail
        )
        self._console.print(line, soft_wrap=True)

    def _label(self, stage_id: str) -> str:
        count, width = str(len(self._ids)), max(map(len, self._ids))
        number = self._ids.index(stage_id) + 1
        return f"{self._prefix}[{number:>{len(count)}}/{count}] {stage_id:<{width}}"
