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
RunStatus = Literal["running", "ok", "failed", "interrupted"]
Decision = Literal["ship", "check", "reject"]
DECISIONS = get_args(Decision)  # the best first

_SAME_START_SECONDS = 2.0


class ProfilerRecord(BaseModel):
    """The profiler that the config put on a stage."""

    kind: str
    files: list[str] = Field(default_factory=list)  # within the stage's folder
    reason: str | None = None  # why it measured nothing, or not all


class StageRecord(BaseModel):
    """How one stage went."""

    kind: str
    status: Literal["ok", "cached", "failed", "skipped"]
    reason: str | None = None
    seconds: float = 0.0
    started: str | None = None
    ended: str | None = None
    waited_seconds: float = 0.0  # for its turn on the host, before it started
    alone: bool | None = None  # of a stage that timed: whether the host lock kept others away
    peak_bytes: int | None = None  # the resident memory of the run's own process
    rise_bytes: int | None = None  # how far that is above where the stage began
    memory_reason: str | None = None  # why a stage that ran has neither
    profiler: ProfilerRecord | None = None
    cache_key: str | None = None  # of a stage that makes a model
    cache_reason: str | None = None  # why such a stage was not cached, or its entry not used

    @property
    def succeeded(self) -> bool:
        return self.status in ("ok", "cached")


class Candidate(BaseModel):
    """The decision on one model that could be shipped."""

    model: str
    decision: Decision
    reason: str
    file: str | None  # within the report, or the path as given


class Pick(BaseModel):
    """A file to ship, and what to run it on."""

    job: int
    model: str
    runtime: str
    file: str  # within the sweep's report, or the path as given


class Choice(BaseModel):
    """What to ship, of the jobs of a sweep that differ only in their runtime."""

    settings: dict[str, str | None]  # their values of the other swept keys
    jobs: list[int]
    comparison: str | None  # the folder of the run that measured their files together
    host: str | None  # where that ran
    ship: list[Pick]  # the fastest first. Several tie, and none means that no choice was made
    noise: str | None = None  # why the timing should be repeated
    reason: str

    @property
    def picked(self) -> str:
        return " or ".join(sorted(f"{it.model} on {it.runtime}" for it in self.ship))

    @property
    def is_settled(self) -> bool:
        return bool(self.ship) and not self.noise

    @property
    def where(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


class JobRecord(BaseModel):
    """One job of a sweep. Its own report is in `jobs/<number>`."""

    number: int
    overrides: list[str]
    status: RunStatus
    reason: str | None = None

    @property
    def settings(self) -> dict[str, str]:
        """Its overrides by key, without quotes."""
        pairs = (item.lstrip("+").partition("=") for item in self.overrides)
        return {key: re.sub(r"""^(['"])(.*)\1$""", r"\2", value) for key, _, value in pairs}


def swept_keys(jobs: list[JobRecord]) -> list[str]:
    """Those whose values differ between the jobs."""
    settings = [job.settings for job in jobs if job.overrides]
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({own.get(key) for own in settings}) > 1]


class Process(BaseModel):
    """Who writes a run, so that a dead one is not taken for running."""

    host: str = Field(default_factory=platform.node)
    pid: int = Field(default_factory=os.getpid)
    started: float = Field(default_factory=lambda: psutil.Process().create_time())

    def is_dead(self) -> bool:
        if self.host != platform.node():
            return False  # there is no telling from here
        try:
            process = psutil.Process(self.pid)
            is_another = abs(process.create_time() - self.started) > _SAME_START_SECONDS
            return is_another or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True


class Manifest(BaseModel):
    """The record of one run or sweep."""

    name: str
    status: RunStatus = "running"
    reason: str | None = None  # why it ended early: a crash, a time limit, a launcher's fault
    started: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float | None = None
    waited_seconds: float = 0.0
    command: list[str] = Field(default_factory=list)  # the program and its config flags
    overrides: list[str] = Field(default_factory=list)
    verdict: str | None = None
    verdict_title: str | None = None  # the verdict without its figures
    failed_gates: list[str] = Field(default_factory=list)
    gates: list[Gate] = Field(default_factory=list)
    candidates: list[Candidate] = Field(default_factory=list)
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    needs: dict[str, list[str]] = Field(default_factory=dict)  # the stages that each one reads
    stages_left: dict[str, str] = Field(default_factory=dict)  # their kinds, only while it runs
    jobs: list[JobRecord] | None = None  # only a sweep has them
    choices: list[Choice] = Field(default_factory=list)  # only a sweep over runtimes has them
    environment: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Any] = Field(default_factory=dict)
    process: Process | None = None  # only while it runs

    @property
    def kinds(self) -> dict[str, str]:
        """Of every stage, run or still to come."""
        return {
            stage_id: record.kind for stage_id, record in self.stages.items()
        } | self.stages_left
