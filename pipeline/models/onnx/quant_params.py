"""The scale and zero point that give an ONNX graph's integer tensors their meaning."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.onnx import ops
from pipeline.models.quant_params import QuantParams, are_defaults

# They rearrange or pick integers, so the meaning of their first input is that of their output.
_MOVERS = """
    AveragePool Clip DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize
    Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze
"""
_KEEPS_GRID = frozenset(_MOVERS.split())


def widened(array: np.ndarray) -> Tensor:
    """Types that numpy lacks, such as int4 and bfloat16, become wider ones."""
    is_native = np.issubdtype(array.dtype, np.number) or array.dtype == np.bool_
    if is_native and array.flags.writeable:
        return torch.from_numpy(np.asarray(array))
    wide = np.int16 if "int" in array.dtype.name else np.float32
    return torch.from_numpy(np.array(array, dtype=array.dtype if is_native else wide))


def dequantized(array: np.ndarray, qparams: QuantParams) -> Tensor:
    return qparams.dequantize(widened(np.asarray(array)))


def quantized(values: Tensor, qparams: QuantParams) -> np.ndarray:
    """In the type that the graph stores."""
    levels = qparams.quantize(values)
    return (levels.nan_to_num_() if qparams.is_integer else levels).numpy().astype(qparams.dtype)


def onnx_qparams(
    scale: np.ndarray, zero_point: np.ndarray, axis: int, block_size: int = 0
) -> QuantParams:
    """The zero point's type is that of the levels."""
    scales, zeros = widened(np.array(scale)).float(), widened(np.array(zero_point))
    zeros = zeros if zeros.is_floating_point() else zeros.long()
    is_single = scales.numel() == 1
    return QuantParams.of(
        zero_point.dtype.name,
        scale=scales.reshape(()) if is_single else scales,
        zero_point=zeros.reshape(()) if zeros.numel() == 1 else zeros,
        axis=None if is_single else axis,
        block_size=0 if is_single else block_size,
        calibrated=not are_defaults(scales, zeros),
        divides=True,
    )


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The legacy exporter stores equal tensors once, and gives the rest an Identity."""
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return None if value is None else ir.convenience.get_const_tensor(value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = stored_tensor(value)
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        # Copy-on-write, so that torch can take it as it lies on disk.
        shape = tensor.shape.numpy()
        return np.memmap(tensor.path, tensor.dtype.numpy(), "c", tensor.offset or 0, shape)
    return None if tensor is None else tensor.numpy()


def operand_qparams(operand: ops.Operand, axis: int = 1, block_size: int = 0) -> QuantParams | None:
    """None when the parameters are worked out at run time, or there are none."""
    scale, zero_point = constant(operand.scale), constant(operand.zero_point)
    if operand.zero_point is None or _is_filled_with_zeros(operand.zero_point):
        stored = stored_tensor(operand.value)
        dtype = stored.dtype if stored is not None else operand.value and operand.value.dtype
        zero_point = np.zeros((), dtype.numpy() if dtype else np.uint8)
    if scale is None or zero_point is None or (scale.ndim > 1 and not block_size):
        return None
    return onnx_qparams(scale, zero_point, axis, block_size)


def qparams_of(node: ir.Node) -> QuantParams | None:
    """That of a QuantizeLinear or DequantizeLinear node."""
    integers = node.inputs[0] if node.op_type == ops.DEQUANTIZE else node.outputs[0]
    operand = ops.Operand(integers, ops.input_of(node, 1), ops.input_of(node, 2))
    axis, block_size = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    return operand_qparams(operand, axis, block_size)


def qparams_of_integers(value: ir.Value) -> QuantParams | None:
    """None for any tensor that does not stand for real numbers."""
    # The readers' parameters come first, since they decide what the integers mean from here on.
    return _as_read(value) or _as_written(value)


def _is_filled_with_zeros(value: ir.Value | None) -> bool:
    """The legacy exporter makes the zero point of a bias at run time."""
    node = value.producer() if value else None
    if node is not None and node.op_type == "Cast":
        return _is_filled_with_zeros(node.inputs[0])
    if node is None or node.op_type != "ConstantOfShape":
        return False
    fill = node.attributes.get_tensor("value")
    return fill is None or not fill.numpy().any()


def _as_read(value: ir.Value) -> QuantParams | None:
    for node, position in value.uses():
        if node.op_type == ops.DEQUANTIZE and position == 0:
            return qparams_of(node)
        for operand in ops.operands(node) if ops.is_integer_op(node) else ():
            if operand.value is value and operand.scale is not None:
                return operand_qparams(operand)
    for node, position in value.uses():
        qparams = (
            _as_read(node.outputs[0]) if node.op_type in _KEEPS_GRID and not position else None
        )
        if qparams and qparams.axis is None:
            return qparams
    return None


def _as_written(value: ir.Value) -> QuantParams | None:
    node = value.producer()
    while node is not None and node.op_type in _KEEPS_GRID and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    if node is None:
        return None
    result = ops.rounded_result(node)
    qparams = (
        qparams_of(node) if node.op_type == ops.QUANTIZE else result and operand_qparams(result)
    )
    return qparams if qparams and (qparams.axis is None or node is value.producer()) else None
