"""Marks the steps and actions of a user's loop in torch's trace, and reads them back."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack

from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import Detail, Event, Window
from pipeline.profiling.ops.torch_events import Description, EventMaker
from pipeline.profiling.ops.torch_recording import Recording
from pipeline.profiling.ops.torch_trace import Span, Step, read_steps

NO_ACTION = "<no action>"


class LoopRecorder:
    """An action that outlasts a step is cut at its end and goes on in the next, so marks nest, and
    none is open when torch's profiler stops."""

    def __init__(self, detail: Detail, on_gpu: bool | None) -> None:
        """With None for `on_gpu`, it depends on whether the first cycle launches a kernel."""
        self.on_gpu = on_gpu
        self.step_counts = False  # what follows a loop's last step is usually no step
        self._detail = detail
        self._recording: Recording | None = None
        self._step: ExitStack | None = None
        self._actions: dict[Hashable, tuple[str, ExitStack]] = {}

    @property
    def is_in_step(self) -> bool:
        return self._step is not None

    @property
    def is_in_action(self) -> bool:
        return bool(self._actions)

    def warm_up(self) -> Recording:
        self._recording = self._recording or Recording(self._detail, self.on_gpu is not False)
        return self._recording

    def begin_step(self, number: int) -> None:
        recording = self.warm_up()
        if not recording.is_started:
            recording.start()
        self._step, self.step_counts = ExitStack(), number == 0
        self._step.enter_context(recording.mark(f"step {number}"))
        for action, mark in self._actions.values():
            mark.enter_context(recording.mark(action))

    def end_step(self) -> None:
        for _, mark in reversed(self._actions.values()):
            mark.close()
        if self._step is not None:
            self._step.close()
            self._step = None

    def enter(self, call: Hashable, action: str) -> None:
        self._actions[call] = action, (mark := ExitStack())
        if self._recording is not None and self.is_in_step:
            mark.enter_context(self._recording.mark(action))

    def leave(self, call: Hashable) -> None:
        if call in self._actions:
            self._actions.pop(call)[1].close()

    def end_cycle(self) -> Window | None:
        """Stop torch's profiler. None if it has recorded no step."""
        self.end_step()
        recording, self._recording = self._recording, None
        if recording is None:
            return None
        if not recording.is_started:
            recording.discard()
            return None
        trace = recording.stop()
        if self.on_gpu is None:
            self.on_gpu = any(event.get("cat") == "kernel" for event in trace["traceEvents"])
        steps = read_steps(trace, self.on_gpu)[: None if self.step_counts else -1]
        events = [list(self._events(step, self.on_gpu)) for step in steps]
        return Window(events, json.dumps(trace).encode()) if events else None

    def _events(self, step: Step, on_gpu: bool) -> Iterator[Event]:
        """Each goes to the innermost action, under `layer`."""
        maker = EventMaker(self._detail, on_gpu)
        inside: dict[Span, list[Event]] = defaultdict(list)
        names = {mark: mark.name for mark in step.mark.walk()} | {step.mark: NO_ACTION}
        for call in step.calls:
            described = maker.describe(Description(Scope(names[call.marks[-1]]), call.op))
            inside[call.marks[-1]] += maker.measured(described, call)
        for mark, name in names.items():
            own = mark.host_ns - sum(child.host_ns for child in mark.children)
            rest = maker.remainder(name, own, inside[mark])
            yield from inside[mark]
            # Nothing waits for the device here, so its idle time has no action.
            yield dataclasses.replace(rest, self_ms=0.0) if on_gpu else rest
