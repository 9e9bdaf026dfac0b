"""An ONNX graph's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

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
    found = dict(_layer_weights(graph))
    for name, value in graph.initializers.items():
        # A quantizer's scale and zero point are not weights.
        uses = [use for use in value.uses() if not (nodes.is_quantizer(use.node) and use.idx)]
        if name in found or not uses or (names is not None and name not in names):
            continue
        reader, position = uses[0]
        weight = stored_weight(reader.outputs[0] if reader.op_type == nodes.DEQUANTIZE else value)
        if weight and weight.values.is_floating_point() and (names or weight.values.ndim):
            is_statistic = reader.op_type == "BatchNormalization" and position > 2
            found[name] = Weight(
                weight.values, weight.scale, names[name] if names else is_statistic
            )
    return found


def _layer_weights(graph: ir.Graph) -> Iterator[tuple[str, Weight]]:
    """Those of convs and linears, under the names that their stamps keep."""
    for node in graph:
        parameters = nodes.stamp_of(node).parameters if node.op_type in _ROLE_INPUTS else None
        if parameters is None:
            continue
        for role, position in _ROLE_INPUTS[node.op_type].items():
            name, weight = getattr(parameters, role), stored_weight(nodes.input_of(node, position))
            if name and weight:
                yield name, _permuted(weight, [1, 0]) if node.op_type == "MatMul" else weight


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
