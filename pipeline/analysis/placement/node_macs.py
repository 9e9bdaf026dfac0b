"""The MACs of a node of any domain, or why they cannot be counted."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.analysis.placement.ops import Op
from pipeline.analysis.speed.macs import OPS_WITH_MACS, UncountableError, count_macs
from pipeline.models.onnx import ops

_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm"}
# Endings of the names of onnxruntime's own operators that hold no product.
_WITHOUT_MACS = ("Gelu", "Normalization", "Softmax", "uantizeLinear", "RotaryEmbedding")


def macs_of(node: ir.Node, op: Op) -> tuple[int | None, str | None]:
    if _is_opaque(node):
        return None, f"what {node.op_type} of the domain {node.domain} computes is not known"
    if any(map(_may_have_macs, _inner_nodes(node))):
        return None, f"how often the body of {node.op_type} runs is only known at run time"
    inputs = [operand.known_shape if operand else None for operand in op.inputs]
    output = op.outputs[0].known_shape if op.outputs else None
    try:
        return count_macs(_float_type(node), inputs, output, op.attributes), None
    except UncountableError as error:
        return None, str(error)


def _float_type(node: ir.Node) -> str:
    return _FUSED.get(node.op_type) or ops.plain_op(node)


def _is_opaque(node: ir.Node) -> bool:
    is_known = ops.is_integer_op(node) or node.op_type.endswith((*_FUSED, *_WITHOUT_MACS))
    return bool(node.domain) and not is_known


def _may_have_macs(node: ir.Node) -> bool:
    return _is_opaque(node) or _float_type(node) in OPS_WITH_MACS


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    bodies = (item for item in node.attributes.values() if item.type == ir.AttributeType.GRAPH)
    return [inner for body in bodies for inner in body.as_graph().all_nodes()]
