"""The pass driver: analyses that need the same model on the same batch share one run.

An analysis is a generator. It yields a `Pass` for each trip over the data that it needs, and is
resumed once its `visit` has seen every batch. Other analyses run in between, so it must not yield
inside a `with` that changes a model or torch's settings.

A shared run counts in the time of the first stage that asks for it, and that stage's peak memory
covers all the analyses. A stage that is timed or profiled shares nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pipeline.data.batch import Batch, Data
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model, Trace
from pipeline.models.layer_graph import Tap
from pipeline.profiling.memory.heap import keeping_freed_blocks

Value = TypeVar("Value")
Outputs = dict[Model, dict[str, Tensor]]

# Above these budgets a model is run again, so memory does not grow with the data or the analyses.
TRACE_BYTES = 1 << 30  # of one batch's layers, held for a later analysis
OUTPUT_BYTES = 1 << 28  # of outputs, held for a later pass

_MADE: ContextVar[dict[Hashable, Any]] = ContextVar("made")


@dataclass(frozen=True, eq=False)
class Want:
    """The layers of a model that a `visit` reads, with `Runs.trace`."""

    model: Model
    taps: Collection[Tap] = ()
    before_rounding: bool = False  # also read the input of each activation quantizer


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
    """One batch, and each model's results for it. The tensors are shared: do not write to them."""

    def __init__(
        self, batch: Batch, indices: Sequence[int], number: int, stand_ins: _StandIns
    ) -> None:
        self.batch, self.indices, self.number = batch, indices, number
        self.padding = Padding(batch)
        self._stand_ins = stand_ins
        self._waiting: list[Want] = []
        self._outputs: Outputs = {}
        self._traces: dict[Want, Trace] = {}

    def outputs(self, model: Model) -> dict[str, Tensor]:
        """The model's outputs as a user would get them, unaffected by other analyses' taps."""
        if (key := self._stand_ins[model]) in self._outputs:
            return dict(self._outputs[key])
        outputs, is_repeatable = _watched(lambda: model.run(self.batch))
        if is_repeatable:
            self._outputs[key] = dict(outputs)
        return outputs

    def trace(self, want: Want) -> Trace:
        """The wanted layers. Call it only once for each `Want`, since they are then freed."""
        self._waiting = [other for other in self._waiting if other is not want]
        if want in self._traces:
            return self._traces.pop(want)
        if others := [other for other in self._waiting if self._can_share(want, other)]:
            with suppress(Exception):  # another analysis's taps may have failed, so retry alone
                return self._trace(want, others)
        return self._trace(want, [])

    def _can_share(self, want: Want, other: Want) -> bool:
        """Whether one run can serve both. If taps change the kernels, their taps must be the
        same."""
        if not all(it.taps or it.before_rounding for it in (want, other)):
            return False
        if other.before_rounding and other.model is not want.model:
            return False  # each model has its own names for its quantizers
        is_same = (
            set(want.taps) == set(other.taps) and want.before_rounding == other.before_rounding
        )
        return self._stand_ins[want.model] is self._stand_ins[other.model] and (
            is_same or not want.model.taps_recompile
        )

    def _trace(self, want: Want, others: list[Want]) -> Trace:
        model, wants = want.model, [want, *others]
        taps = list(dict.fromkeys(tap for each in wants for tap in each.taps))
        tracer = model.trace_unrounded if any(it.before_rounding for it in wants) else model.trace
        trace, is_repeatable = _watched(lambda: tracer(self.batch, taps))
        if is_repeatable and trace.outputs and not model.taps_recompile:
            self._outputs.setdefault(self._stand_ins[model], dict(trace.outputs))
        held = {other: _part(trace, other) for other in others} | self._traces
        if is_repeatable and _bytes(t for it in held.values() for t in _tensors(it)) <= TRACE_BYTES:
            self._traces = held
        return _part(trace, want)

    def _done_with(self, wants: Sequence[Want]) -> None:
        self._waiting = [want for want in self._waiting if want not in wants]
        self._traces = {want: it for want, it in self._traces.items() if want not in wants}


