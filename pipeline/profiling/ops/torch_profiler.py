"""torch's profiler, around the actions of the user's own loop."""

from __future__ import annotations

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, Unpack

import torch

from pipeline.core import configs
from pipeline.core.results import Result
from pipeline.models.device_names import AUTO
from pipeline.models.devices import require_torch_device
from pipeline.models.scopes import Scope
from pipeline.profiling.actions.base import CommonOptions, Folder, Profiler
from pipeline.profiling.ops.events import Detail, Event, Preset, Window
from pipeline.profiling.ops.merging import Merged, costliest_first, trace_suffix, write_trace
from pipeline.profiling.ops.torch_events import EventMaker
from pipeline.profiling.ops.torch_trace import Recording, Span, Step, is_profiled_on_gpu, read_steps

NO_ACTION = "<no action>"


class _Options(configs.Options):
    preset: Preset
    overrides: dict[str, bool | None]
    gzip: bool
    device: str


class TorchProfiler(Profiler):
    """Measures time, memory and FLOPs by action and by operator, with torch's profiler.

    `result()` has the tables `actions`, `operators` and `shapes`. An action's time leaves out its
    nested actions, and what runs outside any action is `<no action>`. `preset`, `shapes`, `flops`,
    `memory`, `stacks` and `gzip` are as in `profile_ops`. With a `dirpath`, each cycle's Chrome
    trace is written as it ends, and `close()` adds the summary and the `.folded` stacks.

    - Recording begins at the `with` block, the first action or the first step. Call `step()` at the
      end of each step. What follows the last one counts only if a whole action runs in it.
    - Without a `schedule`, torch holds everything in memory until `result()`, `summary()` or
      `close()`. Give a long loop a schedule.
    - With `device="auto"`, times are the GPU's if the first cycle launched a kernel there. The
      GPU's idle time is not shown.
    - torch has one profiler for each process, and it follows one thread. A second profiler is
      refused, and the actions of other threads are listed without figures.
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
        given = {"preset": preset, "gzip": gzip, "device": device, "overrides": overrides}
        configs.parse(_Options, given, "TorchProfiler")
        self._detail, self._gzip = Detail.of(preset, **overrides), gzip
        self._on_gpu = _is_gpu(device)
        self._merged, self._calls = Merged(), Counter[str]()
        self._elsewhere: set[str] = set()  # actions that ran in other threads
        self._files: dict[Path, None] = {}
        self._owner: tuple[int, int] | None = None
        self._recording: Recording | None = None
        self._step: ExitStack | None = None  # the mark of a step that is being recorded
        self._step_counts = False  # the code after a loop's last step is usually not a step
        self._open: list[_ActionCall] = []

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
            self._step_counts = True
            self._end_step()
            if self.schedule is not None and self.schedule.ends_cycle(self.steps):
                self._end_cycle()
        super().step()
        self._follow_schedule()

    def result(self) -> Result:
        """The result of the cycles that have ended. Without a schedule, this call ends the
        cycle."""
        if self.schedule is None and self._owner and self._is_own_thread():
            self._end_cycle()
            if self._open:
                self._follow_schedule()
        merged = self._merged
        summary = {
            "device": {True: "cuda", False: "cpu", None: None}[self._on_gpu],
            "steps": merged.steps,
            "cycles": merged.repeats,
            "reason": None if merged.steps else "no step has been recorded in a finished cycle",
            "files": list(self._files),
        }
        actions = [
            {"action": action, "count": self._calls.get(action), **merged.figures(tally)}
            | {"reason": tally.uncounted}
            for (action, _), tally in costliest_first(merged.layers)
        ]
        reason = (
            "calls in other threads are left out, because torch's profiler follows only one thread"
        )
        actions += [{"action": action, "reason": reason} for action in sorted(self._elsewhere)]
        shapes = [{"action": row.pop("layer"), **row} for row in merged.shape_rows()]
        for row in shapes:
            del row["call"]
        tables = {"actions": actions, "operators": merged.operator_rows(), "shapes": shapes}
        return Result(kind=self.kind, summary=summary, tables=tables)

    def _release(self) -> None:
        if not self._is_own_thread():
            return
        self._end_cycle()
        self._owner = None
        if self.dirpath is not None and self._merged.steps:
            self._merged.write_stacks(self._new_file(".actions.folded"))
            if self._detail.stacks:
                self._merged.write_stacks(self._new_file(".python.folded"), by_python_call=True)

    def _is_own_thread(self) -> bool:
        here = os.getpid(), threading.get_ident()  # a loader's worker inherits the thread's id
        self._owner = self._owner or here
        return self._owner == here

    def _follow_schedule(self) -> None:
        """Bring torch's profiler into the state that the current step calls for."""
        phase = "active" if self.schedule is None else self.schedule.phase(self.steps)
        if phase not in ("warmup", "active") or not self._is_own_thread():
            return
        self._recording = self._recording or Recording(self._detail, self._on_gpu is not False)
        if phase == "active" and self._step is None:
            self._recording.start()
            self._step, self._step_counts = ExitStack(), self.steps == 0
            self._step.enter_context(self._recording.mark(f"step {self.steps}"))
            for call in self._open:
                call.mark.enter_context(self._recording.mark(call.action))

    def _end_step(self) -> None:
        """Close the step's marks. An action that outlasts the step continues in the next one, so
        that marks always nest and none is open when torch's profiler stops."""
        for mark in filter(None, (*(call.mark for call in reversed(self._open)), self._step)):
            mark.close()
        self._step = None

    def _end_cycle(self) -> None:
        self._end_step()
        recording, self._recording = self._recording, None
        if recording is None:
            return
        if not recording.is_started:
            recording.discard()
            return
        trace = recording.stop()
        if self._on_gpu is None:
            self._on_gpu = any(event.get("cat") == "kernel" for event in trace["traceEvents"])
        if steps := read_steps(trace, self._on_gpu)[: None if self._step_counts else -1]:
            if self.dirpath is not None:
                path = self._new_file(trace_suffix(self._gzip), f"cycle{self._merged.repeats}")
                write_trace(path, [trace])
            maker = EventMaker(self._detail, self._on_gpu)
            self._merged.add(Window([list(_events(step, maker)) for step in steps], trace))

    def _new_file(self, suffix: str, *parts: str) -> Path:
        self._files[path := self.file(suffix, *parts)] = None
        return path


