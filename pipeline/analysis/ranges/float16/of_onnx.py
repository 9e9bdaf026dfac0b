"""Runs a float32 copy of a float16 ONNX graph, which shows each tensor's true values.

onnxruntime's CPU computes most float16 operators in float32 too, and so hides their overflow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

from pipeline.analysis.ranges.float16.probe import OVERFLOWS_AT, Place
from pipeline.data.batch import Batch
from pipeline.models.fixed_batch import Filling
from pipeline.models.onnx import nodes
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.onnxruntime import sessions

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def holds_float16(model: OnnxModel) -> bool:
    return any(True for graph in _graphs(model.graph) for _ in (*_sources(graph), *_casts(graph)))


class OnnxProbe:
    def __init__(self, model: OnnxModel) -> None:
        self._model = model.on("cpu")
        layers = {v.name: _layer_of(n) for n in model.graph for v in n.outputs}
        self._places = [
            Place(layers.get(value.name, node.name), node.op_type, str(value.name))
            for node, value in self._float16_tensors()
        ]
        self._measuring = self._with_peaks()
        self._switched: list[Place] = []
        self._switching: Any = None

    def overflows(self, batch: Batch) -> dict[Place, float]:
        names = [f"{place.name}::{end}" for place in self._places for end in ("Min", "Max")]
        feed = self._model.feed(batch)
        ends = sessions.run_session(self._measuring, names, feed) if names else {}
        found = {}
        for place in self._places:
            own = (float(ends[f"{place.name}::{end}"]) for end in ("Min", "Max"))
            peak = max(filter(math.isfinite, own), key=abs, default=0)
            if abs(peak) >= OVERFLOWS_AT:
                found[place] = peak
        if not found.keys() <= set(self._switched):
            self._switched, self._switching = [*dict.fromkeys([*self._switched, *found])], None
        return found

    def run(self, batch: Batch, overflowing: Collection[Place]) -> dict[str, Tensor]:
        self._switching = self._switching or self._with_switches()
        limits = {
            f"{p.name}::limit": np.array(OVERFLOWS_AT if p in overflowing else math.inf, np.float32)
            for p in self._switched
        }
        names = [output.name for output in self._switching.get_outputs()]
        arrays = sessions.run_session(self._switching, names, self._model.feed(batch) | limits)
        cut = Filling.of(batch, self._model.fixed_batch_size).cut_output
        return {str(n): cut(name, torch.as_tensor(arrays[name])) for n, name in enumerate(names)}

    def _float16_tensors(self) -> list[tuple[ir.Node, ir.Value]]:
        """Many files state no types for inner tensors, but a session knows those of its outputs."""
        model = self._editable()
        written = [(node, v) for node in model.graph for v in node.outputs if v.name]
        model.graph.outputs.extend([v for _, v in written if not v.is_graph_output()])
        types = {output.name: output.type for output in self._session(model).get_outputs()}
        return [(node, v) for node, v in written if types[v.name] == "tensor(float16)"]

    def _with_peaks(self) -> Any:
        model, values = self._widened()
        for place in self._places:
            for end in ("Min", "Max"):
                node = ir.node(f"Reduce{end}", [values[place.name]], {"keepdims": 0})
                node.outputs[0].name = f"{place.name}::{end}"
                model.graph.append(node)
                model.graph.outputs.append(node.outputs[0])
        return self._session(model)

    def _with_switches(self) -> Any:
        """Each tensor that overflows gets an input: the limit from which it is infinite."""
        model, values = self._widened()
        for place in self._switched:
            value, tape = values[place.name], ir.tape.Tape()
            uses = list(value.uses())
            limit = ir.val(f"{place.name}::limit", _FLOAT, [])
            infinity = tape.op("Constant", [], {"value": ir.tensor(np.array(math.inf, np.float32))})
            fits = tape.op("Less", [tape.op("Abs", [value]), limit])
            result = tape.op("Where", [fits, value, tape.op("Mul", [value, infinity])])
            for number, node in enumerate(tape.nodes):
                node.outputs[0].name = f"{place.name}::{number}"
            model.graph.inputs.append(limit)
            model.graph.extend(tape.nodes)
            _redirect(model.graph, value, uses, result)
        return self._session(model)

    def _widened(self) -> tuple[ir.Model, Mapping[str, ir.Value]]:
        """The copy, and what stands in it for each tensor of the file."""
        model = self._editable()
        values = {str(v.name): v for node in model.graph for v in node.outputs}
        for graph in _graphs(model.graph):
            # Stored tensors get a Cast, so that side files can stay as they are.
            sources = set(_sources(graph)) - set(() if graph is model.graph else graph.inputs)
            for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
                if value.dtype == _HALF and value not in sources:
                    value.dtype = _FLOAT
            for node in list(_casts(graph)):
                node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
            for value in sources:
                uses, cast = list(value.uses()), ir.node("Cast", [value], {"to": _FLOAT})
                values[str(value.name)] = wide = cast.outputs[0]
                wide.name, wide.dtype = f"{value.name}::wide", _FLOAT
                graph.append(cast)
                _redirect(graph, value, uses, wide)
        return model, values

    def _editable(self) -> ir.Model:
        return InlinePass()(self._model.file.editable()).model

    def _session(self, model: ir.Model) -> Any:
        model.graph.sort()
        file = replace(self._model.file, proto=ir.to_proto(model))
        return sessions.start_session(file, "cpu", adjust=sessions.without_pools)


def _layer_of(node: ir.Node) -> str:
    """A converter's casts belong to no layer, so they go to the one whose result they cast."""
    while node.op_type == "Cast" and node.inputs[0] and (writer := node.inputs[0].producer()):
        node = writer
    return nodes.layer_id_of(node).key.layer


def _graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *graph.subgraphs()]


def _sources(graph: ir.Graph) -> Iterator[ir.Value]:
    """The float16 tensors that are given or stored."""
    yield from (v for v in (*graph.inputs, *graph.initializers.values()) if v.dtype == _HALF)
    for node in graph:
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        tensor = node.attributes.get_tensor("value") if is_constant else None
        if tensor is not None and tensor.dtype == _HALF:
            yield node.outputs[0]


def _casts(graph: ir.Graph) -> Iterator[ir.Node]:
    return (n for n in graph if n.op_type == "Cast" and n.attributes.get_int("to") == _HALF)


def _redirect(
    graph: ir.Graph, old: ir.Value, uses: Sequence[tuple[ir.Node, int]], new: ir.Value
) -> None:
    for node, position in uses:
        node.replace_input_with(position, new)
    for position, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[position] = new
