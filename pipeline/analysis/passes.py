"""The pass driver: analyses that need the same model on the same batch share the run.

An analysis is a generator. It yields a `Pass` for each trip over the data that it needs, and is
resumed once its `visit` has seen every batch. Others work in between, so it must not yield inside
a `with` that changes a model or torch's settings.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pipeline.data.batch import Batch, Data
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model, Trace
from pipeline.models.layer_graph import Tap

Value = TypeVar("Value")

# Beyond these a model is run again, so memory does not grow with the data or the analyses.
TRACE_BYTES = 1 << 30  # of one batch's layers, held for a later analysis
OUTPUT_BYTES = 1 << 28  # of outputs, held for a later pass


@dataclass(frozen=True, eq=False)
class Want:
    """The layers of a model that a `visit` reads, with `Runs.trace`."""

    model: Model
    taps: Collection[Tap] = ()


@dataclass(frozen=True, eq=False)
class Pass:
    """One trip over the data. Outputs need no `Want`."""

    data: Data
    activity: str  # as shown to the user
    visit: Callable[[Runs], object]
    wants: Sequence[Want] = ()
    keep: Collection[Model] = ()  # whose outputs a later pass reads again


Passes = Generator[Pass | list[Pass], None, Value]


class Runs:
    """One batch, and what the models make of it. The tensors are shared: do not write to them."""

    def __init__(
        self, batch: Batch, indices: Sequence[int], number: int, wants: list[Want]
    ) -> None:
        self.batch, self.indices, self.number = batch, indices, number
        self.padding = Padding(batch)
        self._waiting = wants
        self._outputs: dict[Model, dict[str, Tensor]] = {}
        self._traces: dict[Want, Trace] = {}

    def outputs(self, model: Model) -> dict[str, Tensor]:
        """Of the model as users run it, whatever layers others read."""
        if model in self._outputs:
            return dict(self._outputs[model])
        outputs, is_repeatable = _watched(lambda: model.run(self.batch))
        if is_repeatable:
            self._outputs[model] = dict(outputs)
        return outputs

    def trace(self, want: Want) -> Trace:
        """Ask once: the layers are held only for those who have yet to read them."""
        self._waiting = [other for other in self._waiting if other is not want]
        if want in self._traces:
            return self._traces.pop(want)
        others = [other for other in self._waiting if _can_share(want, other)]
        if others:
            with suppress(Exception):  # another's taps may be to blame, so it tries alone too
                return self._trace(want, others)
        return self._trace(want, [])

    def _trace(self, want: Want, others: list[Want]) -> Trace:
        model, wants = want.model, [want, *others]
        taps = list(dict.fromkeys(tap for each in wants for tap in each.taps))
        trace, is_repeatable = _watched(lambda: model.trace(self.batch, taps))
        if is_repeatable and not model.taps_recompile:
            self._outputs.setdefault(model, dict(trace.outputs))
        held = {other: _part(trace, other) for other in others} | self._traces
        if is_repeatable and _bytes(t for it in held.values() for t in _tensors(it)) <= TRACE_BYTES:
            self._traces = held
        return _part(trace, want)

    def _done_with(self, wants: Sequence[Want]) -> None:
        self._waiting = [want for want in self._waiting if want not in wants]
        self._traces = {want: it for want, it in self._traces.items() if want not in wants}


class Job(Generic[Value]):
    """An analysis under way. All its work is done inside `turn`."""

    def __init__(
        self, passes: Passes[Value], turn: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.pending: list[Pass] = []
        self.is_done = False
        self._passes, self._turn = passes, turn
        self._value: Value
        self._error: BaseException | None = None

    def advance(self, error: BaseException | None = None) -> None:
        """Resumes it until it asks for a pass. The `error` is raised where it last did."""
        self.pending = []
        try:
            with self._turn():
                while not self.pending:
                    asked = self._passes.throw(error) if error else next(self._passes)
                    self.pending, error = asked if isinstance(asked, list) else [asked], None
        except StopIteration as end:
            self.is_done, self._value = True, end.value
        except KeyboardInterrupt:
            raise
        except BaseException as failure:  # the user's code may call sys.exit
            self.is_done, self._error = True, failure

    def visit(self, own: Pass, runs: Runs) -> None:
        try:
            with self._turn():
                own.visit(runs)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.advance(error)

    def result(self) -> Value:
        if self._error:
            raise self._error
        return self._value


class Driver:
    """Makes the passes of one job, and lets the other jobs ride along."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, dict[Model, dict[str, Tensor]]] = {}
        self._kept_bytes = 0
        self._sources: list[object] = []  # held, so that no other takes their ids

    def finish(self, job: Job[Value], others: Sequence[Job[Any]] = ()) -> Value:
        while True:
            if not (job.pending or job.is_done):
                job.advance()
            if job.is_done:
                return job.result()
            for other in others:
                if not (other.pending or other.is_done):
                    other.advance()
            data = job.pending[0].data
            riders = [(j, p) for j in (job, *others) for p in j.pending if p.data == data]
            self._run(data, job.pending[0].activity, riders)

    def _run(self, data: Data, activity: str, riders: list[tuple[Job[Any], Pass]]) -> None:
        riders.sort(key=lambda rider: not rider[1].wants)  # a trace gives the outputs for free
        self._sources.append(data.source)
        keep = {model for _, own in riders for model in own.keep}
        try:
            for number, batch in enumerate(data.tracked(activity)):
                wants = [want for _, own in riders for want in own.wants]
                runs = Runs(batch, data.batches[number], number, wants)
                samples = id(data.source), *runs.indices
                runs._outputs |= self._kept.get(samples, {})
                for job, own in riders:
                    if own in job.pending:
                        job.visit(own, runs)
                    runs._done_with(own.wants)
                self._keep(samples, {m: it for m, it in runs._outputs.items() if m in keep})
                if not (riders := [(job, own) for job, own in riders if own in job.pending]):
                    return
        except Exception as error:  # the data could not be read
            for job, own in riders:
                if own in job.pending:
                    job.advance(error)
        for job, own in riders:
            job.pending = [other for other in job.pending if other is not own]

    def _keep(self, samples: Hashable, outputs: dict[Model, dict[str, Tensor]]) -> None:
        for model in outputs.keys() - self._kept.get(samples, {}).keys():
            size = _bytes(outputs[model].values())
            if self._kept_bytes + size <= OUTPUT_BYTES:
                self._kept.setdefault(samples, {})[model] = outputs[model]
                self._kept_bytes += size


