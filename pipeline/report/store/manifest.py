"""The record of one run or sweep: `manifest.json`."""

from __future__ import annotations

import os
import platform
import re
from datetime import UTC, datetime
from typing import Any, Literal, get_args

import psutil
from pydantic import BaseModel, Field

from pipeline.core.results import Gate

SCHEMA = 1
FROM_PYTHON = "quantscope.run"  # the program in the `command` of a run that Python started
RunStatus = Literal["running", "ok", "failed", "interrupted"]
Decision = Literal["ship", "check", "reject"]
DECISIONS = get_args(Decision)  # the best first

_SAME_START_SECONDS = 2.0


class ProfilerRecord(BaseModel):
    """The profiler that the config put on a stage."""

    kind: str
    files: list[str] = Field(default_factory=list)  # within the stage's folder
    reason: str | None = None  # why it measured nothing, or only a part


class StageRecord(BaseModel):
    """An entry of `stages`: how one stage went."""

    kind: str
    status: Literal["ok", "cached", "failed", "skipped"] = Field(
        description="`ok`, `cached`, `failed` or `skipped`"
    )
    reason: str | None = None
    seconds: float = 0.0
    started: str | None = None
    ended: str | None = None
    waited_seconds: float = Field(0.0, description="Time spent waiting for a turn on the host")
    alone: bool | None = Field(
        None, description="For a timing, whether other runs were kept off the host"
    )
    peak_bytes: int | None = Field(None, description="Peak resident memory of the run's process")
    rise_bytes: int | None = Field(None, description="How far that memory rose in the stage")
    memory_reason: str | None = Field(None, description="Why memory was not measured")
    profiler: ProfilerRecord | None = None
    cache_key: str | None = None  # only for a stage that makes a model
    cache_reason: str | None = Field(
        None, description="Why the stage was not cached, or its entry was not used"
    )

    @property
    def succeeded(self) -> bool:
        return self.status in ("ok", "cached")


class Candidate(BaseModel):
    """The decision on a model: `ship`, `check` or `reject`."""

    model: str
    decision: Decision
    reason: str
    file: str | None = Field(description="Relative to the report, or the path as given")


class Pick(BaseModel):
    """A file to ship, and what to run it on."""

    job: int
    model: str
    runtime: str
    file: str = Field(description="Relative to the sweep's report, or the path as given")


class Choice(BaseModel):
    """What to ship, among sweep jobs that differ only in their runtime."""

    settings: dict[str, str | None] = Field(description="The jobs' values of the other swept keys")
    jobs: list[int]
    comparison: str | None = Field(
        description="The folder of the run that measured their files together"
    )
    host: str | None  # where the comparison ran
    ship: list[Pick] = Field(
        description="The choice, and then any that tie with it in speed. Empty if none was made"
    )
    noise: str | None = Field(None, description="Why the timing should be repeated")
    reason: str

    @property
    def picked(self) -> str:
        return f"{self.ship[0].model} on {self.ship[0].runtime}" if self.ship else ""

    @property
    def is_settled(self) -> bool:
        return bool(self.ship) and not self.noise

    @property
    def where(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


class JobRecord(BaseModel):
    """One job of a sweep."""

    number: int
    overrides: list[str]
    status: RunStatus
    reason: str | None = None

    @property
    def settings(self) -> dict[str, str]:
        """The job's overrides by key, without quotes."""
        pairs = (item.lstrip("+").partition("=") for item in self.overrides)
        return {key: re.sub(r"""^(['"])(.*)\1$""", r"\2", value) for key, _, value in pairs}


def swept_keys(jobs: list[JobRecord]) -> list[str]:
    """The config keys whose values differ between the jobs."""
    settings = [job.settings for job in jobs if job.overrides]
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({own.get(key) for own in settings}) > 1]


class Process(BaseModel):
    """The process that is writing the report."""

    host: str = Field(default_factory=platform.node)
    pid: int = Field(default_factory=os.getpid)
    started: float = Field(default_factory=lambda: psutil.Process().create_time())

    def is_dead(self) -> bool:
        if self.host != platform.node():
            return False  # another host's processes cannot be checked
        try:
            process = psutil.Process(self.pid)
            is_another = abs(process.create_time() - self.started) > _SAME_START_SECONDS
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True


class Manifest(BaseModel):
    """The record of one run or sweep."""

    name: str
    status: RunStatus = Field(
        "running",
        description="`running`, `ok`, `failed` or `interrupted`. A failed gate leaves it `ok`",
    )
    reason: str | None = Field(None, description="Why the run ended early")
    started: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float | None = None
    waited_seconds: float = 0.0
    command: list[str] = Field(default_factory=list, description="The program and its config flags")
    overrides: list[str] = Field(default_factory=list)
    verdict: str | None = None
    verdict_title: str | None = Field(None, description="The verdict without its figures")
    failed_gates: list[str] = Field(
        default_factory=list, description="Each reason why the exit status was 3"
    )
    gates: list[Gate] = Field(default_factory=list)
    candidates: list[Candidate] = Field(default_factory=list)
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    needs: dict[str, list[str]] = Field(
        default_factory=dict, description="The stages that each stage reads"
    )
    stages_left: dict[str, str] = Field(
        default_factory=dict, description="While it runs, the stages still to come"
    )
    jobs: list[JobRecord] | None = Field(None, description="Null except in a sweep")
    choices: list[Choice] = Field(default_factory=list)  # only a sweep over runtimes has them
    environment: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Any] = Field(default_factory=dict)
    process: Process | None = None  # only while it runs

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of every stage, whether it has run or is still to come."""
        return {
            stage_id: record.kind for stage_id, record in self.stages.items()
        } | self.stages_left
