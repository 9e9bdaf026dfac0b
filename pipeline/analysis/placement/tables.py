"""The tables of `deploy_device`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.analysis.placement.boundaries import BoundaryRow, boundary_rows
from pipeline.analysis.placement.judging import Device
from pipeline.analysis.placement.replacements import replacement_steps
from pipeline.analysis.placement.split import Part, Split, total
from pipeline.analysis.speed.macs import OPS_WITH_MACS
from pipeline.core.results import Table


@dataclass
class CoverageRow:
    model: str
    input_shapes: dict[str, list[int]]
    partitions: int
    macs: int | None
    accelerated_macs: int | None
    mac_share: float | None
    boundary_bytes: int | None
    reason: str | None  # why the share is missing


@dataclass
class PlacementRow:
    model: str
    layer: str
    covers: list[str]
    call: int
    op: str
    ops: list[str]
    device: Device
    partition: int | None
    reason: str | None
    cause: str | None
    macs: int | None


@dataclass
class PartitionRow:
    model: str
    partition: int
    first_layer: str
    last_layer: str
    layers: int
    macs: int | None
    mac_share: float | None
    bytes_in: int | None
    bytes_out: int | None


@dataclass
class ReplacementRow:
    model: str
    step: int
    ops: list[str]
    partitions_saved: int
    partitions_left: int
    together: bool
    reason: str
    layers: list[str]


def tables_of(splits: Sequence[Split]) -> dict[str, Table]:
    both = [(split, boundary_rows(split)) for split in splits]
    return {
        "placement": Table(PlacementRow, (_placement(s, p) for s in splits for p in s.parts)),
        "partitions": Table(PartitionRow, (row for pair in both for row in _partitions(*pair))),
        "coverage": Table(CoverageRow, (_coverage(*pair) for pair in both)),
        "boundaries": Table(BoundaryRow, (row for _, rows in both for row in rows)),
        "replacements": Table(ReplacementRow, (row for s in splits for row in _replacements(s))),
    }


def _placement(split: Split, part: Part) -> PlacementRow:
    main = min(part.items, key=lambda it: (it.op.type not in OPS_WITH_MACS, it.is_quantizer))
    cause = split.verdicts[main.op].cause
    return PlacementRow(
        split.model,
        part.key.layer,
        part.covers,
        part.key.call,
        main.op.type,
        [item.op.type for item in part.items],
        part.device,
        part.partition,
        part.reason,
        cause.value if cause else None,
        part.macs,
    )


def _partitions(split: Split, boundaries: list[BoundaryRow]) -> Iterator[PartitionRow]:
    parts: dict[int | None, list[Part]] = defaultdict(list)
    for part in split.parts:
        parts[part.partition].append(part)
    sizes: dict[tuple[int, str], list[int | None]] = defaultdict(list)
    for row in boundaries:
        sizes[row.partition, row.direction].append(row.bytes)
    for number in range(split.partition_count):
        own = parts[number]
        macs = total([part.macs for part in own])
        yield PartitionRow(
            split.model,
            number,
            own[0].key.layer,
            own[-1].key.layer,
            len(own),
            macs,
            split.share(macs),
            total(sizes[number, "in"]),
            total(sizes[number, "out"]),
        )


def _coverage(split: Split, boundaries: list[BoundaryRow]) -> CoverageRow:
    accelerated = total([part.macs for part in split.parts if part.device == "accelerator"])
    reason = None if split.macs else "the model has no convolution or matrix product"
    if uncounted := next((item for item in split.lowered.ops if item.macs is None), None):
        reason = f"{uncounted.key.layer}: {uncounted.why_uncounted}"
    return CoverageRow(
        split.model,
        split.lowered.input_shapes,
        split.partition_count,
        split.macs,
        accelerated,
        split.share(accelerated),
        total([row.bytes for row in boundaries]),
        reason,
    )


def _replacements(split: Split) -> Iterator[ReplacementRow]:
    verdicts = split.verdicts
    steps = replacement_steps(
        list(verdicts), split.accelerated, lambda op: (verdicts[op].op, verdicts[op].fact)
    )
    for number, step in enumerate(steps, start=1):
        reasons: dict[str, str] = {}
        ops = [op for op in verdicts if op in step.ops]
        for op in ops:
            reasons.setdefault(verdicts[op].op, str(verdicts[op].reason))
        keys = [{split.layers[op][-1].key for op in cut} for cut in step.cuts]
        yield ReplacementRow(
            split.model,
            number,
            list(reasons),
            step.partitions_before - step.partitions_after,
            step.partitions_after,
            len(reasons) > 1 or max(map(len, keys)) > 1,
            "; ".join(dict.fromkeys(reasons.values())),
            list(dict.fromkeys(split.layers[op][-1].layer for op in ops)),
        )
