"""Cuts the accelerated operators into as few partitions as the data flow allows, and finds the
operators whose replacement by accelerated ones would merge the most."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pipeline.analysis.placement.ops import Op, Side
from pipeline.core.walks import reachable

_MAX_STEPS, _MAX_ROUNDS = 5, 20


def visits(ops: Sequence[Op], accelerated: Collection[Op], side: Side = "writers") -> dict[Op, int]:
    """The most visits to the accelerator on a path that ends in each operator, or starts there.

    No partition can hold two visits of one path, and all operators with one count can share one.
    So an accelerated operator's count, less one, is its partition. `ops` is in running order.
    """
    found: dict[Op, int] = {}
    for op in ops if side == "writers" else reversed(ops):
        is_on = op in accelerated
        arriving = (found[o] + (is_on and o not in accelerated) for o in getattr(op, side))
        found[op] = max(arriving, default=int(is_on))
    return found


def partition_count(ops: Sequence[Op], accelerated: Collection[Op]) -> int:
    return max(visits(ops, accelerated).values(), default=0)


@dataclass
class Step:
    partitions_before: int
    partitions_after: int
    ops: set[Op] = field(default_factory=set)
    cuts: list[list[Op]] = field(default_factory=list)  # each helps only when all of it goes


def replacement_steps(
    ops: Sequence[Op], accelerated: set[Op], kind_of: Callable[[Op], Hashable]
) -> list[Step]:
    """The best step first, and each on top of those before it.

    A step closes all cuts that are made by the same kinds of operator. A round takes a few
    passes over the graph, however many candidates there are.
    """
    count = partition_count(ops, accelerated)
    steps: dict[frozenset[Hashable], Step] = {}
    for _ in range(_MAX_ROUNDS):
        alike: dict[frozenset[Hashable], list[list[Op]]] = defaultdict(list)
        for cut in _cuts(ops, accelerated, count):
            alike[frozenset(map(kind_of, cut))].append(cut)
        # Closing some cuts can show more of their kind, which lay beside them.
        again = [kinds for kinds in list(steps)[-1:] if kinds in alike]
        new = [kinds for kinds in alike if kinds not in steps and len(steps) < _MAX_STEPS]
        if not again and not new:
            break
        kinds = max(again or new, key=lambda it: (len(alike[it]), -sum(map(len, alike[it]))))
        chosen = {op for cut in alike[kinds] for op in cut}
        left = partition_count(ops, accelerated | chosen)
        if left > count - len(alike[kinds]):  # one became a new partition amid other CPU work
            chosen |= reachable(chosen, partial(_cpu_neighbours, accelerated))
            left = partition_count(ops, accelerated | chosen)
        step = steps.setdefault(kinds, Step(count, left))
        step.ops |= chosen
        step.cuts += alike[kinds]
        step.partitions_after = left
        accelerated, count = accelerated | chosen, left
    return list(steps.values())


def _cuts(ops: Sequence[Op], accelerated: set[Op], count: int) -> list[list[Op]]:
    """For each two partitions in a row, all the operators that keep them apart.

    Those lie on a path that visits every partition. Any other could run earlier or later.
    """
    before, after = visits(ops, accelerated), visits(ops, accelerated, "readers")
    cuts: dict[int, list[Op]] = defaultdict(list)
    for op in ops:
        if op not in accelerated and 0 < before[op] < count == before[op] + after[op]:
            cuts[before[op]].append(op)
    return [cuts[position] for position in sorted(cuts)]


def _cpu_neighbours(accelerated: set[Op], op: Op) -> set[Op]:
    return {*op.writers, *op.readers} - accelerated
