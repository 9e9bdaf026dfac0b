"""Notices when a model is judged on samples that it was fitted to."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.results import Finding


def overlap_findings(models: Mapping[str, Model], data: Data) -> list[Finding]:
    findings = []
    for name, model in models.items():
        fitted_on = model.provenance.fitted_on
        seen = sum(digest in fitted_on for digest in data.digests) if fitted_on else 0
        if seen:
            findings.append(
                Finding(
                    code="data_overlap",
                    severity="warning",
                    model=name,
                    message=f"{seen} of the {data.samples} samples measured here were also used to "
                    "train or calibrate the model, so its figures may flatter it",
                    advice="Load the data once with split: calibration (or train) and once with "
                    "split: eval.",
                )
            )
    return findings
