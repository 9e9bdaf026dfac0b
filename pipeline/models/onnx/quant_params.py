"""The scale and zero point that give an ONNX graph's integer tensors their meaning."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from pipeline.models import quant_params as grids
from pipeline.models.onnx import ops

# They rearrange or pick integers, so the meaning of their first input is that of their output.
_MOVERS = """
    AveragePool Clip DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize
    Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze
"""
_KEEPS_GRID = frozenset(_MOVERS.split())


@dataclass(frozen=True)
class QuantParams:
    """A scale and zero point: one of each, or one for each position or block along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int
    block_size: int = 0

    @property
    def limits(self) -> tuple[int, int] | None:
        """None for a float8 type."""
        if "int" not in self.zero_point.dtype.name:
            return None
        limits = ml_dtypes.iinfo(self.zero_point.dtype)
        return int(limits.min), int(limits.max)

    @property
    def starts_at_zero(self) -> bool:
        return self.limits is not None and bool((self.zero_point == self.limits[0]).all())

    def described(self) -> grids.QuantParams:
        """In the terms that every form shares."""
        scale = torch.tensor(self.scale.astype(np.float32))
        zero_point = torch.tensor(self.zero_point.astype(np.int64))
        return grids.QuantParams.of(
            self.zero_point.dtype.name,
            scale=scale,
            zero_point=zero_point,
            axis=self.axis if scale.numel() > 1 else None,
            calibrated=not grids.are_defaults(scale, zero_point),
        )

    def is_same(self, other: QuantParams) -> bool:
        parts = (self.scale, other.scale), (self.zero_point, other.zero_point)
        layouts = {
            (qparams.zero_point.dtype, qparams.axis, qparams.block_size)
            for qparams in (self, other)
        }
        return len(layouts) == 1 and all(np.array_equal(*pair) for pair in parts)

    def dequantize(self, values: np.ndarray) -> np.ndarray:
        scale, zero_point = self.shaped(values)
        real = values.astype(np.float32)
        if zero_point.any():
            real -= zero_point.astype(np.float32)
        real *= scale
        return real

    def quantize(self, values: np.ndarray) -> np.ndarray:
        scale, zero_point = self.shaped(values)
        if self.limits is None:
            largest = float(ml_dtypes.finfo(zero_point.dtype).max)
            return np.clip(values / scale, -largest, largest).astype(zero_point.dtype)
        steps = np.nan_to_num(np.rint(values / scale) + zero_point.astype(np.float32))
        return np.clip(steps, *self.limits).astype(zero_point.dtype)

    def shaped(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both, ready to broadcast against `values`."""

        def shape(given: np.ndarray) -> np.ndarray:
            if given.size == 1:
                return given.reshape(())
            axis = self.axis % values.ndim
            if self.block_size:
                return given.take(np.arange(values.shape[axis]) // self.block_size, axis)
            return given.reshape([-1 if i == axis else 1 for i in range(values.ndim)])

        return shape(self.scale).astype(np.float32), shape(self.zero_point)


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
    return QuantParams(scale, zero_point, axis, block_size)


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
        if qparams and qparams.scale.size == 1:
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
    return qparams if qparams and (qparams.scale.size == 1 or node is value.producer()) else None
