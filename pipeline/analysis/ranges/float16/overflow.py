"""Decides whether a model's float16 overflows change its outputs, and words the finding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pipeline.analysis.ranges.float16.of_onnx import OnnxProbe, holds_float16
from pipeline.analysis.ranges.float16.of_torch import TorchProbe
from pipeline.analysis.ranges.float16.probe import FLOAT16_MAX, Place, Probe
from pipeline.analysis.speed.attempts import not_measured
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, decibels
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.graph.model import GraphModel
from pipeline.models.onnx.model import OnnxModel

_HARMLESS_DB = 40.0


def overflow_findings(name: str, model: Model, data: Data) -> Iterator[Finding]:
    """An overflow that changes no output, as a mask's or a sigmoid's, is no fault."""
    try:
        yield from _search(name, model, data)
    except InputError as error:  # an operator may lack a float32 kernel
        yield not_measured(name, "for float16 overflow", str(error))


def _search(name: str, model: Model, data: Data) -> Iterator[Finding]:
    probe = _probe_of(model)
    if probe is None:
        return
    peaks: dict[Place, float] = {}
    culprit, worst = None, 0.0
    for batch in data.tracked("checking float16"):
        found = probe.overflows(batch)
        peaks |= {place: max(peak, peaks.get(place, 0), key=abs) for place, peak in found.items()}
        if found and culprit is None:
            culprit, worst = _first_harmful(probe, batch, list(found))
    if culprit is None:
        return
    effect = "that changes the output" if worst < math.inf else "the output gets NaN or infinity"
    if isinstance(model, OnnxModel):
        effect += f": the worst sample is left {decibels(worst):.1f} dB" if worst < math.inf else ""
        effect += ". onnxruntime's CPU can hide this, since it computes most operators in float32"
    yield Finding(
        code="float16_overflow",
        severity="warning",
        model=name,
        layer=culprit.layer,
        message=f"{culprit.op} in {culprit.layer or 'the model'} reaches {peaks[culprit]:,.0f}, "
        f"and float16 ends at {FLOAT16_MAX:,.0f}. There it is infinite, and {effect}",
        advice="Keep this layer in float32, with no cast to float16 between its operators, or use "
        "bfloat16. In onnxruntime, give `OnnxModel.convert_float_to_float16` an `op_block_list`.",
    )


def _probe_of(model: Model) -> Probe | None:
    if isinstance(model, OnnxModel):
        return OnnxProbe(model) if holds_float16(model) else None
    stored = model.module.parameters() if isinstance(model, EagerModel | GraphModel) else ()
    return TorchProbe(model) if any(item.dtype == torch.float16 for item in stored) else None


def _first_harmful(probe: Probe, batch: Batch, places: list[Place]) -> tuple[Place | None, float]:
    """The place from which the overflows change the outputs, and the noise that they all leave."""
    true = probe.run(batch, ())

    def noise(count: int) -> float:
        return _worst_noise(true, probe.run(batch, places[:count]), batch)

    if decibels(of_all := noise(len(places))) >= _HARMLESS_DB:
        return None, 0.0
    harmful = (p for n, p in enumerate(places, 1) if decibels(noise(n)) < _HARMLESS_DB)
    return next(harmful, places[-1]), of_all


def _worst_noise(true: Mapping[str, Tensor], found: Mapping[str, Tensor], batch: Batch) -> float:
    """Of any sample in any output."""
    worst, padding = 0.0, Padding(batch)
    for path, expected in true.items():
        if path not in found or expected.shape != found[path].shape:
            return math.inf
        sides = [padding.zeroed(side) for side in (expected, found[path])]
        by_sample = expected.shape[:1] == (len(batch),)
        for one, other in zip(*sides, strict=True) if by_sample else [sides]:
            sums = ErrorSums()
            sums.add(one, other)
            worst = max(worst, sums.noise)
    return worst
