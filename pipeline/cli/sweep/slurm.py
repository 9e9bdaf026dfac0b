"""Asks Slurm about jobs. submitit asks sacct, and so waits for ever where accounting is off."""

from __future__ import annotations

import subprocess
from collections.abc import Collection
from dataclasses import dataclass

_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "FORGOTTEN",
)
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class State:
    name: str
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED


def states(ids: Collection[str]) -> dict[str, State]:
    """Each job's state. Empty if the controller does not answer, since the jobs may still run."""
    arrays = ",".join(sorted({job_id.partition("_")[0] for job_id in ids}))
    answer = _call("squeue", "-h", "--array", "--states=all", "-o", "%i|%T|%r", "-j", arrays)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return {}
    lines = (line.strip().split("|", 2) for line in answer.stdout.splitlines())
    listed = {fields[0]: State(*fields[1:]) for fields in lines if len(fields) == 3}
    # Slurm forgets a job some minutes after its end.
    return {job_id: listed.get(job_id, State("FORGOTTEN")) for job_id in ids}


def cancel(ids: Collection[str]) -> str | None:
    """Cancels the jobs. Returns scancel's error message if it failed."""
    answer = _call("scancel", *ids)
    return answer.stderr.strip() if answer.returncode else None


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
