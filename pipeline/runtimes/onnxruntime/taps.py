"""Keeps onnxruntime's kernels as they are when a file's tensors are tapped."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from torch import Tensor

from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.runtimes.onnxruntime import signedness as signs
from pipeline.runtimes.taps import Load, Tapper


class OrtTapper(Tapper):
    def __init__(self, load: Load, file: OnnxFile, device: str) -> None:
        super().__init__(load, file, device)
        prefers_uint8 = signs.runtime_prefers_uint8(device)
        self._unsigned = signs.lone_int8_pairs(file.proto.graph) if prefers_uint8 else set()

    def add_taps(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Mapping[str, np.ndarray]
    ) -> None:
        signs.make_unsigned(graph, self._unsigned)
        super().add_taps(graph, tapped, forced)
        # The runtime forgets a reader when it merges a Pad into a conv or a pool, and would then
        # rename the tensor to its tap. It leaves the name of an output alone.
        padded = _padded(graph).intersection(tapped) - {value.name for value in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in padded)

    def as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray | None:
        array = super().as_stored(point, tensor)
        is_unsigned = array is not None and point.qparams and point.name in self._unsigned
        return signs.to_unsigned(np.asarray(array)) if is_unsigned else array

    def as_tensor(self, point: TapPoint, array: np.ndarray) -> Tensor:
        is_unsigned = point.name in self._unsigned
        return super().as_tensor(point, signs.to_signed(array) if is_unsigned else array)


def _padded(graph: onnx.GraphProto) -> set[str]:
    """The tensors that a Pad reads, perhaps through nodes that the runtime drops."""
    found: set[str] = set()
    for node in reversed(graph.node):
        passes_on = node.op_type in ("Identity", "Dropout", "Cast") and node.output[0] in found
        if node.op_type == "Pad" or passes_on:
            found.add(node.input[0])
    return found
