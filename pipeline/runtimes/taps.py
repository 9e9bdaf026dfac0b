"""Runs an ONNX file on any runtime, reading or replacing its tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.models.onnx.ops import DEQUANTIZE, QUANTIZE
from pipeline.models.onnx.quant_params import dequantized, quantized

# A loaded file: a function from its inputs by name to its outputs, in the file's order.
Session = Callable[[Mapping[str, np.ndarray]], Sequence[Any]]
Load = Callable[[OnnxFile, str], Session]

FORCED, TAPPED = "::forced", "::tapped"
_LEVELS, _ONE = "::levels", "::one"
_SESSIONS_KEPT = 4
_tappers: WeakSet[Tapper] = WeakSet()


class Tapper:
    """Loads copies of the file with an output for each tap, and an input for each forced tensor."""

    is_large = False  # each session holds a copy of the weights, so a large file keeps only one

    def __init__(self, load: Load, file: OnnxFile, device: str) -> None:
        self.file, self._load, self._device = file, load, device
        self._outputs = [value.name for value in file.proto.graph.output]
        self._sessions: dict[Any, tuple[Session, list[str]]] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}  # many files state none for inner tensors
        # Runtimes cannot pass types that numpy lacks, so those integers are passed as floats.
        self._narrow: dict[str, str] = {}
        _tappers.add(self)

    def run(
        self,
        feed: Mapping[str, np.ndarray],
        points: Collection[TapPoint] = (),
        forced: Collection[tuple[TapPoint, Tensor]] = (),
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors at the points, and the model's outputs."""
        for point in (*points, *(point for point, _ in forced)):
            if point.qparams and (point.qparams.bits < 8 or not point.qparams.is_integer):
                self._narrow[point.name] = point.qparams.dtype
        if unseen := [point for point, _ in forced if point.name not in self._dtypes]:
            self.run(feed, unseen)
        stored = ((point.name, self.as_stored(point, tensor)) for point, tensor in forced)
        replacements = {name: array for name, array in stored if array is not None}
        tapped = frozenset(point.name for point in points if point.name not in feed)
        session, names = self.load(tapped, replacements)
        given = {**feed} | {name + FORCED: array for name, array in replacements.items()}
        arrays = dict(zip(names, session(given), strict=True))
        read = {**feed} | {name: arrays[name + TAPPED] for name in tapped}
        self._dtypes.update({point.name: np.asarray(read[point.name]).dtype for point in points})
        layers = [self.as_tensor(point, read[point.name]) for point in points]
        # A forced tensor that is also a model output is replaced there too.
        outputs = (replacements.get(name, arrays[name]) for name in self._outputs)
        return layers, [torch.from_numpy(np.asarray(array)) for array in outputs]

    def load(
        self, tapped: frozenset[str] = frozenset(), forced: Mapping[str, np.ndarray] | None = None
    ) -> tuple[Session, list[str]]:
        """A session, and the names of its outputs. The latest few are kept."""
        key = tapped, frozenset(forced or ())
        loaded = self._sessions.pop(key, None)
        if loaded is None:
            if self.is_large:
                self.unload()
            file = self.file
            if any(key):
                file = replace(file, proto=onnx.ModelProto())
                file.proto.CopyFrom(self.file.proto)
                self.add_taps(file.proto.graph, tapped, forced or {})
            names = [value.name for value in file.proto.graph.output]
            loaded = self._load(file, self._device), names
        self._sessions[key] = loaded
        if len(self._sessions) > _SESSIONS_KEPT:
            del self._sessions[next(iter(self._sessions))]
        return loaded

    def unload(self) -> None:
        """Drop the sessions of every model that reads this file."""
        for tapper in (it for it in _tappers if it.file is self.file):
            tapper._sessions.clear()

    def add_taps(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Mapping[str, np.ndarray]
    ) -> None:
        known = {value.name: value for value in (*graph.value_info, *graph.output)}
        for name, array in forced.items():
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            value = helper.make_tensor_value_info(name + FORCED, element_type, None)
            if name in known:  # some fusions only fire when they know the rank
                value.type.CopyFrom(known[name].type)
                value.type.tensor_type.elem_type = element_type
            graph.input.append(value)
        _redirect(graph, {n: n + (_LEVELS if n in self._narrow else FORCED) for n in forced})
        # A runtime may move a quantizer back past reshapes, which would quantize a tensor that is
        # itself an output. Read through an Identity, it stays as its layer wrote it.
        plain = (name for name in tapped if name not in self._narrow)
        graph.node.extend(helper.make_node("Identity", [n], [n + TAPPED]) for n in plain)
        graph.output.extend(onnx.ValueInfoProto(name=name + TAPPED) for name in tapped)
        if self._narrow:
            self._convert_narrow(graph, tapped, forced)

    def _convert_narrow(
        self, graph: onnx.GraphProto, tapped: Collection[str], forced: Collection[str]
    ) -> None:
        """Convert narrow types to and from floats with quantizers of scale 1, in a domain that has
        them."""
        domain = max((node.domain for node in graph.node if node.op_type == QUANTIZE), default="")
        graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), _ONE))
        for name, dtype in self._narrow.items():
            if name in tapped:
                ends = [name, _ONE], [name + TAPPED]
                graph.node.append(helper.make_node(DEQUANTIZE, *ends, domain=domain))
            if name in forced:
                zero = numpy_helper.from_array(np.zeros((), dtype), f"{name}::zero")
                ends = [name + FORCED, _ONE, zero.name], [name + _LEVELS]
                graph.node.append(helper.make_node(QUANTIZE, *ends, domain=domain))
                graph.initializer.append(zero)

    def as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray | None:
        """The tensor in the type that the file stores. None for indices, which are never forced."""
        if point.qparams:
            levels = quantized(tensor, point.qparams)
            return levels.astype(np.float32) if point.name in self._narrow else levels
        dtype = self._dtypes[point.name]
        return np.asarray(tensor.float().numpy(), dtype) if dtype.kind == "f" else None

    def as_tensor(self, point: TapPoint, array: np.ndarray) -> Tensor:
        if point.qparams:
            return dequantized(array, point.qparams)
        return torch.from_numpy(np.asarray(array))


def _redirect(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _redirect(attribute.g, names)
