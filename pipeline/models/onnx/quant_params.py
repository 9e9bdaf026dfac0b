"""The scale and zero point that give an ONNX graph's integer tensors their meaning."""

from __future__ import annotations

import json
import mmap
import os
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.deferred import Deferred
from pipeline.models.onnx import ops
from pipeline.models.quant_params import QuantParams, are_defaults

# These only rearrange or pick integers, so their output has the scale of their first input.
_MOVERS = """
    AveragePool Clip DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize
    Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze
"""
_KEEPS_LEVELS = frozenset(_MOVERS.split())
LEVELS = "quantscope.levels"  # an attribute for a type and range that ONNX cannot express
_maps: weakref.WeakValueDictionary[tuple[Path, int], mmap.mmap] = weakref.WeakValueDictionary()


def widened(array: np.ndarray) -> Tensor:
    """Converts to torch, widening the types that plain numpy does not have, such as int4."""
    is_native = np.issubdtype(array.dtype, np.number) or array.dtype == np.bool_
    if is_native and array.flags.writeable:
        return torch.from_numpy(np.asarray(array))
    wide = np.int16 if "int" in array.dtype.name else np.float32
    return torch.from_numpy(np.array(array, dtype=array.dtype if is_native else wide))


def dequantized(array: np.ndarray, qparams: QuantParams) -> Tensor:
    return qparams.dequantize(widened(np.asarray(array)))


def quantized(values: Tensor, qparams: QuantParams) -> np.ndarray:
    """Quantizes values to the type that the graph stores."""
    levels = qparams.quantize(values)
    return (levels.nan_to_num_() if qparams.is_integer else levels).numpy().astype(qparams.dtype)


def onnx_qparams(
    dtype: str,
    scale: np.ndarray,
    zero_point: np.ndarray | None,
    axis: int = 1,
    block_size: int = 0,
) -> QuantParams:
    scales = widened(np.array(scale)).float()
    zeros = torch.tensor(0) if zero_point is None else widened(np.array(zero_point))
    zeros = zeros.float() if zeros.is_floating_point() else zeros.long()
    # An integer operator may have one scale and a zero point for each channel, or the reverse.
    scales, zeros = torch.broadcast_tensors(
        *(part.reshape(()) if part.numel() == 1 else part for part in (scales, zeros))
    )
    is_single = scales.ndim == 0
    return QuantParams.of(
        dtype,
        scale=scales,
        zero_point=zeros,
        axis=None if is_single else axis,
        block_size=0 if is_single else block_size,
        calibrated=not are_defaults(scales, zeros),
        divides=True,
    )


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A value's stored tensor. It looks through Identity, which the legacy exporter uses for
    ties."""
    return ir.convenience.get_const_tensor(ops.before(value, ["Identity"])) if value else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = stored_tensor(value)
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        mapped = _mapped(Path(tensor.path))
        return np.ndarray(tensor.shape.numpy(), tensor.dtype.numpy(), mapped, tensor.offset or 0)
    return None if tensor is None else tensor.numpy()


def _mapped(path: Path) -> mmap.mmap:
    """Maps a side file copy-on-write, so that torch can use it straight from disk.

    All tensors in use share one map, since each map keeps a file open and macOS allows only 256.
    """
    with path.open("rb") as file:
        key = path, os.fstat(file.fileno()).st_mtime_ns
        return _maps.get(key) or _maps.setdefault(
            key, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        )


def deferred(value: ir.Value | None) -> Deferred | None:
    """A stored tensor that is read and widened only when it is used."""
    if (tensor := stored_tensor(value)) is None:
        return None
    dtype = widened(np.zeros(0, tensor.dtype.numpy())).dtype
    return Deferred.of(tensor.shape.numpy(), dtype, lambda: widened(np.asarray(constant(value))))


def store(graph: Any, name: str, array: np.ndarray) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def operand_qparams(operand: ops.Operand, block_size: int = 0) -> QuantParams | None:
    """An operand's parameters. None if it has none, or they are computed at run time."""
    scale, zero_point = constant(operand.scale), constant(operand.zero_point)
    computed = operand.zero_point if zero_point is None else None
    if scale is None or (computed and not _is_filled_with_zeros(computed)):
        return None
    if scale.ndim > 1 and not block_size:  # shaped to broadcast against the operand or the result
        if scale.size not in scale.shape:
            return None
        scale, zero_point = scale.flatten(), None if zero_point is None else zero_point.flatten()
    return onnx_qparams(level_type(operand), scale, zero_point, operand.axis, block_size)


def qparams_of(node: ir.Node) -> QuantParams | None:
    """The parameters of a QuantizeLinear or DequantizeLinear node."""
    axis, block_size = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    levels = node.inputs[0] if node.op_type == ops.DEQUANTIZE else node.outputs[0]
    operand = ops.Operand(levels, ops.input_of(node, 1), ops.input_of(node, 2), axis)
    qparams = operand_qparams(operand, block_size)
    stated = json.loads(node.attributes.get_string(LEVELS, "{}"))
    saturates = bool(node.attributes.get_int("saturate", 1))
    return qparams and replace(qparams, saturates=saturates, **stated)


def level_type(operand: ops.Operand) -> str:
    """An operand's integer type. If the file omits it, the zero point or the writer shows it."""
    origin = operand.value and ops.before(operand.value, _KEEPS_LEVELS)
    writer = origin.producer() if origin else None
    sources, chosen = [operand.zero_point, operand.value, origin], None
    if writer is not None and writer.op_type == ops.QUANTIZE:
        sources.append(ops.input_of(writer, 2))
        chosen = writer.attributes.get_int("output_dtype")
    for source in filter(None, sources):
        stored = stored_tensor(source)
        if dtype := source.dtype if stored is None else stored.dtype:
            return dtype.numpy().name
    return ir.DataType(chosen or ir.DataType.UINT8).numpy().name


def qparams_of_integers(value: ir.Value) -> QuantParams | None:
    """The parameters of a quantized tensor, or None if the tensor is not quantized."""
    # The readers' parameters come first, since they decide what the integers mean from here on.
    return _as_read(value) or _as_written(value)


def _is_filled_with_zeros(value: ir.Value) -> bool:
    """Whether it is a tensor of zeros built at run time, as the legacy exporter's zero points
    are."""
    node = ops.before(value, ["Cast"]).producer()
    if node is None or node.op_type != "ConstantOfShape":
        return False
    fill = node.attributes.get_tensor("value")
    return fill is None or not fill.numpy().any()


def _as_read(value: ir.Value) -> QuantParams | None:
    for node, position in value.uses():
        if node.op_type == ops.DEQUANTIZE and position == 0:
            return qparams_of(node)
        is_plain = ops.is_integer_op(node) and node.op_type not in ops.PACKED_WEIGHTS
        for operand in ops.operands(node) if is_plain else ():
            if operand.value is value and operand.scale is not None:
                return operand_qparams(operand)
    for node, position in value.uses():
        qparams = (
            _as_read(node.outputs[0]) if node.op_type in _KEEPS_LEVELS and not position else None
        )
        if qparams and qparams.axis is None:
            return qparams
    return None


def _as_written(value: ir.Value) -> QuantParams | None:
    node = ops.before(value, _KEEPS_LEVELS).producer()
    if node is None:
        return None
    result = ops.rounded_result(node)
    qparams = (
        qparams_of(node) if node.op_type == ops.QUANTIZE else result and operand_qparams(result)
    )
    return qparams if qparams and (qparams.axis is None or node is value.producer()) else None
