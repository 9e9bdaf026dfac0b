"""A report as JUnit XML, which CI servers show: a test case for each stage and each gate."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from pipeline.core.errors import InputError, with_home
from pipeline.core.redaction import redact
from pipeline.report.decisions.figures import figures_in
from pipeline.report.decisions.wording import quality_words
from pipeline.report.store import atomic
from pipeline.report.store import files as store
from pipeline.report.store.manifest import Manifest
from pipeline.report.views.digest import task_text

Outcome = Literal["failure", "error", "skipped"]

# XML 1.0 has no way to write these, not even escaped.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_STAGE_OUTCOMES: dict[str, Outcome] = {"failed": "error", "skipped": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Case:
    group: str
    name: str
    outcome: Outcome | None = None
    message: str = ""
    seconds: float = 0.0
    output: str = ""


def require_writable(path: Path) -> Path:
    """Refuses a path that cannot be written. It is also called before a run, to fail early."""
    path = with_home(path)
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises where access is denied
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'junit.xml'}.")
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is not a folder that can be written.")
    return path


def write_junit(report: store.Report, path: Path) -> None:
    path = require_writable(path)
    try:
        atomic.write_text(path, junit_xml(report))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def write_refusal(reason: str, path: Path) -> None:
    """Records a refused run as an error, or the previous run's passing file would remain."""
    manifest = Manifest(name="quantscope", status="failed", reason=redact(reason))
    write_junit(store.Report(Path("refused"), manifest), path)


def junit_xml(report: store.Report) -> str:
    """A suite for the run, and in a sweep one for each job."""
    root = ElementTree.Element("testsuites", name=_text(report.title))
    suites = [(report, report.manifest.name)]
    suites += [(job, f"{report.manifest.name}.job{number}") for number, job in report.jobs.items()]
    everything: list[_Case] = []
    for own, name in suites:
        cases = list(_cases(own))
        everything += cases
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            _totals(cases),
            name=_text(name),
            timestamp=_text(own.manifest.started),
        )
        for case in cases:
            _add_case(suite, name, case)
    root.attrib |= _totals(everything)
    ElementTree.indent(root)
    # In ASCII, with character references, so that no pipe's encoding can spoil it.
    body = ElementTree.tostring(root, encoding="us-ascii").decode()
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _cases(report: store.Report) -> Iterator[_Case]:
    manifest = report.manifest
    for stage_id, record in manifest.stages.items():
        findings = report.results[stage_id].findings if stage_id in report.results else []
        alarms = (f"{f.severity} {f.code}: {f.message}" for f in findings if f.severity != "info")
        said = "\n".join([*_scores(report, stage_id), *alarms])
        outcome = _STAGE_OUTCOMES.get(record.status)
        yield _Case("stages", stage_id, outcome, record.reason or "", record.seconds, said)
    for stage_id in manifest.stages_left:
        yield _Case("stages", stage_id, "skipped", "it has not run")
    for job in report.job_records():
        outcome = None if job.status == "ok" else "error"
        overrides = " ".join(job.overrides)
        yield _Case(
            "jobs", f"job {job.number}", outcome, job.reason or job.status, output=overrides
        )
    for gate in manifest.gates:
        outcome = None if gate.passed else "failure"
        yield _Case("gates", gate.name, outcome, gate.message, output=gate.message * gate.passed)
    # A run that was cut short has no failed stage, and must not look green.
    is_blamed = any(record.status == "failed" for record in manifest.stages.values())
    if manifest.status != "ok" and not (is_blamed and manifest.status == "failed"):
        why = report.first_problem
        yield _Case(
            "run", "complete", "error", f"the run is {manifest.status}" + f": {why}" * bool(why)
        )


def _scores(report: store.Report, stage: str) -> Iterator[str]:
    """A line of scores for each model. The last model comes first, as it is the one to ship."""
    groups = figures_in(report, stage) if stage in report.results else []
    scored = [it for it in groups if it.about == "quality" and it.model != it.reference]
    yield from (f"{it.model}: {', '.join(quality_words(it))}" for it in scored[::-1] if it.main)
    if scored and (task := task_text(report.results[stage].summary)):
        yield f"Task: {task}"


def _totals(cases: list[_Case]) -> dict[str, str]:
    counts = {key: sum(case.outcome == kind for case in cases) for key, kind in _COUNTS.items()}
    totals = {"tests": len(cases), **counts, "time": f"{sum(case.seconds for case in cases):.3f}"}
    return {key: str(value) for key, value in totals.items()}


def _add_case(suite: ElementTree.Element, suite_name: str, case: _Case) -> None:
    element = ElementTree.SubElement(
        suite,
        "testcase",
        classname=_text(f"{suite_name}.{case.group}"),
        name=_text(case.name),
        time=f"{case.seconds:.3f}",
    )
    if case.outcome:
        message = _text(case.message)
        ElementTree.SubElement(element, case.outcome, message=message).text = message
    if case.output:
        ElementTree.SubElement(element, "system-out").text = _text(case.output)


def _text(text: str) -> str:
    return _FORBIDDEN.sub("?", text)
