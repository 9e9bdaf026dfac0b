"""Keeps OpenVINO's integer kernels when a file's tensors are tapped or forced."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE
from pipeline.runtimes.openvino import library
from pipeline.runtimes.taps import FORCED, TAPPED, Tapper


class OnnxTapper(Tapper):
    """States the shapes of forced tensors, which OpenVINO needs and many files leave out."""

    def add_taps(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Mapping[str, np.ndarray]
    ) -> None:
        super().add_taps(graph, tapped, forced)
        _round_again(graph, {it + TAPPED for it in tapped if it not in forced})
        operations = library.read(self.file).get_ops() if forced else []
        shapes = {n: it.partial_shape for op in operations for it in op.outputs() for n in it.names}
        inputs = {value.name: value for value in graph.input}
        for name, array in forced.items():
            known = shapes[name] if name in shapes and shapes[name].rank.is_static else None
            lengths = [it.get_length() if it.is_static else None for it in known or ()]
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            stated = onnx.helper.make_tensor_type_proto(
                element_type, lengths or [None] * array.ndim
            )
            inputs[name + FORCED].type.CopyFrom(stated)


def _round_again(graph: onnx.GraphProto, taps: Collection[str]) -> None:
    """Give each tap its own quantizer, fed by the dequantized values. A conv needs uint8, and
    OpenVINO converts int8 to that only if nothing else reads the integers."""
    rounding = {it.output[0]: it for it in graph.node if it.op_type == QUANTIZE}
    floats = {it.input[0]: it.output[0] for it in graph.node if it.op_type == DEQUANTIZE}
    for node in (it for it in graph.node if it.op_type == "Identity" and it.output[0] in taps):
        if (levels := node.input[0]) in rounding and levels in floats:
            name = node.output[0]
            node.CopyFrom(rounding[levels])
            node.name, node.input[0], node.output[0] = name, floats[levels], name
