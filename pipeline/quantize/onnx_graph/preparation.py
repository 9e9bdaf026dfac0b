"""Makes a float ONNX file, from any exporter, ready to quantize. Its results stay the same."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.data.batch import Batch, Data
from pipeline.models.base import Provenance
from pipeline.models.export_check import (
    HALF_PRECISION_DB,
    OTHER_KERNELS_DB,
    Outputs,
    require_alike,
)
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.notes import (
    NAMED_AFTER_KEY,
    NOTES_OF_OTHER_TOOLS,
    OUTPUT_PATHS_KEY,
    PARAMETERS_KEY,
    PROVENANCE_KEY,
)
from pipeline.models.onnx.quant_params import constant, stored_tensor
from pipeline.models.onnx.weights import stored_bytes
from pipeline.quantize.onnx_graph.edits import insert, take_over_output
from pipeline.quantize.onnx_graph.fusion import fuse_nodes
from pipeline.quantize.onnx_graph.layer_ids import raise_opset, simplify

_FIRST_OPSET_WITH_AXES = 13  # the first with per-channel scales
_HALF_TYPES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_MOST_FILLED = 64
_MOST_IN_ONE_FILE = 500_000_000  # bytes. Each session copies a protobuf, which holds 2 GB at most


def prepare(source: OnnxModel, data: Data) -> OnnxModel:
    source.require_onnx("quantizing")
    model = with_graph(source, source.graph.clone())
    for node, written in zip(model.graph, source.graph, strict=True):
        node.name = written.name or written.outputs[0].name  # as its layer is named
    passes.RemoveInitializersFromInputsPass()(model)
    shapes = _forget_doubtful_shapes(model.graph)
    raise_opset(model, _FIRST_OPSET_WITH_AXES)
    graph, is_half = model.graph, _widen(model)
    outputs: dict[ir.Value, LayerId] = {}
    for node in graph:
        own = nodes.layer_id_of(node)
        if own.parameters and node.op_type in nodes.WEIGHTED_OPS and not _is_plain(node.inputs[1]):
            node.metadata_props[LAYER_ID_KEY] = replace(own, parameters=None).to_json()
        outputs |= {value: replace(own, output=p) for p, value in nodes.layer_outputs(node).items()}
        node.metadata_props.pop(nodes.OUTPUTS_KEY, None)
    simplify(model, outputs, _should_fold)
    _infer_shapes(model)
    fuse_nodes(graph)
    passes.RemoveUnusedNodesPass()(model)
    for value, shape in zip((*graph.inputs, *graph.outputs), shapes, strict=True):
        value.shape = value.shape if shape is None else shape
    for value, spec in zip(nodes.real_inputs(graph), source.inputs, strict=True):
        if spec.name in source.cache_names and value.shape and spec.shape:
            # genai's builder states the head size only on inner values, whose shapes may be
            # cleared.
            value.shape = ir.Shape([*value.shape[:-1], spec.shape[-1]])
    made = with_notes(model, source, replace(source.provenance, fused=True))

    def run(batch: Batch) -> Outputs:
        outputs = source.run(batch)
        source.unload()  # free it before the other session starts
        return outputs

    least_db = HALF_PRECISION_DB if is_half else OTHER_KERNELS_DB
    require_alike("the graph as prepared for quantizing", made, run, run, data, least_db)
    made.unload()
    return made


def _forget_doubtful_shapes(graph: ir.Graph) -> list[ir.Shape | None]:
    """Clears stated shapes that may be wrong, and returns the inputs' and outputs' to restore
    later.

    Constant folding trusts the shapes in a file. But exporters write a dynamic length as -1, or
    give height and width one name, and an axis that was made dynamic by hand stays fixed further
    in.
    """
    ends = (*graph.inputs, *graph.outputs)
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*ends, *inner):
        if value.shape is not None:
            value.shape = ir.Shape(
                [None if isinstance(n, int) and n < 0 else n for n in value.shape]
            )
    stated = [value.shape for value in ends]
    known = set(re.findall(r"\w+", " ".join(str(it.shape) for it in inner if it not in ends)))
    for value in (value for value in graph.inputs if value.shape):
        lengths: Any = list(value.shape or ())
        lengths = [n if isinstance(n, int) or lengths.count(n) == 1 else None for n in lengths]
        value.shape = ir.Shape(lengths)
        if any(n.value not in known for n in value.shape if isinstance(n, ir.SymbolicDim)):
            for result in inner:
                result.shape = None
    return stated


def _infer_shapes(model: ir.Model) -> None:
    """Infers shapes. Before opset 14, onnx loses the rank at a Reshape to a computed shape."""
    infer = passes.ShapeInferencePass(strict_mode=False)
    infer(model)
    for node in model.graph:
        if node.op_type == "Reshape" and node.outputs[0].shape is None:
            lengths: Any = node.inputs[1].shape  # type: ignore[union-attr]
            if lengths is not None and lengths.is_static():
                node.outputs[0].shape = ir.Shape([None] * lengths[0])
    infer(model)


def _is_plain(weight: Any) -> bool:
    """Whether the weight is the stored tensor itself, and is not computed from it."""
    return stored_tensor(ops.before(weight, ("Transpose", "Identity", "Cast"))) is not None


def _should_fold(node: ir.Node) -> bool | None:
    """Folds computed weights of any size, and small constants such as a Pad's amounts."""
    if node.op_type == "ConstantOfShape":
        return bool(constant(node.inputs[0]).prod() <= _MOST_FILLED)  # type: ignore[union-attr]
    return None if node.op_type in ("Expand", "Tile", "Transpose") else True


