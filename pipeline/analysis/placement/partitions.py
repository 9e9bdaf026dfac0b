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
    """For each operator, the most times that a path to it (or from it) enters the accelerator.

    A partition cannot hold two separate visits of one path, and all operators with the same count
    can share a partition. So an accelerated operator's partition is its count minus one. `ops` must
    be in running order.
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
    # A cut closes only when all of its operators are replaced.
    cuts: list[list[Op]] = field(default_factory=list)


def replacement_steps(
    ops: Sequence[Op], accelerated: set[Op], kind_of: Callable[[Op], Hashable]
) -> list[Step]:
    """The replacements that merge the most partitions, best first. Each builds on the earlier ones.

    A cut is the set of CPU operators between two partitions. A step closes all cuts that consist of
    the same kinds of operator. Each round takes a few passes over the graph, however many
    candidates there are.
    """
    count = partition_count(ops, accelerated)
    steps: dict[frozenset[Hashable], Step] = {}
    for _ in range(_MAX_ROUNDS):
        alike: dict[frozenset[Hashable], list[list[Op]]] = defaultdict(list)
        for cut in _cuts(ops, accelerated, count):
            alike[frozenset(map(kind_of, cut))].append(cut)
        # Closing some cuts can reveal more of the same kind, on parallel paths.
        again = [kinds for kinds in list(steps)[-1:] if kinds in alike]
        new = [kinds for kinds in alike if kinds not in steps and len(steps) < _MAX_STEPS]
        if not again and not new:
            break
        kinds = max(again or new, key=lambda it: (len(alike[it]), -sum(map(len, alike[it]))))
        chosen = {op for cut in alike[kinds] for op in cut}
        left = partition_count(ops, accelerated | chosen)
        # A replaced operator became a new partition between CPU operators.
        if left > count - len(alike[kinds]):
            chosen |= reachable(chosen, partial(_cpu_neighbours, accelerated))
            left = partition_count(ops, accelerated | chosen)
        step = steps.setdefault(kinds, Step(count, left))
        step.ops |= chosen
        step.cuts += alike[kinds]
        step.partitions_after = left
        accelerated, count = accelerated | chosen, left
    return list(steps.values())


def _cuts(ops: Sequence[Op], accelerated: set[Op], count: int) -> list[list[Op]]:
    """For each pair of consecutive partitions, the operators that keep them apart.

    These lie on a path that visits every partition. Any other operator could run earlier or later.
    """
    before, after = visits(ops, accelerated), visits(ops, accelerated, "readers")
    cuts: dict[int, list[Op]] = defaultdict(list)
    for op in ops:
        if op not in accelerated and 0 < before[op] < count == before[op] + after[op]:
            cuts[before[op]].append(op)
    return [cuts[position] for position in sorted(cuts)]


def _cpu_neighbours(accelerated: set[Op], op: Op) -> set[Op]:
    return {*op.writers, *op.readers} - accelerated
