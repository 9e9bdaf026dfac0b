"""An ONNX graph's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch

from pipeline.models import onnx_graph as nodes
from pipeline.models.base import Weight

_ROLE_INPUTS = {
    "Conv": {"weight": 1, "bias": 2},
    "ConvTranspose": {"weight": 1, "bias": 2},
    "Gemm": {"weight": 1, "bias": 2},
    "MatMul": {"weight": 1},  # a Linear on more than two axes is MatMul, then Add
    "Add": {"bias": 1},
}


def onnx_weights(graph: ir.Graph, names: Mapping[str, bool] | None) -> dict[str, Weight]:
    """`names` tells weights from other constants, and says of each whether it is a buffer.

    Without it, every stored float tensor is a weight.
    """
    found: dict[str, Weight] = {}
    for node in graph:
        parameters = None if nodes.is_quantizer(node) else nodes.stamp_of(node).parameters
        for role, position in _ROLE_INPUTS.get(node.op_type, {}).items() if parameters else ():
            name, weight = getattr(parameters, role), stored_weight(nodes.input_of(node, position))
            if name and weight:
                is_transposed = node.op_type == "MatMul"
                found.setdefault(name, _permuted(weight, [1, 0]) if is_transposed else weight)
    for name, value in graph.initializers.items():
        if name in found or (names is not None and name not in names):
            continue
        uses = [use for use in value.uses() if not (nodes.is_quantizer(use.node) and use.idx)]
        used_as = (
            uses[0].node.outputs[0] if uses and uses[0].node.op_type == nodes.DEQUANTIZE else value
        )
        weight = stored_weight(used_as) if uses else None
        if weight and weight.values.is_floating_point() and (names or weight.values.ndim):
            is_buffer = (
                names[name]
                if names
                else uses[0].node.op_type == "BatchNormalization" and uses[0].idx > 2
            )
            found[name] = Weight(weight.values, weight.scale, is_buffer)
    return found


def stored_weight(value: ir.Value | None) -> Weight | None:
    """A stored tensor seen through any quantizers and transposes. None if it is not stored."""
    array = nodes.constant(value)
    if array is not None:
        return Weight(_tensor(array))
    node = value.producer() if value else None
    if node is None or node.op_type not in (nodes.QUANTIZE, nodes.DEQUANTIZE, "Transpose"):
        return None
    source = stored_weight(node.inputs[0])
    if source is None:
        return None
    if node.op_type == "Transpose":
        reverse = range(source.values.ndim)[::-1]
        return _permuted(source, list(node.attributes.get_ints("perm", reverse)))
    grid, array = nodes.grid_of(node), source.values.numpy()
    if grid is None:
        return None
    if node.op_type == nodes.QUANTIZE:
        return Weight(_tensor(grid.quantize(array)))
    return Weight(_tensor(grid.dequantize(array)), _tensor(grid.shaped(array)[0]))


def _permuted(weight: Weight, order: list[int]) -> Weight:
    scale = weight.scale
    if scale is not None and scale.ndim:
        scale = scale.permute(order)
    return Weight(weight.values.permute(order), scale)


def _tensor(array: np.ndarray) -> torch.Tensor:
    is_native = np.issubdtype(array.dtype, np.number) or array.dtype == np.bool_
    return torch.from_numpy(np.array(array, dtype=array.dtype if is_native else np.float32))
