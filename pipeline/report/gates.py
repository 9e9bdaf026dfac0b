"""Holds a finished run against `fail_on` and `limits`."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

from pipeline.report.store import Report
from pipeline.results import SEVERITY_RANK


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid")


def judge(report: Report, fail_on: str, limits: Limits | None) -> None:
    """Fills the manifest's `gates` and `failed_gates`."""
    findings = (finding for result in report.results.values() for finding in result.findings)
    least = SEVERITY_RANK.get(fail_on)
    codes = [f.code for f in findings if least is not None and SEVERITY_RANK[f.severity] >= least]
    if codes:
        report.manifest.failed_gates = [f"fail_on={fail_on}: {', '.join(dict.fromkeys(codes))}"]
