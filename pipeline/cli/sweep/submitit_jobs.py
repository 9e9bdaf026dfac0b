"""Follows the jobs that submitit has started, to their end or to their cancellation.

Hydra's launcher shows no progress, returns when the first job is lost while the others still
run, and leaves them running on Ctrl-C.
"""

from __future__ import annotations

import itertools
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from pipeline.cli.sweep import slurm
from pipeline.cli.sweep.job import say
from pipeline.core import redaction
from pipeline.core.interruption import signals_put_off
from pipeline.core.processes.system import stop_families
from pipeline.dag.output import output_to_log
from pipeline.report.writing.sweep_writer import SweepWriter

_LAUNCHER_LOG = Path(".submitit") / "launcher.log"
_JOBS_LINE = re.compile(r"job \d+\b")
_POLL_SECONDS = 0.5
_QUEUE_SECONDS = 2.0, 30.0  # the first and the longest pause between queries to Slurm
_FILE_LAG_SECONDS = 60.0  # how long NFS may hide a file that another host has written
_CANCEL_SECONDS = 60.0


@dataclass
class _Submitted:
    number: int
    job: Any
    read_bytes: int = 0
    last_line: str = ""
    state: slurm.State | None = None
    state_since: float = 0.0

    @property
    def is_on_slurm(self) -> bool:
        return isinstance(self.job, submitit.SlurmJob)

    @property
    def has_reported(self) -> bool:
        return bool(self.job.paths.result_pickle.exists())

    def has_ended(self) -> bool:
        if not self.is_on_slurm:
            return bool(self.job.done())
        if self.has_reported:
            return True
        if self.state is None or not self.state.has_ended:
            return False
        may_lag = self.state.name in ("COMPLETED", "FORGOTTEN")
        return not may_lag or time.monotonic() - self.state_since > _FILE_LAG_SECONDS

    def relay(self) -> None:
        """Show the job's new lines of progress."""
        paths = self.job.paths
        log = paths.stderr if paths.stderr.exists() else paths.stdout
        with suppress(OSError), log.open("rb") as stream:
            stream.seek(self.read_bytes)
            whole_lines = b"".join(stream.read().rpartition(b"\n")[:2])
            self.read_bytes += len(whole_lines)
            for line in whole_lines.decode(errors="replace").splitlines():
                if _JOBS_LINE.match(line):
                    print(line, file=sys.stderr, flush=True)
                elif line.strip():
                    self.last_line = line.strip()

    def why_lost(self) -> str | None:
        """Why the job was lost, or None if it returned normally, even with failed stages."""
        if self.has_reported and self.job.exception() is None:
            return None
        ended = self.state.name if self.state and self.state.has_ended else None
        cause = f"Slurm ended it as {ended}" if ended else "submitit lost it"
        last_line = f" ({self.last_line})" if self.last_line else ""
        return f"{cause}{last_line}. See {self.job.paths.folder}"


@contextmanager
def watching_submitit(writer: SweepWriter) -> Iterator[None]:
    numbers = itertools.count()  # a sweeper may launch its jobs in batches

    class AutoExecutor(submitit.AutoExecutor):
        def map_array(self, fn: Any, *iterable: Any) -> list[Any]:
            jobs: list[_Submitted] = []
            log = writer.folder / _LAUNCHER_LOG
            log.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                with signals_put_off(), output_to_log(log):
                    started = super().map_array(fn, *iterable)
                    jobs = [_Submitted(next(numbers), job) for job in started]
                _follow(jobs, writer)
            except BaseException:
                _cancel(jobs)
                raise
            finally:
                _remove_secrets(jobs)
            return []  # so the launcher has nothing left to wait for

    original = submitit.AutoExecutor
    submitit.AutoExecutor = AutoExecutor  # type: ignore[misc]
    try:
        yield
    finally:
        submitit.AutoExecutor = original  # type: ignore[misc]


def _remove_secrets(jobs: list[_Submitted]) -> None:
    """Deletes the files in which submitit passes a job's whole config, and scrubs its logs."""
    for paths in (each.job.paths for each in jobs):
        for file in (paths.submitted_pickle, paths.result_pickle):
            with suppress(OSError):
                file.unlink()
        for file in (paths.submission_file, paths.stdout, paths.stderr):
            redaction.scrub(file)


def _follow(jobs: list[_Submitted], writer: SweepWriter) -> None:
    for each in jobs:
        if each.is_on_slurm:
            say(each.number, f"submitted to Slurm as {each.job.job_id}")
    left = list(jobs)
    asked, (pause, longest) = time.monotonic(), _QUEUE_SECONDS
    while left:
        time.sleep(_POLL_SECONDS)
        if time.monotonic() - asked > pause:
            _ask_slurm(left)
            asked, pause = time.monotonic(), min(2 * pause, longest)
        for each in list(left):
            has_ended = each.has_ended()
            each.relay()
            if has_ended:
                left.remove(each)
                if reason := each.why_lost():
                    say(each.number, reason)
                    writer.job_lost(each.number, reason)


def _ask_slurm(jobs: list[_Submitted]) -> None:
    by_id = {each.job.job_id: each for each in jobs if each.is_on_slurm}
    for job_id, state in (slurm.states(by_id) if by_id else {}).items():
        each = by_id[job_id]
        if state != each.state:
            each.state, each.state_since = state, time.monotonic()
            if state.name == "PENDING" and state.reason != "None":
                say(each.number, f"pending in Slurm's queue ({state.reason})")


def _cancel(jobs: list[_Submitted]) -> None:
    # A local job's id is the process id of its controller.
    local = (each.job for each in jobs if not each.is_on_slurm)
    stop_families((int(job.job_id) for job in local if not job.done()), grace_seconds=0)
    ids = [each.job.job_id for each in jobs if each.is_on_slurm and not each.has_reported]
    if not ids:
        return
    print("Cancelling the jobs in Slurm.", file=sys.stderr)
    if fault := slurm.cancel(ids):
        print(f"error: scancel failed ({fault}). Run: scancel {' '.join(ids)}", file=sys.stderr)
        return
    deadline = time.monotonic() + _CANCEL_SECONDS  # they close their reports meanwhile
    while time.monotonic() < deadline and not all(s.has_ended for s in slurm.states(ids).values()):
        time.sleep(_QUEUE_SECONDS[0])
