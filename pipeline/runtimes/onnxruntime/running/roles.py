"""Classifies each node of the optimised graph as integer, float, conversion or other work."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from pipeline.models.onnx import ops
from pipeline.models.onnx.raising import unpacking
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.file_nodes import CONTROL_OPS, FREE_OPS

REORDERS = ("ReorderInput", "ReorderOutput")
COPIES = ("MemcpyFromHost", "MemcpyToHost")

_MORE_INTEGER_KERNELS = ("QLinear", "QAttention", "QOrdered")
_INT8_ACCURACY = 4  # at this level MatMulNBits quantizes its input; at others it unpacks to float
_BLOCKS_OF_2_BITS = (32, 64, 128)


def read_roles(run: Sequence[ir.Node], inserted: Collection[ir.Node]) -> dict[ir.Node, Role]:
    """`run` is in running order. The `inserted` nodes are those that the runtime added."""
    changes_layout = any(map(_is_channels_last, run))
    quantized: set[ir.Value] = set()  # tensors of integers that stand for real numbers
    roles: dict[ir.Node, Role] = {}
    unpackers = {node for node in run if unpacking(node)}  # these dequantize an embedding's rows
    for node in run:
        on_integers = bool(node.inputs) and node.inputs[0] in quantized
        if (
            node in unpackers
            or _converts(node)
            or (node.op_type == "Transpose" and node in inserted and changes_layout)
        ):
            roles[node] = "conversion"
        elif is_integer_kernel(node):
            roles[node] = "integer"
        elif node.op_type in (*FREE_OPS, *CONTROL_OPS, "Cast"):
            roles[node] = "other"
        elif on_integers or _reads_bytes(node):
            roles[node] = "integer"  # such as a max pool
        else:
            roles[node] = "float" if _may_be_float(node) else "other"
        keeps = on_integers and not ops.involves_quantization(node) and node.op_type != "Cast"
        rounds = ops.rounded_result(node) is not None
        if keeps or rounds or node.op_type in (ops.QUANTIZE, ops.DYNAMIC_QUANTIZE):
            quantized.update(node.outputs[: 0 if node.op_type in ops.SHAPE_READERS else 1])
    return roles


def is_integer_kernel(node: ir.Node) -> bool:
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        level = node.attributes.get_int("accuracy_level", 0)
        return level == _INT8_ACCURACY and slow_setting(node) is None
    return ops.is_integer_op(node) or node.op_type.startswith(_MORE_INTEGER_KERNELS)


def slow_setting(node: ir.Node) -> str | None:
    """The reason why a MatMulNBits gets none of the CPU's fast kernels, or None. Such a node
    converts all of its weights to float on every run, whatever its `accuracy_level`."""
    bits, zero_points = node.attributes.get_int("bits", 4), ops.input_of(node, 3)
    if ops.input_of(node, 4) is not None:
        return "group_index"
    if zero_points is not None and zero_points.dtype and zero_points.dtype.is_floating_point():
        return "float_zero_points"
    if bits == 2 and node.attributes.get_int("block_size") not in _BLOCKS_OF_2_BITS:
        return "block_size"
    is_rounding = node.attributes.get_int("accuracy_level", 0) == _INT8_ACCURACY
    return None if bits == 4 or is_rounding else "accuracy_level"


def _converts(node: ir.Node) -> bool:
    if ops.is_quantizer(node) or node.op_type in (*REORDERS, *COPIES):
        return True
    if node.op_type == "Cast":  # a cast of indices or a mask is the model's own work
        ends = (*node.inputs, *node.outputs)
        return _rescales(node) or all(v and v.dtype and v.dtype.is_floating_point() for v in ends)
    return _rescales(node)


def _rescales(node: ir.Node) -> bool:
    """Dynamic quantization follows an integer op with a Cast, and a Mul by a product of scales."""
    writers = [(value.producer(), value.index()) for value in node.inputs if value is not None]
    if node.op_type == "Cast":
        return any(writer and writer.op_type in ops.UNSCALED for writer, _ in writers)
    return node.op_type == "Mul" and any(
        (writer.op_type, index) == (ops.DYNAMIC_QUANTIZE, 1)
        or (writer.op_type == "Cast" and _rescales(writer))
        for writer, index in writers
        if writer is not None
    )


def _reads_bytes(node: ir.Node) -> bool:
    value = ops.input_of(node, 0)
    return value is not None and value.dtype in (ir.DataType.INT8, ir.DataType.UINT8)


def _may_be_float(node: ir.Node) -> bool:
    """False for arithmetic on shapes, indices and masks."""
    types = [value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype]
    return not types or any(dtype.is_floating_point() for dtype in types)


def _is_channels_last(node: ir.Node) -> bool:
    marks = node.domain.endswith("nhwc"), node.op_type.startswith("Nhwc")
    return any(marks) or bool(node.attributes.get_int("channels_last", 0))