class _StandIns(dict[Model, Model]):
    """Maps each model to the first model that computes identical results."""

    def __missing__(self, model: Model) -> Model:
        return self.setdefault(model, next(filter(model.computes_as, set(self.values())), model))


class Job(Generic[Value]):
    """An analysis in progress. All its work runs inside the context manager `turn`."""

    def __init__(
        self, passes: Passes[Value], turn: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self.pending: list[Pass] = []
        self.is_done = False
        self._passes, self._turn = passes, turn
        self._kept: dict[Hashable, tuple[object, Outputs]] = {}
        self._room = OUTPUT_BYTES
        self._value: Value
        self._error: BaseException | None = None

    def advance(self, error: BaseException | None = None) -> None:
        """Resumes the analysis until it asks for a pass. An `error` is raised at its last
        `yield`."""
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
        # The entry holds a reference to the source, so that its id cannot be reused.
        samples = id(own.data.source), *runs.indices
        for model, outputs in self._kept.get(samples, (None, {}))[1].items():
            runs._outputs.setdefault(runs._stand_ins[model], outputs)
        try:
            with self._turn():
                own.visit(runs)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.advance(error)
            return
        for model in own.keep:
            outputs = runs._outputs.get(runs._stand_ins[model], {})
            kept = self._kept.setdefault(samples, (own.data.source, {}))[1]
            if outputs and model not in kept and _bytes(outputs.values()) <= self._room:
                kept[model], self._room = outputs, self._room - _bytes(outputs.values())

    def result(self) -> Value:
        if self._error:
            raise self._error
        return self._value


def finish(job: Job[Value], others: Sequence[Job[Any]] = ()) -> Value:
    """Runs one job to its end. The other jobs share those of its passes that they need too."""
    token = _MADE.set({})
    try:
        while True:
            for each in (job, *others):
                if not (each.pending or each.is_done):
                    each.advance()
                if job.is_done:
                    return job.result()
            data, activity = job.pending[0].data, job.pending[0].activity
            riders = [(it, own) for it in (job, *others) for own in it.pending if own.data == data]
            with keeping_freed_blocks():
                _make_pass(data, activity, riders)
    finally:
        _MADE.reset(token)


def drive(passes: Passes[Value]) -> Value:
    """Runs one analysis, or a part of one, by itself."""
    return finish(Job(passes))


def once(key: Hashable, make: Callable[[], Value]) -> Value:
    """Makes an object once for all the analyses that start together, so that they share its
    runs."""
    made = _MADE.get({})
    return made[key] if key in made else made.setdefault(key, make())


def _make_pass(data: Data, activity: str, riders: list[tuple[Job[Any], Pass]]) -> None:
    riders.sort(key=lambda rider: not rider[1].wants)  # a trace gives the outputs for free
    stand_ins = _StandIns()
    try:
        for number, batch in enumerate(data.tracked(activity)):
            runs = Runs(batch, data.batches[number], number, stand_ins)
            runs._waiting = [want for _, own in riders for want in own.wants]
            for job, own in riders:
                if own in job.pending:
                    job.visit(own, runs)
                runs._done_with(own.wants)
            if not (riders := [(job, own) for job, own in riders if own in job.pending]):
                return
    except Exception as error:  # the data could not be read
        for job, own in riders:
            if own in job.pending:
                job.advance(error)
    for job, own in riders:
        job.pending = [other for other in job.pending if other is not own]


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


def _watched(run: Callable[[], Value]) -> tuple[Value, bool]:
    """The run's result, and whether it is repeatable. A run that draws random numbers is not
    shared."""
    before = torch.get_rng_state()
    return run(), torch.equal(before, torch.get_rng_state())


def _part(trace: Trace, want: Want) -> Trace:
    layers = {tap: trace.layers[tap] for tap in want.taps if tap in trace.layers}
    return Trace(layers, dict(trace.outputs), trace.before_rounding if want.before_rounding else {})


def _tensors(trace: Trace) -> list[Tensor]:
    return [*trace.layers.values(), *(t for own in trace.before_rounding.values() for t in own)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())
