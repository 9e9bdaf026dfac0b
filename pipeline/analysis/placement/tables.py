"""The tables of `deploy_device`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.analysis.placement.geometry import ends_subgraph
from pipeline.analysis.placement.lowering import Edge
from pipeline.analysis.placement.ops import Op, Side, bits_of
from pipeline.analysis.placement.partitions import replacement_steps
from pipeline.analysis.placement.rules import holds
from pipeline.analysis.placement.split import Part, Split, total
from pipeline.analysis.placement.target import Target
from pipeline.core.results import Row
from pipeline.models.onnx.macs import OPS_WITH_MACS

# The columns that follow `model`. A table states them even when it is empty.
_COLUMNS = {
    "placement": "layer covers call op ops device partition reason cause macs",
    "partitions": "partition first_layer last_layer layers macs mac_share bytes_in bytes_out",
    "coverage": "input_shapes partitions macs accelerated_macs mac_share boundary_bytes reason",
    "boundaries": "partition direction layer tensor other_side dims dtype assumed bytes",
    "replacements": "step ops partitions_saved partitions_left together reason layers",
}
COLUMNS = {table: ["model", *names.split()] for table, names in _COLUMNS.items()}


def tables_of(splits: Sequence[Split]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {name: [] for name in COLUMNS}
    for split in splits:
        boundaries = _boundaries(split)
        own: dict[str, Any] = {
            "placement": map(_placement, split.parts),
            "partitions": _partitions(split, boundaries),
            "coverage": [_coverage(split, boundaries)],
            "boundaries": boundaries,
            "replacements": _replacements(split),
        }
        for name, rows in own.items():
            tables[name] += ({"model": split.model, **row} for row in rows)
    return tables


def _placement(part: Part) -> Row:
    main = min(part.ops, key=lambda op: (op.type not in OPS_WITH_MACS, op.is_quantizer))
    return {
        "layer": part.key.layer,
        "covers": part.covers,
        "call": part.key.call,
        "op": main.type,
        "ops": [op.type for op in part.ops],
        "device": part.device,
        "partition": part.partition,
        "reason": part.reason,
        "cause": main.verdict.cause and main.verdict.cause.value,
        "macs": part.macs,
    }


def _partitions(split: Split, boundaries: list[Row]) -> Iterator[Row]:
    parts: dict[int | None, list[Part]] = defaultdict(list)
    for part in split.parts:
        parts[part.partition].append(part)
    sizes: dict[tuple[int, str], list[int | None]] = defaultdict(list)
    for row in boundaries:
        sizes[row["partition"], row["direction"]].append(row["bytes"])
    for number in range(split.partition_count):
        yield {
            "partition": number,
            "first_layer": parts[number][0].key.layer,
            "last_layer": parts[number][-1].key.layer,
            "layers": len(parts[number]),
            "macs": total(part.macs for part in parts[number]),
            "mac_share": split.share(parts[number]),
            "bytes_in": total(sizes[number, "in"]),
            "bytes_out": total(sizes[number, "out"]),
        }


def _coverage(split: Split, boundaries: list[Row]) -> Row:
    accelerated = [part for part in split.parts if part.device == "accelerator"]
    reason = None if split.macs else "the model has no convolution or matrix product"
    if uncounted := next((op for op in split.ops if op.macs is None), None):
        reason = f"{uncounted.key.layer}: {uncounted.why_uncounted}"
    return {
        "input_shapes": split.lowered.input_shapes,
        "partitions": split.partition_count,
        "macs": split.macs,
        "accelerated_macs": total(part.macs for part in accelerated),
        "mac_share": split.share(accelerated),
        "boundary_bytes": total(row["bytes"] for row in boundaries),
        "reason": reason,  # why the share is missing
    }


def _replacements(split: Split) -> Iterator[Row]:
    steps = replacement_steps(
        split.ops, split.accelerated, lambda op: (op.verdict.op, op.verdict.fact)
    )
    for number, step in enumerate(steps, start=1):
        reasons: dict[str, str] = {}
        ops = [op for op in split.ops if op in step.ops]
        for op in ops:
            reasons.setdefault(op.verdict.op, str(op.verdict.reason))
        yield {
            "step": number,
            "ops": list(reasons),
            "partitions_saved": step.partitions_before - step.partitions_after,
            "partitions_left": step.partitions_after,
            "together": len(reasons) > 1
            or any(len({op.key for op in cut}) > 1 for cut in step.cuts),
            "reason": "; ".join(dict.fromkeys(reasons.values())),
            "layers": list(dict.fromkeys(op.key.layer for op in ops)),
        }


def _boundaries(split: Split) -> list[Row]:
    """A tensor crosses a boundary once, however many operators read it on the other side."""
    rows: dict[tuple[int, str, str, str], Row] = {}
    for edge in split.lowered.edges:
        source, destination = _side(edge.writer, "input"), _side(edge.reader, "output")
        for op, direction, other in (edge.writer, "out", destination), (edge.reader, "in", source):
            if source == destination or op is None or op.partition is None:
                continue
            dtype, shape = _crossing_type(edge, split.target), edge.operand.known_shape
            row = {
                "partition": op.partition,
                "direction": direction,
                "layer": edge.writer.key.layer if edge.writer else edge.tensor,
                "tensor": edge.tensor,
                "other_side": [],
                "dims": None if shape is None else list(shape),
                "dtype": dtype,
                "assumed": dtype != edge.operand.precision,
                "bytes": None if shape is None else -(-math.prod(shape) * bits_of(dtype) // 8),
            }
            kept = rows.setdefault((op.partition, direction, edge.tensor, dtype), row)
            kept["other_side"] = list(dict.fromkeys([*kept["other_side"], other]))
    return sorted(rows.values(), key=lambda row: (row["partition"], row["direction"]))


def _side(op: Op | None, end: str) -> str:
    return end if op is None else "cpu" if op.partition is None else f"partition {op.partition}"


def _crossing_type(edge: Edge, target: Target) -> str:
    """The type in which a tensor crosses a boundary: that of its quantizer, or else the type that
    the target gives to float tensors."""
    operand, writer = edge.operand, edge.writer
    if operand.quantized or "float" not in operand.dtype or target.computes_in == "as_written":
        return operand.precision
    if writer is None or not writer.is_accelerated:
        return _stated_nearby(edge.reader, "readers") or target.computes_in
    conditions = target.int32_outputs.get(writer.type)
    if conditions is not None and ends_subgraph(writer) and holds(conditions, writer):
        return "int32"
    return _stated_nearby(writer, "writers") or target.computes_in


def _stated_nearby(op: Op | None, side: Side) -> str | None:
    """The type of the nearest quantizer inside the partition, since a Reshape passes that type
    on."""
    while op is not None and op.is_accelerated:
        beyond = op.features if side == "writers" else op.outputs
        if stated := next((item.quantized for item in beyond if item.quantized), None):
            return stated
        op = next(iter(getattr(op, side)), None)
    return None