def drive(passes: Passes[Value]) -> Value:
    """Runs one analysis, or a part of one, by itself."""
    return Driver().finish(Job(passes))


def together(parts: Iterable[Passes[Value]]) -> Passes[list[Value]]:
    """The results of several parts of one analysis, whose passes are made at once."""
    active, results = dict(enumerate(parts)), {}
    while active:
        asked: list[Pass] = []
        for number, part in list(active.items()):
            try:
                own = next(part)
                asked += own if isinstance(own, list) else [own]
            except StopIteration as end:
                results[number] = end.value
                del active[number]
        yield asked
    return [results[number] for number in sorted(results)]


def _can_share(want: Want, other: Want) -> bool:
    """Where taps change the kernels, a run serves only those who would have made the same."""
    if want.model is not other.model or not want.model.taps_recompile:
        return want.model is other.model
    return set(want.taps) == set(other.taps)


def _watched(run: Callable[[], Value]) -> tuple[Value, bool]:
    """Also whether it drew no random numbers. If it did, each analysis makes its own run."""
    before = torch.get_rng_state()
    return run(), torch.equal(before, torch.get_rng_state())


def _part(trace: Trace, want: Want) -> Trace:
    layers = {tap: trace.layers[tap] for tap in want.taps if tap in trace.layers}
    return Trace(layers, dict(trace.outputs))


def _tensors(trace: Trace) -> list[Tensor]:
    return list(trace.layers.values())


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
