"""One model, divided between a target's accelerator and the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pipeline.analysis.placement.judging import ACCELERATED, Device, Verdict
from pipeline.analysis.placement.lowering import LayerOp, Lowered
from pipeline.analysis.placement.ops import Op
from pipeline.analysis.placement.partitions import visits_from, visits_up_to
from pipeline.analysis.placement.target import Target
from pipeline.models.layer_graph import Key, Member


@dataclass(frozen=True)
class Part:
    """A layer, or as much of it as runs in one place."""

    members: tuple[Member, ...]
    device: Device
    partition: int | None
    items: list[LayerOp]
    verdicts: list[Verdict]

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.members]

    @property
    def macs(self) -> int | None:
        return total([item.macs for item in self.items])

    @property
    def reason(self) -> str | None:
        return "; ".join(dict.fromkeys(v.reason for v in self.verdicts if v.reason)) or None


@dataclass(frozen=True)
class Split:
    model: str
    target: Target
    lowered: Lowered
    verdicts: Mapping[Op, Verdict]  # in running order

    @cached_property
    def accelerated(self) -> set[Op]:
        return {op for op, verdict in self.verdicts.items() if verdict == ACCELERATED}

    @cached_property
    def partitions(self) -> dict[Op, int]:
        """Of each accelerated operator, from 0."""
        return {op: visits - 1 for op, visits in self._before.items() if op in self.accelerated}

    @property
    def partition_count(self) -> int:
        return max(self._before.values(), default=0)

    @cached_property
    def between_partitions(self) -> set[Op]:
        """The operators off the accelerator that have accelerated ones before and after them."""
        after = visits_from(list(self.verdicts), self.accelerated)
        return {op for op in after if self._before[op] and after[op]} - self.accelerated

    @cached_property
    def layers(self) -> dict[Op, tuple[Member, ...]]:
        """A quantizer belongs to no layer, so it goes with a neighbour: one in its place if any."""
        own = {item.op: item.members for item in self.lowered.ops if not item.is_quantizer}
        found = {}
        for item in self.lowered.ops:
            near = [*_nearest(item.op, "writers", own), *_nearest(item.op, "readers", own)]
            beside = [op for op in near if self._place(op) == self._place(item.op)]
            found[item.op] = own[(beside or near)[0]] if near else item.members
        return found

    @cached_property
    def parts(self) -> list[Part]:
        parts: dict[tuple[Key, Device, int | None], Part] = {}
        for item in self.lowered.ops:
            members, place = self.layers[item.op], self._place(item.op)
            part = parts.setdefault((members[-1].key, *place), Part(members, *place, [], []))
            part.items.append(item)
            part.verdicts.append(self.verdicts[item.op])
        return list(parts.values())

    @cached_property
    def macs(self) -> int | None:
        return total([item.macs for item in self.lowered.ops])

    def share(self, macs: int | None) -> float | None:
        return macs / self.macs if self.macs and macs is not None else None

    @cached_property
    def _before(self) -> dict[Op, int]:
        return visits_up_to(list(self.verdicts), self.accelerated)

    def _place(self, op: Op) -> tuple[Device, int | None]:
        return self.verdicts[op].device, self.partitions.get(op)


def total(counts: list[int | None]) -> int | None:
    """None where one of them is not known."""
    return None if None in counts else sum(filter(None, counts))


def _nearest(op: Op, side: str, own: Mapping[Op, object]) -> Iterator[Op]:
    if op in own:
        yield op
    else:
        for neighbour in getattr(op, side):
            yield from _nearest(neighbour, side, own)
