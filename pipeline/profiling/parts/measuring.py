"""Times a module alone, and measures its memory."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.state import frozen, torch_threads
from pipeline.profiling.memory.holdings import bytes_of
from pipeline.profiling.memory.onnx_usage import onnx_usage
from pipeline.profiling.memory.peak import measure_peak
from pipeline.profiling.memory.torch_usage import weight_bytes
from pipeline.profiling.memory.usage import Usage
from pipeline.profiling.parts.finding import Part
from pipeline.profiling.parts.lengths import Axes, at_length
from pipeline.profiling.parts.onnx_parts import Cut, cut_out
from pipeline.profiling.parts.torch_parts import ModuleCall
from pipeline.profiling.timing import timed
from pipeline.profiling.timing.calls import time_call
from pipeline.profiling.timing.rounds import Subject
from pipeline.profiling.timing.settings import Budget, CudaLaunch
from pipeline.profiling.timing.timed import Timing
from pipeline.profiling.timing.timers import Call, Timer


@dataclass(frozen=True)
class Effort:
    threads: int
    budget: Budget


@dataclass(frozen=True)
class PartFigures:
    timing: Timing
    usage: Usage


def measure_part(
    part: Part, batch: Batch, axes: Axes, length: int | None, effort: Effort, model: Model
) -> PartFigures:
    batch = batch if length is None else at_length(batch, axes, length)
    if not isinstance(part, Cut):
        return _torch_figures(part(model, batch), model.device, effort)
    assert isinstance(model, OnnxModel)
    alone, inputs = cut_out(part, model, batch)
    with alone.backend.timed_call(alone, inputs, effort.threads) as call:
        timing = _timing(call, "cpu", effort)  # its run returns only when its device is done
    return PartFigures(timing, onnx_usage(alone, inputs, effort.threads))


def _torch_figures(call: ModuleCall, device: str, effort: Effort) -> PartFigures:
    with (
        torch.inference_mode(False),  # whose tensors do not show that they were written to
        frozen(call.module, fast_attention=True),
        torch_threads(effort.threads),
    ):
        if call.changes_arguments():
            timing = _timing_on_copies(call, device, effort)
        else:
            timing = _timing(call.fresh(), device, effort)
        activations = measure_peak(call.fresh, device, warmup=0)
        weights = weight_bytes(call.module, device)
    return PartFigures(timing, Usage(weights, bytes_of((call.args, call.kwargs)), activations))


def _timing(call: Call, device: str, effort: Effort) -> Timing:
    return time_call(call, device=device, threads=effort.threads, **vars(effort.budget))


def _timing_on_copies(call: ModuleCall, device: str, effort: Effort) -> Timing:
    timer = _OnCopies(timed.torch_timer(device, CudaLaunch()), call)
    subject = Subject([call.fresh()], timer), timed.Record(timer=timer.name, sync=timer.sync)
    records = timed.finish({"module": subject}, effort.budget)
    return dict(timed.timings(records, device, effort.threads))["module"]


class _OnCopies:
    """A timer that gives every call arguments of its own, copied before the clock starts."""

    def __init__(self, timer: Timer, call: ModuleCall) -> None:
        self.name, self.sync = timer.name, timer.sync
        self._timer, self._call = timer, call

    def active(self) -> AbstractContextManager[Any]:
        return self._timer.active()

    def time(self, call: Call, most: int) -> list[float]:
        return self._timer.time(self._call.fresh(), 1)
