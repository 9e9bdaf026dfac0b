"""Finds the shape and type of every tensor of an ONNX model for a batch, and which are dynamic."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnxscript import optimizer

from pipeline.data.batch import Batch
from pipeline.models.binding import assign_specs
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import level_type

# Operators whose output's shape follows the values of an input, by that input's position.
_SHAPING_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "ConstantOfShape", "If"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Pad", "Split"), (1,)),
    **dict.fromkeys(("Compress", "SplitToSequence", "Upsample"), (1,)),
    "Loop": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}


def shapes_at(model: OnnxModel, batch: Batch, data: Collection[ir.Value]) -> dict[str, ir.Value]:
    """Every tensor by name, with the dynamic input axes set to the batch's lengths.

    `data` holds the tensors that carry data. A tensor keeps a dynamic shape only if that shape
    depends on their values.
    """

    def follows_values(node: ir.Node) -> bool:
        return any(ops.input_of(node, n) in data for n in _SHAPING_INPUTS.get(node.op_type, ()))

    def measure(wanted: Iterable[ir.Value]) -> None:
        unfixed = _spread(model.written_graph, values, (), follows_values) | {"", None}
        known = (it for it in wanted if it.name not in unfixed)
        tensors = [it for it in known if not isinstance(values[str(it.name)].type, ir.SequenceType)]
        if not tensors:
            return
        # A runtime cannot return every quantized type, so a quantizer's input stands in for it.
        sources = [_rounded_from(it) or it for it in tensors]
        resized = batch.resized(model.fixed_batch_size or len(batch))
        arrays = model.read_tensors(resized, [str(it.name) for it in sources])
        for value, array in zip(tensors, arrays, strict=True):
            dtype, own = array.numpy().dtype, values[str(value.name)]
            if _rounded_from(value):
                dtype = np.dtype(level_type(ops.Operand(value)))
            own.shape, own.dtype = ir.Shape(array.shape), ir.DataType.from_numpy(dtype)

    copy, values = _with_inputs(model, input_shapes(model, batch))
    # Shape inference does not know onnxruntime's own operators, so run the model for their shapes.
    measure(value for node in model.written_graph if node.domain for value in node.outputs)
    values = _inferred(copy, values)
    # Inference also gives up on some other tensors, which must not be mistaken for dynamic ones.
    results = (value for node in model.written_graph for value in node.outputs if value.name)
    measure(value for value in results if not _is_static(values[str(value.name)]))
    return values


def open_axes(model: OnnxModel, inputs: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """The dynamic axes of each input that has any."""
    found = {}
    for spec in model.inputs:
        lengths = spec.shape or [None] * len(inputs[spec.name])
        if axes := [axis for axis, length in enumerate(lengths) if length is None]:
            found[spec.name] = axes
    return found


def following_open_axes(model: OnnxModel, batch: Batch) -> dict[str, tuple[int, ...]]:
    """The tensors whose shape depends on a dynamic axis other than the batch, each with its axes
    that are known to vary."""
    given = input_shapes(model, batch)
    axes = {name: found for name, found in open_axes(model, given).items() if found != [0]}
    if not axes:
        return {}
    inputs = {
        name: [f"{name}_{n}" if n and n in axes.get(name, ()) else it for n, it in enumerate(shape)]
        for name, shape in given.items()
    }
    values = _inferred(*_with_inputs(model, inputs))
    return {
        name: tuple(n for n, it in enumerate(values[name].shape or ()) if not isinstance(it, int))
        for name in _spread(model.written_graph, values, axes, lambda _: False)
    }


def input_shapes(model: OnnxModel, batch: Batch) -> dict[str, list[int]]:
    positions = assign_specs(batch, model.inputs)
    shapes = {}
    for spec in model.inputs:
        given = batch.inputs[positions[spec.name]].shape
        shapes[spec.name] = [own or n for own, n in zip(spec.shape or given, given, strict=False)]
    return shapes


def _with_inputs(
    model: OnnxModel, inputs: Mapping[str, Sequence[int | str]]
) -> tuple[ir.Model, dict[str, ir.Value]]:
    copy = model.file.editable()
    for value in nodes.real_inputs(copy.graph):
        value.shape = ir.Shape(inputs[str(value.name)])
    for value in (value for node in copy.graph for value in node.outputs):
        if not _is_static(value):
            value.shape = None
    return copy, ir.convenience.create_value_mapping(copy.graph)


def _inferred(copy: ir.Model, values: dict[str, ir.Value]) -> dict[str, ir.Value]:
    """Folding drops operators that do nothing, so their shapes are kept from `values`."""
    optimizer.fold_constants(copy, onnx_shape_inference=True, should_fold=_should_fold)
    return values | ir.convenience.create_value_mapping(copy.graph)


def _rounded_from(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node and node.op_type == ops.QUANTIZE else None


def _should_fold(node: ir.Node) -> bool | None:
    return False if ops.is_quantizer(node) else None


def _is_static(value: ir.Value) -> bool:
    return value.const_value is not None or (value.shape is not None and value.shape.is_static())


def _spread(
    graph: ir.Graph,
    values: Mapping[str, ir.Value],
    sources: Iterable[str],
    is_source: Callable[[ir.Node], bool],
) -> set[str]:
    """The tensors whose shape is dynamic because of one of the sources."""
    # `lengths` holds values that are computed from a dynamic shape.
    unfixed, lengths = set(sources), set[str]()
    for node in graph:
        names = [value.name for value in node.inputs if value is not None]
        reads_unfixed, reads_lengths = not unfixed.isdisjoint(names), not lengths.isdisjoint(names)
        if not (reads_unfixed or reads_lengths or is_source(node)):
            continue
        for name in (value.name for value in node.outputs if value.name):
            if not _is_static(values[name]):
                unfixed.add(name)
            elif reads_lengths or node.op_type in ("Shape", "Size"):
                lengths.add(name)
    return unfixed
