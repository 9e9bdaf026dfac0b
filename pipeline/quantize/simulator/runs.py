"""Runs a simulator on a batch, and then again from wherever something is changed."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.models.exported import Filling
from pipeline.quantize.simulator.parts import Changes, Name, Op, QuantSim

Values = MutableMapping[Name, Any]
Watch = Callable[[Name, Any], Any]


class Run:
    """One run of a simulator, which keeps the values in `keep`. `watch` may replace each new value.

    A `partial` run ends as soon as it has those values, and has no outputs. Given `known` values
    from an earlier run, it runs only the ops between those and the kept ones.
    """

    def __init__(
        self,
        sim: QuantSim,
        batch: Batch,
        changes: Changes | None = None,
        keep: Collection[Name] = (),
        watch: Watch | None = None,
        partial: bool = False,
        known: Mapping[Name, Any] | None = None,
    ) -> None:
        self._sim, self._changes = sim, changes or {}
        self._filling = Filling.of(batch, sim.fixed_batch_size)
        self.values: dict[Name, Any] = sim.constants | _constants_in(self._changes)
        for name, value in zip(sim.inputs, sim.feed(self._filling.fill(batch)), strict=True):
            self.values[name] = watch(name, value) if watch else value
        writers = (sim.positions[sim.writers[n]] for n in keep if n in sim.writers)
        ops = sim.ops[: max(writers, default=-1) + 1] if partial else sim.ops
        if partial and known:
            self.values.update(known)
            ops = _leading_to(ops, keep, known)
        run_ops(ops, self.values, self._changes, {*keep, *sim.outputs.values()}, watch)
        self.outputs = {} if partial else self._outputs_in(self.values)

    @torch.no_grad()
    def outputs_with(self, changes: Changes) -> dict[str, Tensor]:
        """The outputs with these changes, rerunning only the ops that they reach. The run must have
        kept what `needed_for` lists. An output that neither run computed is left out."""
        return self._outputs_in(self._rerun(changes, (), set(self._sim.outputs.values())))

    @torch.no_grad()
    def local_errors(self, changes: Changes, stops: Collection[Name]) -> dict[Name, Tensor]:
        """The error that the changes cause at the first `stops` that they reach. The run must have
        kept those values."""
        errors = {}

        def watch(name: Name, value: Any) -> Any:
            if name not in stops:
                return value
            errors[name] = value - self.values[name]
            return self.values[name]

        self._rerun(changes, stops, (), watch)
        return errors

    def _rerun(
        self,
        changes: Changes,
        stops: Collection[Name],
        wanted: Collection[Name],
        watch: Watch | None = None,
    ) -> Values:
        values = ChainMap(_constants_in(changes), self.values)
        ops = list(reached_by(self._sim, changes, stops))
        run_ops(ops, values, {**self._changes, **changes}, wanted, watch)
        return values

    def _outputs_in(self, values: Values) -> dict[str, Tensor]:
        outputs = (item for item in self._sim.outputs.items() if item[1] in values)
        cut = self._filling.cut_output
        return {path: cut(path, values[name]).contiguous() for path, name in outputs}


@torch.no_grad()
def show(sim: QuantSim, batch: Batch, viewers: Mapping[Name, Callable[[Any], None]]) -> None:
    """Runs the float model as far as it takes to show each viewer its value."""

    def watch(name: Name, value: Any) -> Any:
        if name in viewers:
            viewers[name](value)
        return value

    writers = [name for name in viewers if name in sim.writers]
    last = max(writers, key=lambda name: sim.positions[sim.writers[name]], default=None)
    Run(sim, batch, keep=[last], watch=watch, partial=True)


def reached_by(sim: QuantSim, changes: Changes, stops: Collection[Name] = ()) -> Iterator[Op]:
    """The ops that the changes affect, up to the `stops`, in running order."""
    starts = (
        [sim.writers[name]] if isinstance(change, Op) else sim.readers[name]
        for name, change in changes.items()
    )
    seen = {sim.positions[op] for ops in starts for op in ops}
    waiting = sorted(seen)
    while waiting:
        op = sim.ops[heapq.heappop(waiting)]
        yield op
        for name in (name for name in op.writes if name not in stops):
            for position in {sim.positions[reader] for reader in sim.readers[name]} - seen:
                seen.add(position)
                heapq.heappush(waiting, position)


def needed_for(
    sim: QuantSim, variants: Iterable[Changes], stops: Collection[Name] = ()
) -> set[Name]:
    """The values that a first run must keep, so that it can be rerun with these changes."""
    needed: set[Name] = set()
    for changes in variants:
        made: set[Name] = set()
        for op in reached_by(sim, changes, stops):
            stand_ins = _stand_ins(op, changes)
            needed.update(n for each in (op, *stand_ins) for n in each.reads if n not in made)
            made.update(op.writes)
    return needed


def _leading_to(ops: list[Op], wanted: Collection[Name], known: Collection[Name]) -> list[Op]:
    missing, found = {name for name in wanted if name not in known}, []
    for op in reversed(ops):
        if missing.intersection(op.writes):
            missing.update(name for name in op.reads if name not in known)
            found.append(op)
    return found[::-1]


def _constants_in(changes: Changes) -> dict[Name, Any]:
    return {name: change for name, change in changes.items() if not isinstance(change, Op)}


def _stand_ins(op: Op, changes: Changes) -> list[Op]:
    return [change for name in op.writes if isinstance(change := changes.get(name), Op)]


def run_ops(
    ops: list[Op],
    values: Values,
    changes: Changes,
    wanted: Collection[Name],
    watch: Watch | None,
) -> None:
    """Runs the ops. Each new value is dropped after its last reader, unless it is `wanted`."""
    steps = [
        step
        for op in ops
        for own in [_stand_ins(op, changes)]
        for step in (own if len(own) == len(op.writes) else [op, *own])
    ]
    last_reader = {name: step for step in steps for name in step.reads}
    made: set[Name] = set()
    for step in steps:
        results = step.call(*(values[name] for name in step.reads))
        for name, value in zip(step.writes, results, strict=True):
            values[name] = watch(name, value) if watch else value
        made.update(step.writes)
        for name in {*step.reads, *step.writes}:
            if name in made and name not in wanted and last_reader.get(name, step) is step:
                del values[name]
