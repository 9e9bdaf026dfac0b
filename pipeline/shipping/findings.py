"""What is wrong with the samples that a model was calibrated on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core.results import Finding
from pipeline.report.formats import counted
from pipeline.shipping.options import CALIBRATION_SIZE

if TYPE_CHECKING:
    from pipeline.data.batch import Data

_FEWEST_SAMPLES = 16
_FEWEST_TOKENS, _ENOUGH_TOKENS = 2048, 8192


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
    reading, is_text = data.source.reading, "input_ids" in (data.source.names or ())
    if reading and is_text and reading.facts.is_causal:
        return random_input_findings(name, data) or _few_tokens(name, data)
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


def _few_tokens(name: str, data: Data) -> list[Finding]:
    distinct = data.only(list(dict(zip(data.digests, data.indices, strict=True)).values()))
    masks = (it.named.get("attention_mask", it.token_ids >= 0) for it in distinct)
    count = sum(int(it.count_nonzero()) for it in masks)
    few = Finding(
        code="few_calibration_samples",
        severity="warning" if count < _FEWEST_TOKENS else "info",
        model=name,
        message=f"it was calibrated on only {count:,} tokens, so it may not suit other text",
        advice=f"Calibrate on {_ENOUGH_TOKENS:,} or more, which is about 35 KB of text. "
        "data.calibration_path=... takes them from another file.",
    )
    return [few] * (count < _ENOUGH_TOKENS)
