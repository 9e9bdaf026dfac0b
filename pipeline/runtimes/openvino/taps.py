"""States the shapes of forced tensors. OpenVINO needs their rank, and their number of channels
for an integer kernel, and many files state neither."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from pipeline.runtimes.openvino import library
from pipeline.runtimes.taps import FORCED, Tapper


class ShapingTapper(Tapper):
    def add_taps(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Mapping[str, np.ndarray]
    ) -> None:
        super().add_taps(graph, tapped, forced)
        operations = library.read_onnx(self.file).get_ops() if forced else []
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
