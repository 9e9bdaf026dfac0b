"""Converts the partitions that a runtime really made into the form that estimates have."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.analysis.placement.lowering import Edge, Lowered
from pipeline.analysis.placement.ops import ACCELERATED, Cause, Op, Operand, Verdict
from pipeline.analysis.placement.split import Split
from pipeline.analysis.placement.target import Target
from pipeline.models.layer_graph import input_member
from pipeline.runtimes.readings import Operator, Partitioned, Value


def real_split(name: str, found: Partitioned) -> Split:
    """Operators that read only constants are left out, unless they are inside a partition."""
    lowered = Lowered({f"input {n}": list(it.shape) for n, it in enumerate(found.inputs)}, {})
    inputs = {it.name: f"input {n}" for n, it in enumerate(found.inputs)}
    ops: dict[Operator | None, Op] = {}

    def connect(values: Sequence[Value], reader: Op | None) -> None:
        for value in (it for it in values if it.writer in ops or it.name in inputs):
            writer, tensor = ops.get(value.writer), inputs.get(value.name, value.name)
            lowered.edges.append(Edge(tensor, writer, reader, Operand(value.shape, value.dtype)))
            if writer and reader:
                writer.readers.append(reader)
                reader.writers.append(writer)

    for it in found.operators:
        reads_data = any(value.writer in ops or value.name in inputs for value in it.inputs)
        if reads_data or it.partition is not None:
            op = Op(it.op, [], [], macs=it.macs, partition=it.partition)
            op.members, op.is_quantizer = it.members or (input_member(0),), it.role == "conversion"
            cause = Cause.LIMIT if it.is_known else Cause.UNLISTED
            refused = Verdict("cpu", it.reason, cause, it.op, str(it.reason))
            op.verdict = refused if it.partition is None else ACCELERATED
            connect(it.inputs, op)
            lowered.ops.append(ops.setdefault(it, op))
    connect(found.outputs, None)
    target = Target(name=found.delegate, computes_in="as_written", accelerator={})
    return Split(name, target, lowered, is_measured=True)
