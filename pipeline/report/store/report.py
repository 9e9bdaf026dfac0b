"""A stored report in memory: its stages' results, the models that they made, and how it ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from pipeline.core.results import Finding, Result
from pipeline.report.store.manifest import JobRecord, Manifest

STAGES_FOLDER, JOBS_FOLDER, COMPARISONS_FOLDER = "stages", "jobs", "comparisons"


class ModelFacts(BaseModel):
    """The facts that a stage's summary gives about the model that it made or loaded."""

    form: str
    precision: str
    simulated: bool | None = None
    half_precision: bool | None = None
    rounded_weights: bool | None = None
    quantization_id: str | None = None
    file: str | None = None

    @property
    def is_quantized(self) -> bool:
        return self.precision != "float"

    @property
    def is_deployed(self) -> bool:
        """Whether it is a runtime's file, rather than a torch model."""
        return self.form not in ("eager", "graph")

    @property
    def is_simulation(self) -> bool:
        if self.simulated is not None:
            return self.simulated
        return self.precision == "fake_quantized" or (self.form == "graph" and self.is_quantized)


@dataclass
class Report:
    folder: Path
    manifest: Manifest
    results: dict[str, Result] = field(default_factory=dict)
    jobs: dict[int, Report] = field(default_factory=dict)
    comparisons: dict[int, Report] = field(default_factory=dict)  # in a sweep over runtimes

    @property
    def is_job(self) -> bool:
        return self.folder.parent.name == JOBS_FOLDER and self.folder.name.isdigit()

    @property
    def is_sweep(self) -> bool:
        return self.manifest.jobs is not None

    @property
    def runs(self) -> dict[int, Report]:
        """A sweep's jobs, or the one run."""
        return self.jobs or {0: self}

    @property
    def title(self) -> str:
        part, number = self.folder.parent.name, self.folder.name
        if self.is_job or (part == COMPARISONS_FOLDER and number.isdigit()):
            return f"{self.manifest.name} {self.folder.parents[1].name}, {part[:-1]} {number}"
        return f"{self.manifest.name} {self.folder.name}"

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results.values() for finding in result.findings]

    def of_kind(self, kind: str) -> dict[str, Result]:
        return {stage: result for stage, result in self.results.items() if result.kind == kind}

    def model(self, stage: str | None) -> ModelFacts | None:
        """The facts about a stage's model, or None if the stage gave no model."""
        summary = self.results[stage].summary if stage in self.results else {}
        is_model = all(isinstance(summary.get(key), str) for key in ("form", "precision"))
        return ModelFacts.model_validate(summary) if is_model else None

    def is_quantized(self, stage: str | None) -> bool:
        return bool((facts := self.model(stage)) and facts.is_quantized)

    def is_given(self, stage: str) -> bool:
        return self.manifest.kinds.get(stage) == "load_model"

    def models_read_by(self, stage: str) -> list[str]:
        kinds = self.manifest.kinds
        return [it for it in self.manifest.needs.get(stage, ()) if kinds.get(it) != "load_data"]

    def sources(self, stage: str) -> set[str]:
        """The stage, and every stage that it needed."""
        found, pending = {stage}, [stage]
        while pending:
            new = set(self.manifest.needs.get(pending.pop(), ())) - found
            found |= new
            pending += new
        return found

    def path_to(self, model: str) -> list[str]:
        """The chain of models that led to this one, starting with the loaded model."""
        path = [model]
        while (read := self.models_read_by(path[0])) and read[0] not in path:
            path.insert(0, read[0])
        return path

    def problems(self, with_skipped: bool = True) -> list[str]:
        """Any failure outside the stages, then the stages that failed or skipped themselves."""
        manifest = self.manifest
        stages: dict[tuple[str, str | None], list[str]] = {}
        for stage, it in manifest.stages.items():
            skipped_itself = it.status == "skipped" and stage in self.results
            if it.status == "failed" or (with_skipped and skipped_itself):
                stages.setdefault((it.status, it.reason), []).append(stage)
        by_status = sorted(stages.items(), key=lambda item: item[0][0])
        lines = [f"{', '.join(ids)} {status}: {reason}" for (status, reason), ids in by_status]
        is_told = any(it.reason == manifest.reason for it in manifest.stages.values())
        return [manifest.reason, *lines] if manifest.reason and not is_told else lines

    @property
    def first_problem(self) -> str | None:
        """Why the run failed or is missing figures. None if it is complete."""
        stopped = "it was stopped before its end" if self.manifest.status == "interrupted" else None
        return next(iter(self.problems()), stopped)

    def job_records(self) -> list[JobRecord]:
        """Each job's current state, from its own report, since a job may outlive the sweep."""
        planned = {record.number: record for record in self.manifest.jobs or []}
        records = {}
        for number, job in self.jobs.items():
            overrides = job.manifest.overrides or getattr(planned.get(number), "overrides", [])
            status, reason = job.manifest.status, job.first_problem
            records[number] = JobRecord(
                number=number, overrides=overrides, status=status, reason=reason
            )
        # Under `shuffle`, the launcher's order is not the planned one.
        unused = [record.overrides for record in planned.values()]
        for record in records.values():
            if record.overrides in unused:
                unused.remove(record.overrides)
        for number, plan in ((n, it) for n, it in planned.items() if n not in self.jobs):
            at = unused.index(plan.overrides) if plan.overrides in unused else 0
            status = self.manifest.status if plan.status == "running" else plan.status
            absent = "it has not started" if status == "running" else "it never started"
            records[number] = JobRecord(
                number=number,
                overrides=unused.pop(at) if unused else plan.overrides,
                status="failed" if status == "ok" else status,
                reason=plan.reason or absent,
            )
        return [records[number] for number in sorted(records)]
