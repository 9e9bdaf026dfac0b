"""One model, divided between a target's accelerator and the CPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pipeline.analysis.placement.lowering import Lowered
from pipeline.analysis.placement.ops import Device, Op, Side
from pipeline.analysis.placement.partitions import visits
from pipeline.analysis.placement.target import Target
from pipeline.models.layer_graph import Key


@dataclass(eq=False)
class Part:
    """A layer, or the part of a layer that runs in one place."""

    key: Key
    device: Device
    partition: int | None
    ops: list[Op]

    @property
    def covers(self) -> list[str]:
        return [member.layer for member in self.ops[0].members]

    @property
    def macs(self) -> int | None:
        return total(op.macs for op in self.ops)

    @property
    def reason(self) -> str | None:
        return (
            "; ".join(dict.fromkeys(filter(None, (op.verdict.reason for op in self.ops)))) or None
        )


class Split:
    """A model's placement. It assigns each quantizer to a layer, and numbers the partitions from 0
    unless they were read from the file."""

    def __init__(
        self, model: str, target: Target, lowered: Lowered, is_measured: bool = False
    ) -> None:
        self.model, self.target, self.lowered, self.ops = model, target, lowered, lowered.ops
        self.is_measured = is_measured
        self.accelerated = {op for op in self.ops if op.is_accelerated}
        before = visits(self.ops, self.accelerated)
        after = visits(self.ops, self.accelerated, "readers")
        self.between_partitions = {
            op for op in self.ops if before[op] and after[op]
        } - self.accelerated
        self.macs = total(op.macs for op in self.ops)
        for op in () if is_measured else self.accelerated:
            op.partition = before[op] - 1
        self.partition_count = len({op.partition for op in self.accelerated})
        parts: dict[tuple[Key, Device, int | None], Part] = {}
        for op in self.ops:
            # A quantizer belongs to no layer, so it joins a neighbour, if possible on its own
            # device.
            near = [*_nearest_work(op, "writers"), *_nearest_work(op, "readers"), op]
            op.members = next((it for it in near[:-1] if _place(it) == _place(op)), near[0]).members
            parts.setdefault((op.key, *_place(op)), Part(op.key, *_place(op), [])).ops.append(op)
        self.parts = list(parts.values())

    def share(self, parts: Iterable[Part]) -> float | None:
        macs = total(part.macs for part in parts)
        return macs / self.macs if self.macs and macs is not None else None


def total(counts: Iterable[int | None]) -> int | None:
    """The sum, or None if any count is unknown."""
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def _place(op: Op) -> tuple[Device, int | None]:
    return op.verdict.device, op.partition


def _nearest_work(op: Op, side: Side) -> Iterator[Op]:
    if not op.is_quantizer:
        yield op
    else:
        for neighbour in getattr(op, side):
            yield from _nearest_work(neighbour, side)
