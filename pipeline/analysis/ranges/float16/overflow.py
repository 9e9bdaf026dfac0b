"""Decides whether a model's float16 overflows change its outputs, and words the finding."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from pipeline.analysis.ranges.float16 import probes
from pipeline.analysis.ranges.float16.probes import FLOAT16_MAX, Place, Probe, Run
from pipeline.analysis.speed.attempts import not_measured
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, decibels
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model

_HARMLESS_DB = 40.0
_PROBES: dict[str, Callable[[Any, Batch], Probe | None]] = {  # by form
    "onnx": probes.onnx_probe,
    "xml": probes.xml_probe,
}


def overflow_findings(name: str, model: Model, data: Data) -> Iterator[Finding]:
    """A finding if an overflow changes the outputs. One in a mask or a sigmoid usually does not."""
    try:
        yield from _search(name, model, data)
    except InputError as error:  # an operator may lack a float32 kernel
        yield not_measured(name, "for float16 overflow", str(error))


def _search(name: str, model: Model, data: Data) -> Iterator[Finding]:
    probe = _PROBES.get(model.form, probes.torch_probe)(model, data.first())
    if probe is None:
        return
    peaks: dict[Place, float] = {}
    culprit, worst = None, 0.0
    for batch in data.tracked("checking float16"):
        true = probe(batch, ())
        peaks |= {at: max(peak, peaks.get(at, 0), key=abs) for at, peak in true.overflows.items()}
        if true.overflows and culprit is None:
            culprit, worst = _first_harmful(probe, batch, true)
    if culprit is None:
        return
    effect = "that changes the output" if worst < math.inf else "the output gets NaN or infinity"
    if model.form in _PROBES:
        effect += (
            f": the worst sample has an SQNR of {decibels(worst):.1f} dB"
            if worst < math.inf
            else ""
        )
        effect += ". onnxruntime's CPU can hide this, since it computes most operators in float32"
    yield Finding(
        code="float16_overflow",
        severity="warning",
        model=name,
        layer=culprit.layer,
        message=f"{culprit.op} in {culprit.layer or 'the model'} reaches {peaks[culprit]:,.0f}, "
        f"but the largest float16 is {FLOAT16_MAX:,.0f}. The value becomes infinite, and {effect}",
        advice="Keep this layer in float32, with no cast to float16 between its operators, or use "
        "bfloat16. In onnxruntime, give `OnnxModel.convert_float_to_float16` an `op_block_list`.",
    )


def _first_harmful(probe: Probe, batch: Batch, true: Run) -> tuple[Place | None, float]:
    """The first operation whose overflow changes the outputs, and the noise from all overflows."""
    places = list(true.overflows)

    def noise(last: int) -> float:
        return _worst_noise(true.outputs, probe(batch, places[: last + 1]).outputs, batch)

    if decibels(of_all := noise(len(places))) >= _HARMLESS_DB:
        return None, 0.0
    earlier = range(len(places) - 1)
    return places[bisect(earlier, False, key=lambda n: decibels(noise(n)) < _HARMLESS_DB)], of_all


def _worst_noise(true: Mapping[str, Tensor], found: Mapping[str, Tensor], batch: Batch) -> float:
    """The largest noise of any sample in any output."""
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
