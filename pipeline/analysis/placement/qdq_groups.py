"""Finds QDQ groups: an operator with its quantizers, which a provider takes or refuses whole.

The conditions follow onnxruntime's `qdq_selectors.cc`.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant, qparams_of
from pipeline.models.quant_params import QuantParams

# These need a quantizer on every input. The other operators need one only on their first input.
_ON_SEVERAL = "Add Concat Conv ConvTranspose Div Gemm MatMul Max Min Mul Pow PRelu Sub"
_MOVERS = "Expand Flatten Gather MaxPool Reshape Resize Squeeze Tile Transpose Unsqueeze"
_OTHERS = """
    Abs AveragePool BatchNormalization Ceil Clip Cos DepthToSpace Elu Exp Floor Gelu
    GlobalAveragePool GlobalMaxPool InstanceNormalization LayerNormalization LeakyRelu Log
    LogSoftmax LRN Neg Pad ReduceMax ReduceMean ReduceMin ReduceSum Relu Round Sigmoid Sign Sin
    Slice Softmax SpaceToDepth Split Sqrt Tanh
"""
_ALL_INPUTS, _KEEP_THEIR_SCALE = frozenset(_ON_SEVERAL.split()), frozenset(_MOVERS.split())
_GROUPED = _ALL_INPUTS | _KEEP_THEIR_SCALE | frozenset(_OTHERS.split())


def group_of(node: ir.Node) -> list[ir.Node]:
    """The quantizers in an operator's group, with any ReLU or Clip that they make redundant."""
    if node.op_type not in _GROUPED:
        return []
    wanted = node.inputs if node.op_type in _ALL_INPUTS else node.inputs[:1]
    writers = [value.producer() for value in wanted if value is not None]
    before = [it for it in writers if it is not None and it.op_type == ops.DEQUANTIZE]
    after = [way_to_quantizer(value) for value in node.outputs if value.name]
    if not before or before != writers:
        return []
    if not all(after):
        return before if node.op_type == "Gemm" else []  # only a Gemm may write floats
    activations = before[:1] if node.op_type in nodes.WEIGHTED_OPS else before
    first, *rest = every = [qparams_of(it) for it in (*activations, *(way[-1] for way in after))]
    if len({qparams and qparams.dtype for qparams in every}) > 1:
        return []
    is_rescaled = not all(first and other and first.is_same(other) for other in rest)
    if is_rescaled and node.op_type in _KEEP_THEIR_SCALE:
        return []
    return [*before, *(part for way in after for part in way)]


def way_to_quantizer(value: ir.Value) -> list[ir.Node]:
    """The nodes up to the QuantizeLinear that is a tensor's only reader, or an empty list."""
    reader = ops.sole_reader(value)
    if reader is None or reader.op_type not in ("Relu", "Clip"):
        return [reader] if reader is not None and reader.op_type == ops.QUANTIZE else []
    last = ops.sole_reader(reader.outputs[0])
    if last is None or last.op_type != ops.QUANTIZE:
        return []
    return [reader, last] if _is_redundant(reader, qparams_of(last)) else []


def _is_redundant(clamp: ir.Node, qparams: QuantParams | None) -> bool:
    """Whether the quantizer's range lies within the clamp's."""
    if qparams is None or qparams.axis is not None:
        return False
    widest = 0.0 if clamp.op_type == "Relu" else -np.inf, np.inf
    given = (constant(ops.input_of(clamp, position)) for position in (1, 2))
    bounds = [end if own is None else own.item() for own, end in zip(given, widest, strict=True)]
    return tuple(qparams.quantize(torch.tensor(bounds)).tolist()) == qparams.limits
