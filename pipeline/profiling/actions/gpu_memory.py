"""How much of a GPU's memory each action takes."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Unpack

import torch

from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.core.results import Result, Row
from pipeline.models import devices
from pipeline.models.device_names import device_type
from pipeline.profiling.actions.base import Folder
from pipeline.profiling.actions.levels import LevelsCall, LevelsTally, method
from pipeline.profiling.actions.schedule import require_count
from pipeline.profiling.actions.tallying import TallyingProfiler, TallyOptions
from pipeline.profiling.memory.gauges import gauge_of, reserved_gauge_of

# A snapshot is slow to write, and a leak would set a new peak at every call.
_PEAK_RATIO_FOR_SNAPSHOT = 1.1


@dataclasses.dataclass
class _Tally(LevelsTally):
    snapshot_peak: int = -1


class GpuMemoryProfiler(TallyingProfiler[_Tally]):
    """Measures the memory that torch allocates and reserves on a CUDA or MPS device, by action.

    The columns are those of `CpuMemoryProfiler`, with `reserved_peak_bytes` and
    `reserved_growth_bytes` for what torch holds whether it is used or not. onnxruntime's memory is
    not seen. Without a GPU the figures are None. `reset_peaks=True` makes every peak exact, but
    resets your own `max_memory_allocated()`.

    On CUDA it can write snapshots for https://pytorch.org/memory_viz, each with the allocator's
    last `history` events. `snapshots` is True or a list of actions, and keeps a snapshot of each
    action's highest call, to within 10%. `snapshot_every=N` writes one every N steps. With either
    option, an action that runs out of memory writes one too.
    """

    kind = "gpu_memory"
    _tally_type = _Tally

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        device: str | torch.device = "auto",
        snapshots: bool | Collection[str] = False,
        snapshot_every: int | None = None,
        history: int = 100_000,
        reset_peaks: bool = False,
        **common: Unpack[TallyOptions],
    ) -> None:
        super().__init__(dirpath, filename, **common)
        if snapshot_every is not None:
            require_count("snapshot_every", snapshot_every, least=1)
        self._keeps_history = bool(snapshots or snapshot_every)
        if self._keeps_history and self.dirpath is None:
            raise InputError("snapshots are written to files, so give a `dirpath`")
        self._snapshot_actions = [snapshots] if isinstance(snapshots, str) else snapshots
        self._snapshot_every = snapshot_every
        self._reset_peaks = reset_peaks
        self._history = require_count("history", history, least=1)
        self._records_history = False  # stays False if the user already records the history
        self._snapshots: dict[Path, None] = {}
        self.device, self._absence = _find_gpu(str(device))

    def step(self) -> None:
        if self._snapshot_every and (self.steps + 1) % self._snapshot_every == 0:
            self.snapshot(f"step{self.steps + 1}")
        super().step()

    def snapshot(self, label: str) -> Path | None:
        """Write a snapshot of the allocator now, and return its path. Returns None except on
        CUDA."""
        if self._why_no_snapshots:
            return None
        path = self.file(".pickle", label)
        torch.cuda.memory._dump_snapshot(str(path))
        self._snapshots[path] = None
        return path

    def result(self) -> Result:
        summary = {
            "steps": self.steps or None,
            "device": self.device,
            "method": None if self._absence else method(gauge_of(self.device), self._reset_peaks),
            "reason": self._why_no_snapshots if self._keeps_history else self._absence,
        }
        snapshots = [{"snapshot": path} for path in self._snapshots]
        tables = {"actions": self._rows(_figures, "rise_bytes"), "snapshots": snapshots}
        return Result(kind=self.kind, summary=summary, tables=tables)

    @property
    def _why_no_snapshots(self) -> str | None:
        is_cuda = device_type(self.device) == "cuda"
        return self._absence or (None if is_cuda else "only CUDA has snapshots")

    def _release(self) -> None:
        if self._records_history:
            torch.cuda.memory._record_memory_history(None)
            self._records_history = False

    def _measurement(self, action: str, tally: _Tally) -> _Call | None:
        if self._absence:
            tally.excuse = self._absence
            return None
        gauges = {"used": gauge_of(self.device), "reserved": reserved_gauge_of(self.device)}
        call = _Call(tally, gauges, self._reset_peaks)
        call.recorded = partial(self._keep, action, tally)
        wants_history = self._keeps_history and not self._why_no_snapshots
        if wants_history and not torch._C._cuda_isHistoryEnabled():
            record = torch.cuda.memory._record_memory_history
            record("all", stacks="python", max_entries=self._history)
            self._records_history = True
        return call

    def _keep(self, action: str, tally: _Tally, ran_out: bool) -> None:
        chosen, peak = self._snapshot_actions, tally.used.peak_bytes
        if ran_out and self._keeps_history:
            self.snapshot(f"{action}-out_of_memory")
        is_chosen = chosen if isinstance(chosen, bool) else action in chosen
        if is_chosen and peak > tally.snapshot_peak * _PEAK_RATIO_FOR_SNAPSHOT:
            tally.snapshot_peak = peak
            self.snapshot(action)


class _Call(LevelsCall):
    """The allocator counts on the host, so there is no need to wait for the device."""

    recorded: Callable[[bool], None]  # its argument says whether the call ran out of memory

    def pause(self) -> None:
        super().pause()
        self._ran_out = isinstance(sys.exception(), torch.OutOfMemoryError)

    def record(self) -> None:
        super().record()
        self.recorded(self._ran_out)


def _find_gpu(name: str) -> tuple[str, str | None]:
    """The device, and why it cannot be measured, if it cannot."""
    device = devices.resolve(name)
    if device_type(device) == "cpu":
        return device, "torch finds no GPU" if name == "auto" else "the device is not a GPU"
    try:
        devices.require_torch_device(device)
    except DeviceAbsentError as error:
        return device, str(error)
    # A rank of a distributed job has chosen its GPU with `set_device`.
    is_open = name in ("auto", "cuda") and device_type(device) == "cuda"
    return f"cuda:{torch.cuda.current_device()}" if is_open else device, None


def _figures(tally: _Tally) -> Row:
    peak, growth = tally.reserved.peak_bytes, tally.reserved.growth_bytes
    own = tally.figures(reserved_peak_bytes=peak, reserved_growth_bytes=growth)
    return own | {"reason": tally.reason}
