"""torch's profiler, around the actions of the user's own loop."""

from __future__ import annotations

import os
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self, Unpack

import torch

from pipeline.core import configs
from pipeline.core.results import Result, Row
from pipeline.models.device_names import AUTO
from pipeline.models.devices import require_torch_device
from pipeline.profiling.actions.base import CommonOptions, Folder, Profiler
from pipeline.profiling.ops import files
from pipeline.profiling.ops.events import Detail, Preset
from pipeline.profiling.ops.merging import Merged, costliest_first
from pipeline.profiling.ops.torch_loop import LoopRecorder
from pipeline.profiling.ops.torch_recording import is_profiled_on_gpu


class _Options(configs.Options):
    preset: Preset
    shapes: bool | None
    flops: bool | None
    memory: bool | None
    stacks: bool | None
    gzip: bool
    device: str


class TorchProfiler(Profiler):
    """Time, memory and FLOPs by action and by operator, with Chrome traces and flame graphs.

    It records from its `with` block, first action or first step on, in the thread that got there.
    `shapes`, `flops`, `memory` and `stacks` override the `preset`. With `device="auto"`, times are
    the GPU's if the first cycle launched any kernel there.
    """

    kind = "torch"

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        preset: Preset = "standard",
        shapes: bool | None = None,
        flops: bool | None = None,
        memory: bool | None = None,
        stacks: bool | None = None,
        gzip: bool = False,
        device: str = AUTO,
        **common: Unpack[CommonOptions],
    ) -> None:
        super().__init__(dirpath, filename, **common)
        overrides = {"shapes": shapes, "flops": flops, "memory": memory, "stacks": stacks}
        given = {"preset": preset, "gzip": gzip, "device": device, **overrides}
        configs.parse(_Options, given, "TorchProfiler")
        self._detail, self._gzip = Detail.of(preset, **overrides), gzip
        self._recorder = LoopRecorder(self._detail, _is_gpu(device))
        self._merged = Merged()
        self._calls: Counter[str] = Counter()
        self._elsewhere: set[str] = set()  # actions that ran in other threads
        self._files: list[Path] = []
        self._owner: tuple[int, int] | None = None

    def __enter__(self) -> Self:
        self._follow_schedule()
        return self

    def measure(self, action: str) -> _ActionCall | None:
        if not self._is_own_thread():
            self._elsewhere.add(action)
            return None
        return _ActionCall(self, action, self.steps)

    def step(self) -> None:
        if self._is_own_thread():
            self._recorder.step_counts = True
            self._recorder.end_step()
            if self.schedule is not None and self.schedule.ends_cycle(self.steps):
                self._end_cycle()
        super().step()
        self._follow_schedule()

    def result(self) -> Result:
        """Of the cycles that have ended. Without a schedule, asking ends one."""
        if self.schedule is None and self._owner and self._is_own_thread():
            self._end_cycle()
            if self._recorder.is_in_action:
                self._follow_schedule()
        merged = self._merged
        summary = {
            "device": {True: "cuda", False: "cpu", None: None}[self._recorder.on_gpu],
            "steps": merged.steps,
            "cycles": merged.repeats,
            "reason": None if merged.steps else "no step has been recorded in a finished cycle",
            "files": list(self._files),
        }
        shapes = [{"action": row.pop("layer"), **row} for row in merged.shape_rows()]
        return Result(
            kind=self.kind,
            summary=summary,
            tables={
                "actions": self._action_rows(),
                "operators": merged.operator_rows(),
                "shapes": [{k: v for k, v in row.items() if k != "call"} for row in shapes],
            },
        )

    def _action_rows(self) -> list[Row]:
        rows = [
            {"action": action, "count": self._calls.get(action), **self._merged.figures(tally)}
            | {"reason": tally.uncounted}
            for (action, _), tally in costliest_first(self._merged.layers)
        ]
        reason = "its calls in other threads are left out: torch's profiler follows one"
        return rows + [{"action": action, "reason": reason} for action in sorted(self._elsewhere)]

    def _release(self) -> None:
        if not self._is_own_thread():
            return
        self._end_cycle()
        self._owner = None
        if self.dirpath is not None and self._merged.steps:
            files.write_layer_stacks(self._new_file(".actions.folded"), self._merged)
            if self._detail.stacks:
                files.write_python_stacks(self._new_file(".python.folded"), self._merged)

    def _is_own_thread(self) -> bool:
        here = os.getpid(), threading.get_ident()  # a loader's worker inherits the thread's id
        self._owner = self._owner or here
        return self._owner == here

    def _follow_schedule(self) -> None:
        """Bring torch's profiler into the state that the current step calls for."""
        phase = "active" if self.schedule is None else self.schedule.phase(self.steps)
        if phase not in ("warmup", "active") or not self._is_own_thread():
            return
        self._recorder.warm_up()
        if phase == "active" and not self._recorder.is_in_step:
            self._recorder.begin_step(self.steps)

    def _end_cycle(self) -> None:
        if window := self._recorder.end_cycle():
            cycle = f"cycle{self._merged.repeats}"
            self._merged.add(window)
            if self.dirpath is not None:
                path = self._new_file(files.trace_suffix(self._gzip), cycle)
                files.write_trace(path, [window.trace])

    def _resume(self, call: _ActionCall) -> None:
        if self._is_own_thread():  # another one may go on with a generator
            self._follow_schedule()
            self._recorder.enter(call, call.action)

    def _record(self, call: _ActionCall) -> None:
        if self._recorder.is_in_step:
            self._calls[call.action] += 1
            self._recorder.step_counts |= call.first_step == self.steps

    def _new_file(self, suffix: str, *parts: str) -> Path:
        path = self.file(suffix, *parts)
        self._files += [] if path in self._files else [path]
        return path


@dataclass(eq=False)
class _ActionCall:
    profiler: TorchProfiler
    action: str
    first_step: int

    def resume(self) -> None:
        self.profiler._resume(self)

    def pause(self) -> None:
        self.profiler._recorder.leave(self)

    def record(self) -> None:
        self.profiler._record(self)


def _is_gpu(device: str) -> bool | None:
    """None while it depends on what the loop does."""
    if device == AUTO:
        return None if torch.cuda.is_available() else False
    require_torch_device(device)
    return is_profiled_on_gpu(device)
