"""Makes a float ONNX file, from any exporter, ready to quantize. Its results stay the same."""

from __future__ import annotations

import json
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from pipeline.models.base import Provenance
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes
from pipeline.models.onnx.model import (
    NOTES_OF_OTHER_TOOLS,
    OUTPUT_PATHS_KEY,
    PARAMETERS_KEY,
    PROVENANCE_KEY,
    OnnxModel,
)
from pipeline.models.onnx.weights import stored_bytes


def prepare(source: OnnxModel) -> OnnxModel:
    model = with_graph(source, source.graph.clone())
    for node in list(model.graph):
        if node.op_type == "HardSwish" and not node.domain:
            _part_the_gate(model.graph, node)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.ShapeInferencePass(strict_mode=False)(model)
    return with_notes(model, source, replace(source.provenance, fused=True))


def with_graph(source: OnnxModel, graph: ir.Graph) -> ir.Model:
    model = source.file.editable()
    model.graph = graph
    return model


def with_notes(model: ir.Model, source: OnnxModel, provenance: Provenance) -> OnnxModel:
    """A model made from `source`, whose file says how, and keeps the names of its layers."""
    notes = model.metadata_props
    for key in NOTES_OF_OTHER_TOOLS:
        notes.pop(key, None)
    notes[PROVENANCE_KEY] = provenance.to_json(stored_bytes(model.graph))
    notes[OUTPUT_PATHS_KEY] = json.dumps(source.output_paths)
    notes[PARAMETERS_KEY] = str(source.parameter_count())
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2024_3_25)  # for notes on nodes
    made = OnnxModel(lean_proto(model), provenance, sources=source.source_lines)
    return made.with_runtime(source.backend)


def _part_the_gate(graph: ir.Graph, node: ir.Node) -> None:
    """Only the multiplication has an integer kernel. onnxruntime fuses both into a float conv."""
    gate = ir.node("HardSigmoid", node.inputs, {"alpha": 1 / 6}, name=f"{node.name}_gate")
    gate.outputs[0].name = f"{node.outputs[0].name}_gate"
    gate.metadata_props[LAYER_ID_KEY] = nodes.layer_id_of(node).to_json()
    graph.insert_before(node, gate)
    node.op_type = "Mul"
    node.resize_inputs(2)
    node.replace_input_with(1, gate.outputs[0])


def lean_proto(model: ir.Model) -> onnx.ModelProto:
    """Without the exporter's notes. They can outweigh a small model, and hold this computer's
    paths. One stays: a transposed float weight's name, for when another tool quantizes the file."""
    for graph in model.graphs():
        stored = graph.initializers.values()
        outputs = (value for node in graph for value in node.outputs)
        matrices = {
            v for v in stored if v.dtype and v.dtype.is_floating_point() and len(v.shape or ()) > 1
        }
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
