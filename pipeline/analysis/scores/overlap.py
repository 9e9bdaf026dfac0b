"""Warns when a model is scored on samples that it was trained or calibrated on."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.core.results import Finding
from pipeline.data.batch import Data
from pipeline.models.base import SAVED_DIGEST_BYTES, Model


def overlap_findings(models: Mapping[str, Model], data: Data) -> list[Finding]:
    findings = []
    for name, model in models.items():
        known = model.provenance.fitted_on
        digests = data.digests if known else ()
        seen = sum(digest in known or digest[:SAVED_DIGEST_BYTES] in known for digest in digests)
        if seen:
            count = f"at least {seen}" if model.provenance.fitted_on_more else seen
            findings.append(
                Finding(
                    code="data_overlap",
                    severity="warning",
                    model=name,
                    message=f"{count} of the {data.samples} samples measured here were also used "
                    "to train or calibrate the model, so it may look better here than on new data",
                    advice="Load the data once with split: calibration (or train) and once with "
                    "split: eval.",
                )
            )
    return findings
