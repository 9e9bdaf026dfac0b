"""`quantscope.run`: the command, called from Python.

The command takes over its process: signals, file descriptors, seeds, Hydra and the allocator.
So it gets a process of its own, and the caller's stays as it was, however the run ends.
"""

from __future__ import annotations

import gc
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from pipeline.cli.entry import add_current_directory
from pipeline.cli.exits import REFUSED_OR_FAILED
from pipeline.core import caller_code, notebook, progress, scratch
from pipeline.core.errors import InputError, describe
from pipeline.core.interruption import INTERRUPTED
from pipeline.core.processes import Child, ChildDiedError, child
from pipeline.report.views.notebook import Report

_GRACE_SECONDS = 30.0  # by then, the run's own watchdog has stopped it and closed its report


def run(experiment: str, *overrides: str, config_dir: str | Path | None = None) -> Report:
    """Runs `quantscope +experiment=EXPERIMENT OVERRIDES...`, and returns its report.

    Each override is one argument of the command, such as `"data.path=x.npz"` or `"-m"`.
    `config_dir` is a folder of your own configs. Where an option takes a dotted path,
    `__main__.NAME` names a function, a class or a torch model of your notebook or script.

    The run has its own process, which gets a copy of what you name and of the globals that it
    uses. Raises an `InputError` if the config is refused or a stage fails; in the second case its
    `report` has the stages that finished. A failed gate raises nothing: see `failed_gates`.
    """
    if wrong := [it for it in (experiment, *overrides) if not isinstance(it, str)]:
        raise InputError(
            f"run takes the experiment's name and overrides as text, as in run('quantize', "
            f"'seed=1'), not a {type(wrong[0]).__name__}. For a model in memory, use quantize()."
        )
    arguments = [f"+experiment={experiment.removeprefix('+experiment=')}", *overrides]
    arguments += [] if config_dir is None else [f"--config-dir={os.fspath(config_dir)}"]
    cells = {name: it for name, it in linecache.cache.copy().items() if it[1:2] == (None,)}
    live, told = notebook.LiveOutput(), dict[str, Any]()
    on_output = live.add_line if notebook.is_notebook() else None
    with (
        scratch.folder() as code,
        closing(live),
        Child(
            "the experiment's process",
            preload=["pipeline.cli.main"],
            environment=os.environ | {caller_code.FOLDER_VARIABLE: code},
            grace_seconds=_GRACE_SECONDS,
            on_output=on_output,
        ) as process,
    ):
        if on_output:
            live.advance("starting", 0, 0)
        try:
            for kind, content in process.stream(_serve, arguments, cells, bool(on_output)):
                told[kind] = content
                if kind == "name":
                    process.reply(caller_code.store(content, Path(code)))
                elif kind == "progress":
                    live.advance(*content)
        except ChildDiedError as error:
            raise KeyboardInterrupt if error.status == INTERRUPTED else error from None
    if "folder" not in told and told["status"] == 0:
        raise InputError("--help and --cfg only print, so there is no report to return")
    if "folder" not in told:
        raise InputError("the report could not be written, for the reason that is printed above")
    report = Report(told["folder"])
    if told["status"] == REFUSED_OR_FAILED:
        problems = report.problems or ["a job failed, or the JUnit file could not be written"]
        failure = InputError("\n".join([*problems, f"Report: {report.path / 'index.html'}"]))
        failure.report = report
        raise failure
    return report


def _serve(arguments: list[str], cells: Any, is_watched: bool) -> Iterator[tuple[str, Any]]:
    """Runs in the child. With the source of the notebook's `cells`, errors can quote its lines."""
    from pipeline.cli.main import execute
    from pipeline.dag.output import safe_output

    linecache.cache.update(cells)
    add_current_directory()
    caller_code.request = lambda name: child.ask(("name", name))
    watched = progress.listening(lambda *state: child.send(("progress", state)))
    status = INTERRUPTED
    with safe_output(), suppress(KeyboardInterrupt), watched if is_watched else nullcontext():
        try:
            status = execute(arguments, lambda folder: child.send(("folder", folder)))
        except InputError as error:
            raise InputError(describe(error)) from None  # with its secrets masked
    if status == INTERRUPTED:  # the caller is waiting for this process to end
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # this makes the exit much faster
    yield "status", status
