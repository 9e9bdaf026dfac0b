"""The ONNX form, run by onnxruntime on its real kernels."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.models import onnx_graph as nodes
from pipeline.models import onnx_sessions as sessions
from pipeline.models.base import FLOAT_TWIN_FILE, Model, Provenance, Trace, Weight
from pipeline.models.binding import InputSpec, conform
from pipeline.models.flow import Flow, Tap
from pipeline.models.graph import GraphModel
from pipeline.models.onnx_flow import TapPoint, read_flow
from pipeline.models.onnx_weights import onnx_weights

PROVENANCE_KEY = "quantscope.provenance"
OUTPUT_PATHS_KEY = "quantscope.output_paths"
PARAMETERS_KEY = "quantscope.parameters"  # export rearranges some weights past recognition
WEIGHT_NAMES_KEY = "quantscope.weight_names"

_QUANTIZED_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "QGemm")
_SESSIONS_KEPT = 4


class OnnxModel(Model):
    runtime = "onnxruntime"
    form = "onnx"
    taps_recompile = True

    def __init__(
        self,
        proto: onnx.ModelProto,
        provenance: Provenance | None = None,
        twin: GraphModel | None = None,
        device: str = "cpu",
    ) -> None:
        self.proto = proto
        self.graph = ir.from_proto(proto).graph
        self.device = device
        self.inputs = [_input_spec(value) for value in nodes.real_inputs(self.graph)]
        self._notes = {entry.key: entry.value for entry in proto.metadata_props}
        self.provenance = provenance or self._stored_provenance()
        self._twin = twin
        self._output_names = [value.name for value in proto.graph.output]
        self._sessions: dict[tuple[frozenset[str], frozenset[str]], Any] = {}

    def run(self, batch: Batch) -> dict[str, Tensor]:
        return self.trace(batch, ()).outputs

    def flow(self, batch: Batch) -> Flow:
        return self._structure[0]

    def trace(
        self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor] | None = None
    ) -> Trace:
        points = self._structure[1] if taps or forced else {}
        feed = self._feed(batch)
        replacements = {
            points[tap].name: self._as_stored(points[tap], tensor)
            for tap, tensor in (forced or {}).items()
            if points[tap].is_tensor_of_floats
        }
        feed.update({name + sessions.FORCED_SUFFIX: item for name, item in replacements.items()})
        tapped = frozenset(points[tap].name for tap in taps)
        names = list(dict.fromkeys([*self._output_names, *tapped]))
        arrays = dict(zip(names, self._session(tapped, replacements).run(names, feed), strict=True))
        layers = {tap: _as_tensor(arrays[points[tap].name], points[tap].grid) for tap in taps}
        # A forced tensor that is also a model output is replaced there too.
        outputs = ({**arrays, **replacements}[name] for name in self._output_names)
        return Trace(layers, dict(zip(self._output_paths, map(_as_tensor, outputs), strict=True)))

    def kernel_counts(self) -> Counter[str]:
        return sessions.kernel_counts(self.proto, self.device)

    def weights(self) -> dict[str, Weight]:
        return onnx_weights(self.graph, json.loads(self._notes.get(WEIGHT_NAMES_KEY, "null")))

    def parameter_count(self) -> int:
        return int(self._notes.get(PARAMETERS_KEY, 0)) or super().parameter_count()

    def size_bytes(self) -> int:
        inline = [node.outputs[0] for node in self.graph if node.op_type == "Constant"]
        tensors = map(ir.convenience.get_const_tensor, [*self.graph.initializers.values(), *inline])
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def require_device(self, device: str) -> None:
        sessions.require_provider(device)

    def on(self, device: str) -> OnnxModel:
        if device == self.device:
            return self
        moved = OnnxModel(self.proto, self.provenance, self._twin, device)
        moved._session(frozenset(), {})  # only a session shows whether the provider loads
        return moved

    def float_twin(self) -> GraphModel | None:
        return self._twin

    def save(self, folder: Path) -> Path:
        if self._twin is not None:
            self._twin.write(folder / FLOAT_TWIN_FILE)
        return self.hand_over(folder / "model")

    def hand_over(self, stem: Path) -> Path:
        path = stem.with_suffix(".onnx")
        onnx.save(self.proto, path)
        return path

    @contextmanager
    def timed_call(self, batch: Batch, threads: int) -> Iterator[Callable[[], Any]]:
        session, feed = sessions.start_session(self.proto, self.device, threads), self._feed(batch)
        yield lambda: session.run(None, feed)

    @cached_property
    def _output_paths(self) -> list[str]:
        if OUTPUT_PATHS_KEY in self._notes:
            return list(json.loads(self._notes[OUTPUT_PATHS_KEY]))
        return [""] if len(self._output_names) == 1 else self._output_names

    @cached_property
    def _structure(self) -> tuple[Flow, dict[Tap, TapPoint]]:
        return read_flow(self.graph, self._output_paths)

    @cached_property
    def _values(self) -> dict[str, ir.Value]:
        return ir.convenience.create_value_mapping(self.graph)

    def _feed(self, batch: Batch) -> dict[str, np.ndarray]:
        tensors = zip(self.inputs, conform(batch, self.inputs), strict=True)
        return {spec.name: tensor.contiguous().numpy() for spec, tensor in tensors}

    def _as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray:
        array = tensor.float().numpy()
        dtype = self._values[point.name].dtype or ir.DataType.FLOAT
        return point.grid.quantize(array) if point.grid else np.asarray(array, dtype.numpy())

    def _session(self, tapped: frozenset[str], forced: Mapping[str, np.ndarray]) -> Any:
        key = (tapped, frozenset(forced))
        session = self._sessions.pop(key, None)
        if session is None:
            types = {n: onnx.helper.np_dtype_to_tensor_dtype(a.dtype) for n, a in forced.items()}
            proto = sessions.with_taps(self.proto, tapped, types) if any(key) else self.proto
            session = sessions.start_session(proto, self.device)
        self._sessions[key] = session
        if len(self._sessions) > _SESSIONS_KEPT:
            del self._sessions[next(iter(self._sessions))]
        return session

    def _stored_provenance(self) -> Provenance:
        if PROVENANCE_KEY in self._notes:
            return Provenance.from_json(self._notes[PROVENANCE_KEY])
        quantized = any(part in node.op_type for node in self.graph for part in _QUANTIZED_OPS)
        return Provenance("quantized" if quantized else "float")


def _as_tensor(array: np.ndarray, grid: nodes.Grid | None = None) -> Tensor:
    return torch.from_numpy(np.asarray(grid.dequantize(array) if grid else array))


def _input_spec(value: ir.Value) -> InputSpec:
    dtype = torch.from_numpy(np.empty(0, (value.dtype or ir.DataType.FLOAT).numpy())).dtype
    if value.shape is None:
        return InputSpec(str(value.name), dtype, None)
    lengths = tuple(n if isinstance(n, int) and n > 0 else None for n in value.shape)
    return InputSpec(str(value.name), dtype, lengths)
