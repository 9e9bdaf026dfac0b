"""Runs a checked experiment or sweep: makes its folder, and returns its exit status."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pipeline.cli.exits import GATE_FAILED, REFUSED_OR_FAILED
from pipeline.cli.sweep.launch import Plan, run_sweep
from pipeline.cli.watchdog import Watchdog, watched
from pipeline.cli.watchdog_process import ended_early
from pipeline.core import scratch
from pipeline.core.errors import InputError, ReportError, describe, lack_of_room, with_home
from pipeline.core.interruption import INTERRUPTED
from pipeline.dag.check import Experiment
from pipeline.dag.runner import run_stages
from pipeline.report.index.page import write_index
from pipeline.report.store import files as store
from pipeline.report.store import versions
from pipeline.report.views import junit, terminal
from pipeline.report.writing import recovery
from pipeline.report.writing.sweep_writer import SweepWriter
from pipeline.report.writing.writer import RunWriter, Writer


def run(
    overrides: list[str],
    experiments: Sequence[Experiment],
    plan: Plan | None,
    show: Callable[[Path], None] | None = None,
    command: Sequence[str] = (),
) -> int:
    first = experiments[0]
    names = {experiment.settings.name for experiment in experiments}
    name = names.pop() if len(names) == 1 else "sweep"
    root = with_home(first.settings.output_root)
    xml = with_home(first.settings.junit).absolute() if first.settings.junit else None
    with watched(runs_stages=plan is None) as watchdog:
        folder = versions.claim_version(root, name, [each.stages for each in experiments])
        watchdog.watch_report(folder, name)
        scratch.clear_abandoned()
        writer: Writer
        try:
            if plan is None:
                writer = RunWriter(folder, name, first.stored_config, overrides)
                work = partial(run_stages, first, writer)
            else:
                writer = SweepWriter(folder, name, first.stored_config, overrides, plan.jobs)
                work = partial(run_sweep, plan, writer)
            writer.note_command(command)
        except ReportError as error:  # there is nothing to keep yet
            watchdog.watch_report(None)
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(str(error)) from error
        return _complete(writer, work, watchdog, xml, show or _show)


def _complete(
    writer: Writer,
    work: Callable[[], object],
    watchdog: Watchdog,
    xml: Path | None,
    show: Callable[[Path], None],
) -> int:
    """`work` always tries to close the report. If it could not, `writer.fault` says why."""
    try:
        _update_junit(writer, xml)  # now too, or a killed run would leave an earlier passing file
        if fault := _update_index(writer):
            writer.give_up(fault)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        late_fault = _update_index(writer)
    manifest = writer.manifest
    if late_fault and manifest.status == "ok":
        writer.give_up(late_fault)
        manifest = recovery.mark_failed(writer.folder, str(late_fault))
    watchdog.watch_report(None)
    has_junit = _update_junit(writer, xml)
    if manifest.status == "interrupted" or writer.fault:
        watchdog.clean_up()
        sys.stderr.write(ended_early(writer.folder, manifest))
        return INTERRUPTED if manifest.status == "interrupted" else REFUSED_OR_FAILED
    show(writer.folder)
    if manifest.status != "ok" or not has_junit:
        return REFUSED_OR_FAILED
    return GATE_FAILED if manifest.failed_gates else 0


def _update_index(writer: Writer) -> ReportError | None:
    """Returns only a full disk. Other errors may come from other reports, and just get a note."""
    root = writer.folder.parents[1]
    try:
        write_index(root)
    except Exception as error:
        if isinstance(error, ReportError) and lack_of_room(error):
            return error
        print(f"note: the index of {root} is out of date: {describe(error)}", file=sys.stderr)
    return None


def _update_junit(writer: Writer, xml: Path | None) -> bool:
    """Returns False if a JUnit file was asked for and could not be written."""
    try:
        if xml is not None:
            junit.write_junit(store.read_report(writer.folder), xml)
    except (InputError, OSError) as error:
        print(f"error: junit: {error}", file=sys.stderr)
        return False
    return True


def _show(folder: Path) -> None:
    try:
        terminal.show(store.read_report(folder))
    except Exception as error:
        print(f"note: the summary could not be shown: {describe(error)}", file=sys.stderr)
        print(f"Report: {folder / 'index.html'}")
