"""What is wrong with the samples that a model was calibrated on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core.results import Finding
from pipeline.report.formats import counted
from pipeline.shipping.options import CALIBRATION_SIZE

if TYPE_CHECKING:
    from pipeline.data.batch import Data

_FEWEST_SAMPLES = 16


def random_input_findings(name: str, data: Data) -> list[Finding]:
    finding = Finding(
        code="random_calibration",
        severity="warning",
        model=name,
        message="it was fitted to random input, so its ranges do not suit real data. Its "
        "structure and timing hold; its accuracy and error figures do not",
        advice="Before you judge or ship it, run again on real samples: data=custom data.path=...",
    )
    return [finding] if data.source.is_random else []


def calibration_findings(name: str, data: Data) -> list[Finding]:
    count = len(set(data.digests))
    few = Finding(
        code="few_calibration_samples",
        severity="warning" if count < _FEWEST_SAMPLES else "info",
        model=name,
        message=f"it was calibrated on only {counted(count, 'distinct sample')}, so its ranges "
        "may not suit other inputs",
        advice=f"Calibrate on {CALIBRATION_SIZE} or more. They need no labels, and "
        "data.calibration_path=... takes them from another file or folder.",
    )
    return random_input_findings(name, data) or [few] * (count < CALIBRATION_SIZE)
