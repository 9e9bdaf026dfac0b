"""Writes an export's guards into its ONNX graph, so that the file fails where it would be wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.data.batch import InputSpec
from pipeline.models.guards import interpret, shown

_MARK = "quantscope.guard"


def set_guard_nodes(graph: ir.Graph, guards: Sequence[str], specs: Sequence[InputSpec]) -> None:
    """ONNX has no assertion, so each guard ends in a Gather whose index is out of bounds when it
    is broken. onnxruntime's error gives that node's name, which is the guard."""
    graph.remove([node for node in graph if _MARK in node.meta], safe=True)
    added: list[ir.Node] = []

    def node(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        added.append(ir.node(op, inputs, attributes, name=f"guard/{op}_{len(added)}"))
        added[-1].outputs[0].name = f"guard_{len(added)}"
        added[-1].meta[_MARK] = True
        return added[-1].outputs[0]

    def apply(op: str, *operands: Any) -> ir.Value:
        if op == "Constant":
            return node(op, value=ir.tensor(np.array(operands, np.float32)))
        if op == "Shape":
            position, axis = operands
            length = node(op, graph.inputs[position], start=axis, end=axis + 1)
            return node("Cast", length, to=ir.DataType.FLOAT)
        return node(op, *operands)

    for guard in guards:
        index = node("Cast", node("Not", interpret(guard, apply)), to=ir.DataType.INT64)
        node("Gather", node("Constant", value=ir.tensor(np.zeros(1, np.int64))), index)
        added[-1].name = f"guard: this model is right only where {shown(guard, specs)}"
    if added:
        graph.insert_before(graph[0], added)