def _widen(model: ir.Model) -> bool:
    """Converts half precision to float32, except the inputs and outputs. True if there was any."""
    graph, found = model.graph, False
    inputs = [value for value in graph.inputs if value.dtype in _HALF_TYPES]
    outputs = {it: it.dtype for it in graph.outputs if it.dtype in _HALF_TYPES and it.producer()}
    for own in model.graphs():
        results = (value for node in own for value in node.outputs)
        for value in (*own.inputs, *own.initializers.values(), *results):
            if value.dtype in _HALF_TYPES and value not in inputs:
                value.type, found = ir.TensorType(ir.DataType.FLOAT), True
                if value.const_value is not None:
                    value.const_value = _in_float32(value.const_value)
    for node in graph.all_nodes():
        for name, item in list(node.attributes.items()):
            if name in ("to", "dtype") and item.value in _HALF_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif item.type == ir.AttributeType.TENSOR and item.value.dtype in _HALF_TYPES:
                node.attributes[name], found = ir.AttrTensor(name, _in_float32(item.value)), True
    for value in inputs:
        for node, position in list(value.uses()):
            node.replace_input_with(position, insert(node, "Cast", value, to=ir.DataType.FLOAT))
    for value, dtype in outputs.items():
        narrow = insert(value.producer(), "Cast", value, to=dtype)  # type: ignore[arg-type]
        narrow.type = ir.TensorType(dtype)
        take_over_output(value, narrow, f"{value.name}_float32")
    if inputs or outputs:
        graph.sort()
        passes.NameFixPass()(model)
    return found


def _in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype("float32"), name=tensor.name)


def with_graph(source: OnnxModel, graph: ir.Graph) -> ir.Model:
    model = source.file.editable()
    model.graph = graph
    return model


def with_notes(
    model: ir.Model, source: OnnxModel, provenance: Provenance, parameters: int = 0
) -> OnnxModel:
    """Wraps a graph made from `source` as a model, with its provenance and layer names as
    metadata."""
    notes = model.metadata_props
    for key in NOTES_OF_OTHER_TOOLS:
        notes.pop(key, None)
    notes[PROVENANCE_KEY] = provenance.to_json(stored_bytes(model.graph))
    if source.names_are_inferred:
        notes[NAMED_AFTER_KEY] = source.file.outline()
    notes[OUTPUT_PATHS_KEY] = json.dumps(source.output_paths)
    notes[PARAMETERS_KEY] = str(parameters or source.parameter_count())
    needed = onnx.helper.find_min_ir_version_for(
        [onnx.helper.make_opsetid("", model.opset_imports.get("", 1))], ignore_unknown=True
    )
    model.ir_version = max(model.ir_version, needed)
    passes.NameFixPass()(model)
    stored = [it.const_value for own in model.graphs() for it in own.initializers.values()]
    held = [it for it in stored if not isinstance(it, ir.ExternalTensor)]
    if sum(it.nbytes for it in held if it is not None) > _MOST_IN_ONE_FILE:
        file = OnnxFile.spilled(model, lean_proto)
    elif len(held) < len(stored):
        file = replace(source.file, proto=lean_proto(model), read_bytes=None)
    else:
        file = OnnxFile(lean_proto(model))
    return OnnxModel(file, provenance, sources=source.source_lines).with_runtime(source.backend)


def lean_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialises without the exporter's metadata, which can outweigh a small model and holds local
    paths. A transposed float weight keeps its original name, in case another tool quantizes the
    file."""
    for graph in model.graphs():
        stored = graph.initializers.values()
        outputs = (value for node in graph for value in node.outputs)
        matrices = {
            v for v in stored if v.dtype and v.dtype.is_floating_point() and len(v.shape or ()) > 1
        }
        for node in graph:
            node.doc_string = None  # the older exporter's stack trace
        for item in (graph, *graph, *graph.inputs, *stored, *outputs):
            for key in [key for key in item.metadata_props if not key.startswith("quantscope.")]:
                if not (key.endswith(".folded_from") and item in matrices):
                    del item.metadata_props[key]
    proto = ir.to_proto(model)
    infos = proto.graph.value_info
    for index in reversed(range(len(infos))):  # a stored tensor states its own type and shape
        if infos[index].name in model.graph.initializers and not infos[index].metadata_props:
            del infos[index]
    return proto
