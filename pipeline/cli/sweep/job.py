"""What a launcher runs for each job: it starts the job's own process, and records a crash.

In a launcher's own process, a job that crashed would take the other jobs with it.
"""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipeline.cli.compose import config_values
from pipeline.cli.config_source import Sources
from pipeline.cli.sweep.comparison import comparison_config
from pipeline.cli.sweep.job_process import GRACE_SECONDS, OUT_OF_ROOM, Request, run_job
from pipeline.core import redaction
from pipeline.core.errors import CannotWriteError, InputError, describe
from pipeline.core.interruption import INTERRUPTED, STOP_SIGNALS
from pipeline.core.processes import Child, ChildDiedError
from pipeline.core.processes.system import how_it_ended
from pipeline.dag.check import check
from pipeline.dag.output import SafeStream
from pipeline.report.formats import printable
from pipeline.report.store import disk_space
from pipeline.report.store import files as store
from pipeline.report.store.manifest import RunStatus
from pipeline.report.views.summary_table import job_status
from pipeline.report.writing.recovery import end_job, shortage_in
from pipeline.report.writing.writer import LOG_FILE


@dataclass(frozen=True)
class Job:
    sources: Sources
    sweep_folder: Path
    name: str
    working_folder: Path
    import_path: list[str]
    shares_screen: bool
    thread_limits: dict[str, str] | None  # the sweep's limits, if the launcher changes them
    sweeps_runtimes: bool
    # Maps the number that a comparison is launched under to its own number and its jobs' numbers.
    comparisons: dict[int, tuple[int, list[int]]] = field(default_factory=dict)

    def __call__(self, config: DictConfig) -> None:
        details = HydraConfig.get()
        number, given = details.job.num, list(details.overrides.task)
        redaction.remember_environment()  # this may be a launcher's new process
        redaction.remember_overrides([*given, *details.overrides.hydra])
        overrides = redaction.masked_overrides(given)
        folder = self.sweep_folder / store.JOBS_FOLDER / str(number)
        if disk_space.is_marked_full(self.sweep_folder):
            return
        place, compared = self.comparisons.get(number, (0, []))
        if compared:
            shutil.rmtree(folder, ignore_errors=True)  # Hydra has made it
            folder = self.sweep_folder / store.COMPARISONS_FOLDER / str(place)
        say(number, f"comparing the files of jobs {compared}" if compared else " ".join(overrides))
        shutil.rmtree(folder, ignore_errors=True)  # Slurm starts a pre-empted job again
        environment, share = self._environment()
        status: RunStatus
        try:
            values, references = config_values(config, given, self.sources)
            if compared:
                jobs = store.read_report(self.sweep_folder).jobs
                with chdir(self.working_folder):
                    experiment = check(values, self.sources.own_folders)
                values = comparison_config(experiment, {it: jobs[it] for it in compared})
            request = Request(
                values=values,
                references=references,
                config_folders=self.sources.own_folders,
                folder=folder,
                overrides=overrides,
                label=f"job {number} " if self.shares_screen else "",
                compute_threads=share,
                among_runtimes=self.sweeps_runtimes,
            )
            code = self._run(request, environment)
        except InputError as error:  # a file was removed since the check, or is not on this host
            status, reason = "failed", f"it was refused: {' '.join(describe(error).split())}"
        except Exception as error:  # submitit raises one when the time is up
            status, reason = "failed", _why_abandoned(error)
        else:
            status, reason = self._outcome(code, folder)
        redaction.scrub(folder / LOG_FILE)  # a crashed job could not do this itself
        try:
            end_job(folder, self.name, overrides, status, reason)
        except CannotWriteError:
            disk_space.mark_full(self.sweep_folder)
        report = store.read_job(folder, self.name)
        shown = job_status(report, report.manifest.status)
        say(number, ": ".join(filter(None, (shown, report.first_problem))))

    def _outcome(self, code: int, folder: Path) -> tuple[RunStatus, str]:
        """The status and reason to record if the job did not close its own report."""
        if code == INTERRUPTED or -code in STOP_SIGNALS:
            return "interrupted", "a signal stopped it"
        shortage = shortage_in(store.read_job(folder, self.name))
        if shortage or code == OUT_OF_ROOM:
            disk_space.mark_full(self.sweep_folder)  # so that no other job starts in vain
        if code == OUT_OF_ROOM:
            return "failed", shortage or "there was no room for its report"
        return "failed", shortage or f"its process {how_it_ended(code)}"

    def _run(self, request: Request, environment: dict[str, str]) -> int:
        sys.path[:] = self.import_path  # this may be a launcher's new process
        with chdir(self.working_folder):
            process = Child(environment=environment, grace_seconds=GRACE_SECONDS)
        try:
            with process:
                return process.call(run_job, request)
        except ChildDiedError as error:
            return error.status

    def _environment(self) -> tuple[dict[str, str], int | None]:
        """The job's variables, and its share of the cores under joblib. Timings use all cores."""
        if self.thread_limits is None:
            return dict(os.environ), None
        limits = thread_limits()
        rest = {name: value for name, value in os.environ.items() if name not in limits}
        share = limits.get("OMP_NUM_THREADS", "")
        return rest | self.thread_limits, int(share) if share.isdigit() else None


def thread_limits() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.endswith("_THREADS")}


def say(number: int, text: str) -> None:
    """Prints a job's line in one write, so that the lines of parallel jobs do not mix."""
    screen = SafeStream(sys.stderr)
    screen.write(f"job {number}: {printable(text)}\n")
    screen.flush()


def _why_abandoned(error: Exception) -> str:
    if type(error).__name__ == "UncompletedJobError":
        return "it reached its time limit. Raise hydra.launcher.timeout_min"
    return describe(error)