@dataclass(eq=False)
class _ActionCall:
    profiler: TorchProfiler
    action: str
    first_step: int
    mark: ExitStack = field(default_factory=ExitStack)

    def resume(self) -> None:
        profiler = self.profiler
        if profiler._is_own_thread():  # another thread may resume a generator
            profiler._follow_schedule()
            profiler._open.append(self)
            if profiler._recording and profiler._step:
                self.mark.enter_context(profiler._recording.mark(self.action))

    def pause(self) -> None:
        if self in self.profiler._open:
            self.profiler._open.remove(self)
            self.mark.close()

    def record(self) -> None:
        if self.profiler._step:
            self.profiler._calls[self.action] += 1
            self.profiler._step_counts |= self.first_step == self.profiler.steps


def _events(step: Step, maker: EventMaker) -> Iterator[Event]:
    """The step's events, each with its innermost action in the field `layer`."""
    inside: dict[Span, list[Event]] = defaultdict(list)
    names = {mark: mark.name for mark in step.mark.walk()} | {step.mark: NO_ACTION}
    for call in step.calls:
        described = maker.describe(Scope(names[call.marks[-1]]), call.op)
        inside[call.marks[-1]] += maker.measured(described, call)
    for mark, name in names.items():
        own = mark.host_ns - sum(child.host_ns for child in mark.children)
        rest = maker.remainder(name, own, inside[mark])
        yield from inside[mark]
        # Nothing waits for the device here, so its idle time has no action.
        yield replace(rest, self_ms=0.0) if maker.on_gpu else rest


def _is_gpu(device: str) -> bool | None:
    """Whether to report GPU times. None while that depends on what the loop does."""
    if device == AUTO:
        return None if torch.cuda.is_available() else False
    require_torch_device(device)
    return is_profiled_on_gpu(device)
