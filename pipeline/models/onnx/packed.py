"""Unpacks the block-quantized weights of onnxruntime's own operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.deferred import Deferred
from pipeline.models.onnx import ops
from pipeline.models.onnx.quant_params import constant, onnx_qparams, stored_tensor, widened
from pipeline.models.onnx.units import stored_source
from pipeline.models.quant_params import QuantParams

Levels = tuple[Deferred, QuantParams]

# What each 4-bit code of bitsandbytes stands for, as a share of its block's largest magnitude.
_FP4 = tuple(sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def unpacked(node: ir.Node, operand: ops.Operand) -> Levels | None:
    """The weight's quantized values, in the float operator's layout. None if any part is
    computed."""
    data = stored_tensor(operand.value and stored_source(operand.value))
    scale, zero_point = constant(operand.scale), constant(operand.zero_point)
    is_computed = operand.zero_point and zero_point is None
    if data is None or scale is None or not data.size or is_computed:
        return None
    return _READERS[node.op_type](node, data, scale, zero_point)


def _n_bits(node: ir.Node, data: Any, scale: np.ndarray, zeros: np.ndarray | None) -> Levels:
    """Unpacks MatMulNBits, which stores a row for each output. `g_idx` may give each input's
    block."""
    inputs, outputs, block = (node.attributes.get_int(n, 0) for n in ("K", "N", "block_size"))
    bits, scale = node.attributes.get_int("bits", 4), scale.reshape(outputs, -1)
    zeros = _zero_points(zeros, scale, bits)
    if (blocks := constant(ops.input_of(node, 4))) is not None:
        scale, zeros = (it[:, blocks[:inputs]] for it in np.broadcast_arrays(scale, zeros))
        block = 1

    def make() -> Tensor:
        return widened(_split_bytes(data.numpy().reshape(outputs, -1), bits)[:, :inputs].T)

    qparams = onnx_qparams(f"uint{bits}", scale.T, zeros.T, 0, block)
    return Deferred.of((inputs, outputs), torch.uint8, make), qparams


def _gather(node: ir.Node, data: Any, scale: np.ndarray, zeros: np.ndarray | None) -> Levels:
    """Unpacks GatherBlockQuantized. Only uint8 data is packed, along its last axis."""
    axis, dtype = node.attributes.get_int("quantize_axis", 1) % scale.ndim, data.dtype.numpy().name
    is_shared = axis == scale.ndim - 1 and len(data.shape) != scale.ndim  # shared with MatMulNBits
    rows = (scale.shape if is_shared else data.shape.numpy())[:-1]
    bits = node.attributes.get_int("bits", 4) if dtype == "uint8" else 0
    shape = (*rows, data.size // math.prod(rows) * (8 // (bits or 8)))
    if bits:
        dtype, zeros = f"uint{bits}", _zero_points(zeros, scale, bits)

    def make() -> Tensor:
        return widened((_split_bytes(data.numpy(), bits) if bits else data.numpy()).reshape(shape))

    block = node.attributes.get_int("block_size", 128) or shape[axis]
    return Deferred.of(shape, torch.int16, make), onnx_qparams(dtype, scale, zeros, axis, block)


def _bnb4(node: ir.Node, data: Any, scale: np.ndarray, _: np.ndarray | None) -> Levels:
    """Unpacks MatMulBnb4. Its blocks run through the flattened weight, and high bits come first."""
    inputs, outputs, block = (node.attributes.get_int(n, 0) for n in ("K", "N", "block_size"))
    name, codebook = ("nf4", _NF4) if node.attributes.get_int("quant_type") else ("fp4", _FP4)

    def make() -> Tensor:
        codes = _split_bytes(data.numpy().reshape(-1, 1), 4)[:, ::-1].flatten()[: inputs * outputs]
        return torch.from_numpy(np.array(codebook, np.float32)[codes].reshape(outputs, inputs))

    levels, part = Deferred.of((outputs, inputs), torch.float32, make), math.gcd(block, inputs)
    scale = scale.repeat(block // part)[: inputs * outputs // part].reshape(outputs, -1)
    qparams = replace(onnx_qparams(name, scale, None, 1, part), codebook=codebook)
    is_transposed = node.attributes.get_int("transB", 1)
    return (
        (levels.viewed(torch.t), qparams.permuted([1, 0])) if is_transposed else (levels, qparams)
    )


def _zero_points(given: np.ndarray | None, scale: np.ndarray, bits: int) -> np.ndarray:
    """Reads zero points, which may be packed like the weights, be floats, or default to
    mid-range."""
    if given is None:
        return np.array(2 ** (bits - 1))
    rows = given.reshape(*scale.shape[:-1], -1)
    return _split_bytes(rows, bits)[..., : scale.shape[-1]] if given.dtype == np.uint8 else rows


def _split_bytes(rows: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks bytes along the last axis, low bits first."""
    parts = np.stack([(rows >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return parts.reshape(*rows.shape[:-1], -1)


_READERS: dict[str, Callable[..., Levels]] = {
    "MatMulNBits": _n_bits,
    "GatherBlockQuantized": _gather,
    "MatMulBnb4": _bnb4,
}
