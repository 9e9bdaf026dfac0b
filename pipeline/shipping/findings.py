"""Findings about the samples that a model was calibrated on."""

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
        message="the model was calibrated or fine-tuned on random input, so its ranges do not "
        "suit real data. Its structure and timing are valid, but its accuracy and error figures "
        "are not",
        advice="Before you judge or ship it, run again on real samples: `data=custom "
        "data.path=PATH`.",
    )
    return [finding] if data.source.is_random else []


def calibration_findings(name: str, data: Data) -> list[Finding]:
    distinct = dict(zip(data.digests, data.indices, strict=True))
    count, unit = len(distinct), "distinct sample"
    fewest, enough = _FEWEST_SAMPLES, CALIBRATION_SIZE
    reading, how = data.source.reading, "The samples need no labels"
    if reading and "input_ids" in (data.source.names or ()) and reading.facts.is_causal:
        batches = data.only(list(distinct.values()))
        masks = (it.named.get("attention_mask", it.token_ids >= 0) for it in batches)
        count, unit = sum(int(it.count_nonzero()) for it in masks), "token"
        fewest, enough = _FEWEST_TOKENS, _ENOUGH_TOKENS
        how = "That is about 35 KB of text, which must fit in `calibration_size` windows"
    few = Finding(
        code="few_calibration_samples",
        severity="warning" if count < fewest else "info",
        model=name,
        message=f"the model was calibrated on only {counted(count, unit)}, so its ranges may not "
        "suit other inputs",
        advice=f"Calibrate on {enough:,} or more. {how}. To read them from another file or "
        "folder, set `data.calibration_path=PATH`.",
    )
    return random_input_findings(name, data) or [few] * (count < enough)
