"""Exports any model to ONNX, keeping the float model's layer names and the export's guards."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.fx import Node

from pipeline.core import progress
from pipeline.core.errors import InputError
from pipeline.data.batch import Data, InputSpec
from pipeline.models.base import Model
from pipeline.models.export_check import (
    HALF_PRECISION_DB,
    OTHER_KERNELS_DB,
    ExportCheck,
)
from pipeline.models.graph import nodes as graph_nodes
from pipeline.models.graph.layer_graph import output_paths
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.naming import marked_outputs, settle_outputs
from pipeline.models.graph.program import half_types
from pipeline.models.graph.quantizers import without_quantizers
from pipeline.models.graph.weights import weight_names
from pipeline.models.guards import interpret, shown
from pipeline.models.layer_ids import LAYER_ID_KEY, layer_id_of
from pipeline.models.onnx import nodes as onnx_graph
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.notes import (
    OUTPUT_PATHS_KEY,
    PARAMETERS_KEY,
    PROVENANCE_KEY,
    WEIGHT_NAMES_KEY,
)
from pipeline.quantize.calibration import convert
from pipeline.quantize.fusion import fuse
from pipeline.quantize.guard_probes import guards_that_matter
from pipeline.quantize.onnx_graph.layer_ids import simplify_with_ids
from pipeline.quantize.onnx_graph.lowering import OPSET_WITH_4_AND_16_BITS, lower
from pipeline.quantize.onnx_graph.preparation import lean_proto
from pipeline.quantize.onnx_translation import translate

_DEFAULT_OPSET = 18
_MAX_FILE_BYTES = 2**31
_ONLY_TENSORS = "ONNX export needs every output of the model to be a tensor or None"
_GUARD_MARK = "quantscope.guard"


def to_onnx(model: Model, data: Data, opset: int | None = None) -> OnnxModel:
    """Exports and checks a model. A float one is fused first, and a fake-quantized one is
    converted."""
    if isinstance(model, OnnxModel):
        return model
    is_float = model.provenance.precision == "float"
    graph = fuse(model, data, keep_float16=True) if is_float else convert(model).on("cpu")
    if graph.size_bytes() >= _MAX_FILE_BYTES:
        raise InputError("the model's weights exceed the 2 GB that one ONNX file can hold")
    outputs = graph_nodes.output_nodes(graph.module.graph)
    if not all(item is None or isinstance(item, Node) for item in outputs):
        raise InputError(_ONLY_TENSORS)
    progress.announce("exporting to ONNX")
    exported, decomposed, noted = translate(graph, _opset(graph, opset))
    settle_outputs(decomposed, marked_outputs(graph.module.graph))
    layers = (node for node in decomposed.nodes if not graph_nodes.is_quantizer_node(node))
    layer_ids = {node.name: own for node in layers if (own := layer_id_of(node))}
    # The file gets shipped, so keep the names of the model's source files out of it.
    sources = {own.key: own.source for own in reversed(layer_ids.values()) if own.source}
    simplify_with_ids(
        exported, {name: replace(own, source=None) for name, own in layer_ids.items()}
    )
    lower(exported, graph.provenance)
    _name_things(exported, graph)
    tuned = graph.qat_weights() if graph.provenance.precision == "quantized" else None

    def finished(more_guards: tuple[str, ...]) -> OnnxModel:
        provenance = replace(graph.provenance, guards=(*graph.provenance.guards, *more_guards))
        exported.metadata_props[PROVENANCE_KEY] = provenance.to_json(graph.size_bytes())
        _set_guard_nodes(exported.graph, provenance.guards, graph.inputs)
        return OnnxModel(lean_proto(exported), provenance, tuned, sources)

    result = finished(())
    check = _check_of(result, graph, data)
    if check and (more_guards := guards_that_matter(noted, check)):
        result = finished(more_guards)
        check = _check_of(result, graph, data)
    if check:
        check.require_same()
    return result


def _check_of(exported: OnnxModel, graph: GraphModel, data: Data) -> ExportCheck | None:
    plain = exported.simulation()
    try:
        plain.load()
    except InputError:
        return None  # onnxruntime may lack a type. Running the file will report that

    @cache
    def unrounded() -> GraphModel:
        return GraphModel(without_quantizers(graph.module, keep_weights=True), graph.provenance)

    least_db = HALF_PRECISION_DB if half_types(graph.module) else OTHER_KERNELS_DB
    return ExportCheck(plain, graph, data, least_db, unrounded)


def _opset(graph: GraphModel, asked: int | None) -> int:
    found = [
        graph_nodes.arguments(n) for n in graph.module.graph.nodes if graph_nodes.is_dequantize(n)
    ]
    if not any(it["dtype"] in (torch.int16, torch.uint16) for it in found):
        is_narrow = any(it["quant_max"] - it["quant_min"] < 16 for it in found)
        return asked or (OPSET_WITH_4_AND_16_BITS if is_narrow else _DEFAULT_OPSET)
    if asked and asked < OPSET_WITH_4_AND_16_BITS:
        raise InputError(f"16-bit activations need opset {OPSET_WITH_4_AND_16_BITS}, not {asked}")
    return asked or OPSET_WITH_4_AND_16_BITS


def _name_things(model: ir.Model, source: GraphModel) -> None:
    """Gives readable names, and adds the metadata from which layers and provenance are loaded."""
    graph = model.graph
    paths = list(output_paths(source.module))
    if len(paths) != len(graph.outputs):
        raise InputError(_ONLY_TENSORS)
    for (given, reader), name in weight_names(source.module).items():
        table = graph.initializers.get(str(graph_nodes.source_of(given).target))
        if table and graph_nodes.op_name(reader) == "embedding" and name not in graph.initializers:
            table.name = name  # conversion dropped the table's name
    taken = {*(value.name for value in graph.inputs), *graph.initializers}
    for path, value in zip(paths, graph.outputs, strict=True):
        is_a_name = path[:1].isalpha() and path not in taken  # `logits` is a name, `0` is not
        value.name = path if is_a_name else f"output.{path}" if path else "output"
    seen: Counter[str] = Counter()
    for node in graph:
        has_id = LAYER_ID_KEY in node.metadata_props
        layer = onnx_graph.layer_id_of(node).members[0].layer if has_id else ""
        name = f"{layer}/{node.op_type}".removeprefix("/")
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
    # Export gives each input a symbol of its own, unless an operator ties them.
    firsts = (value.shape[0] for value in graph.inputs if value.shape)
    batches = [it for it in firsts if isinstance(it, ir.SymbolicDim) and it.value]
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if n in batches else n for n in value.shape])
    passes.NameFixPass()(model)
    model.doc_string = source.provenance.cut or model.doc_string
    model.metadata_props[PARAMETERS_KEY] = str(source.parameter_count())
    model.metadata_props[OUTPUT_PATHS_KEY] = json.dumps(paths)
    stored = {
        name: w.is_buffer for name, w in source.weights().items() if name in graph.initializers
    }
    model.metadata_props[WEIGHT_NAMES_KEY] = json.dumps(stored)


def _set_guard_nodes(graph: ir.Graph, guards: Sequence[str], specs: Sequence[InputSpec]) -> None:
    """ONNX has no assertion, so each guard ends in a Gather whose index is out of bounds when it
    is broken. onnxruntime's error gives that node's name, which is the guard."""
    graph.remove([node for node in graph if _GUARD_MARK in node.meta], safe=True)
    added: list[ir.Node] = []

    def node(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        added.append(ir.node(op, inputs, attributes, name=f"guard/{op}_{len(added)}"))
        added[-1].outputs[0].name = f"guard_{len(added)}"
        added[-1].meta[_GUARD_MARK] = True
        return added[-1].outputs[0]

    def apply(op: str, *operands: Any) -> ir.Value:
        if op == "Constant":
            return node(op, value=ir.tensor(np.array(operands, np.float32)))
        if op == "Shape":
            position, axis = operands
            length = node(op, graph.inputs[position], start=axis, end=axis + 1)
            return node("Cast", length, to=ir.DataType.FLOAT)
        return node(op, *operands)

    for guard in guards:
        index = node("Cast", node("Not", interpret(guard, apply)), to=ir.DataType.INT64)
        node("Gather", node("Constant", value=ir.tensor(np.zeros(1, np.int64))), index)
        added[-1].name = f"guard: this model is right only where {shown(guard, specs)}"
    if added:
        graph.insert_before(graph[0], added)
