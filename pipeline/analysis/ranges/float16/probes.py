"""Runs a float16 model so that each tensor's true values can be read, and overflows switched on."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.exported import Filling
from pipeline.models.naming import function_name
from pipeline.models.nested import flatten
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.scopes import Scope
from pipeline.models.state import to_cpu

FLOAT16_MAX = 65504.0
OVERFLOWS_AT = 65520.0  # less rounds to the largest value
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


class Place(NamedTuple):
    """An operation that writes a float16 tensor."""

    layer: str | None
    op: str
    name: str  # distinguishes it from the layer's other operations


class Run(NamedTuple):
    outputs: dict[str, Tensor]
    overflows: dict[Place, float]  # in running order, each with its value furthest from zero


# Runs a batch, and lets values become infinite at these places and nowhere else.
Probe = Callable[[Batch, Collection[Place]], Run]


def torch_probe(model: Model, first: Batch) -> Probe | None:
    """A probe for a torch model. Each call that gives infinity is repeated in float32."""
    return partial(_run, model) if model.has_half_weights else None


def _run(model: Model, batch: Batch, overflowing: Collection[Place]) -> Run:
    """Runs a batch. Outside `overflowing`, a value that overflows is clamped to float16's range."""
    peaks: dict[Place, float] = {}

    def around(
        scope: Scope,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        name = getattr(function, "__name__", "call").partition(".")[0]
        in_place = name in _IN_PLACE_OPERATORS or (name[-1] == "_" and name[0] != "_")
        before = [_widened(args[0]), *args[1:]] if in_place and args else args
        result = function(*args, **kwargs)
        if not _is_half(result) or result.isfinite().all():
            return result
        wide_args, wide_kwargs = tree_map(_widened, (list(before), dict(kwargs)))
        true = wide_args[0] if name == "half" else function(*wide_args, **wide_kwargs)
        beyond = true.isfinite() & (true.abs() >= OVERFLOWS_AT)
        if beyond.any():
            place = Place(scope.layer, function_name(name), str(scope.call))
            ends = map(float, true[beyond].aminmax())
            peaks[place] = max(peaks.get(place, 0), *ends, key=abs)
            if place not in overflowing:
                result[beyond] = true[beyond].clamp(-FLOAT16_MAX, FLOAT16_MAX).half()
        return result

    with model.scoped_call(batch, around) as call:
        outputs = flatten(call())
    return Run({path: to_cpu(tensor) for path, tensor in outputs.items()}, peaks)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float16


def _widened(value: Any) -> Any:
    return torch.float32 if value is torch.float16 else value.float() if _is_half(value) else value


def xml_probe(model: OnnxModel, first: Batch) -> None:
    """Refuses an OpenVINO model that computes in float16. Weights that are merely stored in float16
    cannot overflow."""
    if any(value.dtype == _HALF for node in model.graph for value in node.outputs):
        model.require_onnx("the search")


def onnx_probe(model: OnnxModel, first: Batch) -> Probe | None:
    """A probe on a float32 copy of the graph. The file itself cannot be used, since a CPU computes
    most float16 operators in float32 and so hides their overflow."""
    graphs = nodes.all_graphs(model.written_graph)
    if not any(True for graph in graphs for _ in (*_sources(graph), *_casts(graph))):
        return None
    places, switched = _places(model, first), dict[Place, None]()
    load = lru_cache(1)(lambda switches: _load(model, _instrumented(model, places, switches)))
    count = len(model.written_graph.outputs)

    def probe(batch: Batch, overflowing: Collection[Place]) -> Run:
        switched.update(dict.fromkeys(overflowing))
        limits = {
            f"{p.name}::limit": np.array(OVERFLOWS_AT if p in overflowing else math.inf, np.float32)
            for p in switched
        }
        arrays = load(tuple(switched))(model.feed(batch) | limits)
        cut = Filling.of(batch, model.fixed_batch_size).cut_output
        names = (str(value.name) for value in model.written_graph.outputs)
        outputs = {n: cut(n, torch.as_tensor(it)) for n, it in zip(names, arrays, strict=False)}
        ends = np.nan_to_num(np.reshape(arrays[count:], (-1, 2)), posinf=0, neginf=0).tolist()
        peaks = zip(places, (max(pair, key=abs) for pair in ends), strict=True)
        return Run(outputs, {place: peak for place, peak in peaks if abs(peak) >= OVERFLOWS_AT})

    return probe


def _places(model: OnnxModel, batch: Batch) -> list[Place]:
    """The operations that write float16. Many files omit inner types, so a run finds them."""
    copy = model.file.editable()
    copy.graph.outputs[:] = [value for node in copy.graph for value in node.outputs if value.name]
    arrays = zip(copy.graph.outputs, _load(model, copy)(model.feed(batch)), strict=True)
    halves = {value.name for value, it in arrays if getattr(it, "dtype", None) == np.float16}
    written = ((node, str(value.name)) for node in model.written_graph for value in node.outputs)
    return [Place(_layer_of(node), node.op_type, name) for node, name in written if name in halves]


def _instrumented(model: OnnxModel, places: list[Place], switched: Collection[Place]) -> ir.Model:
    """A float32 copy that also outputs each place's minimum and maximum. For each `switched` place
    it takes an input: the limit above which values become infinite."""
    copy, tape = model.file.editable(), ir.tape.Tape()
    values = _widen(copy.graph)
    infinity = tape.op("Constant", [], {"value_float": math.inf})
    for place in switched:
        value, limit = values[place.name], ir.val(f"{place.name}::limit", _FLOAT, [])
        uses, fits = value.uses(), tape.op("Less", [tape.op("Abs", [value]), limit])
        _redirect(value, uses, tape.op("Where", [fits, value, tape.op("Mul", [value, infinity])]))
        copy.graph.inputs.append(limit)
    for place in places:
        for end in ("ReduceMin", "ReduceMax"):
            copy.graph.outputs.append(tape.op(end, [values[place.name]], {"keepdims": 0}))
    for number, node in enumerate(tape.nodes):
        node.outputs[0].name = f"::probe{number}"
    copy.graph.extend(tape.nodes)
    return copy


def _widen(main: ir.Graph) -> Mapping[str, ir.Value]:
    """Converts float16 to float32 in place, and maps each tensor's name to its new value."""
    values = {str(v.name): v for node in main for v in node.outputs}
    for graph in list(nodes.all_graphs(main)):
        # Stored tensors get a Cast, so that side files can stay as they are.
        sources = set(_sources(graph)) - set(() if graph is main else graph.inputs)
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
            if value.dtype == _HALF and value not in sources:
                value.dtype = _FLOAT
        for node in list(_casts(graph)):
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
        for value in sources:
            uses, cast = value.uses(), ir.node("Cast", [value], {"to": _FLOAT})
            values[str(value.name)] = wide = cast.outputs[0]
            wide.name, wide.dtype = f"{value.name}::wide", _FLOAT
            graph.append(cast)
            _redirect(value, uses, wide)
    return values


def _load(model: OnnxModel, changed: ir.Model) -> Callable[[Any], Any]:
    changed.graph.sort()
    return model.backend.load(replace(model.file, proto=ir.to_proto(changed)))


def _layer_of(node: ir.Node) -> str:
    """The node's layer. A cast that a converter added counts for the layer whose result it
    casts."""
    writer = ops.before(node.outputs[0], ["Cast"]).producer()
    return nodes.layer_id_of(writer or node).key.layer


def _sources(graph: ir.Graph) -> Iterator[ir.Value]:
    """The graph's float16 inputs, initializers and constants."""
    yield from (v for v in (*graph.inputs, *graph.initializers.values()) if v.dtype == _HALF)
    for node in graph:
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        tensor = node.attributes.get_tensor("value") if is_constant else None
        if tensor is not None and tensor.dtype == _HALF:
            yield node.outputs[0]


def _casts(graph: ir.Graph) -> Iterator[ir.Node]:
    return (n for n in graph if n.op_type == "Cast" and n.attributes.get_int("to") == _HALF)


def _redirect(old: ir.Value, uses: Collection[tuple[ir.Node, int]], new: ir.Value) -> None:
    for node, position in uses:
        node.replace_input_with(position, new)
    outputs = old.graph.outputs if old.graph is not None and old.is_graph_output() else []
    for position in [n for n, output in enumerate(outputs) if output is old]:
        outputs[position] = new
