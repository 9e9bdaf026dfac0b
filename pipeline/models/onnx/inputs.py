"""Reads the types and shapes of an ONNX graph's inputs, and refuses those that cannot be fed."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from pipeline.core.errors import InputError
from pipeline.data.batch import InputSpec
from pipeline.models.onnx import nodes


def require_tensors(graph: ir.Graph) -> None:
    for value in (*nodes.real_inputs(graph), *graph.outputs):
        is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
        if not is_tensor or (value.dtype and not _is_numpys(value.dtype)):
            raise InputError(
                f"'{value.name}' is of type {value.type}. An ONNX model's inputs and outputs must "
                "be tensors of a number type that numpy has."
            )


def _is_numpys(dtype: ir.DataType) -> bool:
    """Whether plain numpy has the type. Strings, bfloat16, float8 and int4 do not count."""
    return dtype != ir.DataType.STRING and dtype.numpy().isbuiltin == 1


def input_spec(value: ir.Value) -> InputSpec:
    dtype = torch.from_numpy(np.empty(0, (value.dtype or ir.DataType.FLOAT).numpy())).dtype
    if value.shape is None:
        return InputSpec(str(value.name), dtype, None)
    lengths = tuple(n if isinstance(n, int) and n > 0 else None for n in value.shape)
    for node in (node for node in value.consumers() if node.op_type == "GroupQueryAttention"):
        width = (node.outputs[0].shape or [None])[-1]
        if len(lengths) == 4 and isinstance(width, int):  # genai's builder states no head size
            lengths = (*lengths[:3], width // node.attributes.get_int("num_heads", 1))
    return InputSpec(str(value.name), dtype, lengths)
