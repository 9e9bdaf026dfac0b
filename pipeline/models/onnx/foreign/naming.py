"""Gives a foreign graph the layer ids that our export would have, so that both are read alike."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, Parameters, Tap
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.name_map import NameMap
from pipeline.models.naming import ROLES
from pipeline.models.onnx import nodes
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.foreign import outputs
from pipeline.models.onnx.foreign.alignment import align, heads_of, joins_its_activation
from pipeline.models.onnx.foreign.families import depths, is_serial, kind_of
from pipeline.models.onnx.foreign.guide import Call, Guide, Relative
from pipeline.models.onnx.foreign.layers import Layer, group_layers, node_member
from pipeline.models.onnx.foreign.places import layer_ids_of, places_of
from pipeline.models.onnx.raising import raised
from pipeline.models.onnx.units import (
    Unit,
    before_quantizers,
    former_name,
    is_stored,
    read_units,
    stored_source,
)
from pipeline.models.patterns import bias_name

_SHARE_OF_A_RELATIVE = 0.9  # tools add a few nodes of their own, such as casts


def name_layers(file: OnnxFile, guide: Guide, names: NameMap) -> tuple[ir.Graph, list[str]]:
    """The graph with layer ids, and the paths of the model's outputs."""
    graph = raised(file.editable().graph)
    units = read_units(graph)
    places = places_of(units, guide, names, file.proto)
    layers = group_layers(units, layer_ids_of(units, guide), places, guide)
    calls = align(layers, guide)
    for layer in layers:
        if layer in calls:
            layer.members = tuple(call.member for call in calls[layer])
        elif layer.units and any(member.key in guide.calls for member in layer.members):
            own = node_member(layer.head)  # its name must not pair it with another by chance
            layer.members = (replace(own, layer=own.layer + "'" * (own.key in guide.calls)),)
    for layer in layers:
        if layer.units and joins_its_activation(layer):
            _join_activation(layer, calls)
    for node in graph:
        node.metadata_props.pop(nodes.OUTPUTS_KEY, None)
    writers: dict[ir.Node | None, Key] = {}
    for layer in (layer for layer in layers if layer.units):
        layer_id = LayerId(layer.members, parameters=_parameters(layer, calls.get(layer, [])))
        layer_id = replace(layer_id, source=_source(layer, calls.get(layer, [])))
        for node in (node for unit in layer.units for node in unit.nodes):
            node.metadata_props[LAYER_ID_KEY], writers[node] = layer_id.to_json(), layer_id.key
            if len(heads := heads_of(layer)) == len(calls.get(layer, [None])):
                node.metadata_props[nodes.SHARES_KEY] = json.dumps(heads)
            for inner in nodes.inner_nodes(node):
                inner.metadata_props[LAYER_ID_KEY] = LayerId(layer.members).to_json()
        last = calls[layer][-1] if layer in calls else None
        for path, value in outputs.layer_outputs(layer, last, guide).items():
            _mark(value, path)
    results = nodes.real_outputs(graph)
    last_writers = [writers.get(before_quantizers(value).producer()) for value in results]
    output_names = [str(value.name) for value in results]
    return graph, outputs.model_outputs(output_names, last_writers, guide, names)


def relative_of(graph: ir.Graph, other: ir.Graph, paths: Sequence[str]) -> Relative | None:
    """The layer names of `other`, if `graph` was made from it or from the same file. Else None."""
    known = {unit.name: unit for unit in read_units(other)}
    units = read_units(graph)
    if _numbers_differ(units, known):
        return None
    own = [unit for unit in units if node_member(unit).kind is not Kind.MOVE]
    lacking = [unit for unit in own if not _is_alike(unit, known.get(unit.name))]
    # A layer that the other has folded away would be counted twice.
    has_more = any(node_member(u).kind in {*ACTIVATIONS, Kind.BATCH_NORM} for u in lacking)
    if not own or has_more or len(lacking) > (1 - _SHARE_OF_A_RELATIVE) * len(own):
        return None
    tensors = {
        former_name(value): Tap(*nodes.layer_id_of(node).key, path)
        for node in other
        for path, value in nodes.layer_outputs(node).items()
    }
    strays = {unit.name for unit in lacking}
    return Relative(
        {name: nodes.layer_id_of(unit.main) for name, unit in known.items() if name not in strays},
        tensors,
        {
            str(value.name): path
            for value, path in zip(nodes.real_outputs(other), paths, strict=True)
        },
    )


def _numbers_differ(units: Sequence[Unit], known: Mapping[str, Unit]) -> bool:
    ours, theirs = (
        depths(side, lambda unit: kind_of(unit) in WEIGHTED) for side in (units, known.values())
    )
    namesakes = (unit for unit in units if is_serial(unit.name) and unit.name in known)
    return any(ours[unit] != theirs[known[unit.name]] for unit in namesakes)


def _is_alike(unit: Unit, other: Unit | None) -> bool:
    """Whether two operators match. A fused operator has the name and result of its last part."""
    if other is None:
        return False
    is_fused = (
        unit.result.name == other.result.name and nodes.COVERS_KEY in unit.main.metadata_props
    )
    return is_fused or unit.op == other.op or {unit.op, other.op} == {"Gemm", "MatMul"}


def _join_activation(layer: Layer, calls: dict[Layer, list[Call]]) -> None:
    reader = layer.readers[0]
    layer.take(reader)
    if layer in calls and reader in calls:
        calls[layer] += calls.pop(reader)


def _source(layer: Layer, calls: Sequence[Call]) -> str | None:
    return calls[0].source if calls else layer.layer_id.source if layer.layer_id else None


def _mark(value: ir.Value, path: str) -> None:
    node = value.producer()
    assert node is not None
    marks = json.loads(node.metadata_props.get(nodes.OUTPUTS_KEY, "{}"))
    node.metadata_props[nodes.OUTPUTS_KEY] = json.dumps({**marks, value.index(): path})


def _parameters(layer: Layer, calls: Sequence[Call]) -> Parameters | None:
    """The names for the layer's stored tensors: the guide's, torch's usual ones, or the file's."""
    head, kind = layer.head, layer.kind
    if kind not in (*WEIGHTED, Kind.BATCH_NORM) or node_member(head).kind is not kind:
        return None
    folds = (Kind.BATCH_NORM, Kind.ADD if kind is Kind.LINEAR else None, *ACTIVATIONS)
    if any(member.kind not in folds for member in layer.members[1:]):
        return None  # the weights include more than the guide's layer of that name
    if kind is Kind.BATCH_NORM:
        values = dict(zip(ROLES, head.main.inputs[1:], strict=False))
    else:
        addends = (unit.stored_addend for unit in layer.units)
        values = {
            "weight": head.weight.value,
            "bias": head.bias or next(filter(None, addends), None),
        }
        if any(unit.op == "BatchNormalization" for unit in layer.units):
            del values["bias"]  # QAT scales the weights by the norm, and leaves the bias to it
    given = {role: value for role, value in values.items() if value is not None}
    names = {role: former_name(stored_source(v)) for role, v in given.items() if is_stored(v)}
    theirs = calls[0].parameters if calls else layer.layer_id and layer.layer_id.parameters
    if theirs and theirs.weight:
        theirs = replace(theirs, bias=bias_name(theirs))
        names = {role: getattr(theirs, role) or name for role, name in names.items()}
    elif layer.place and layer.members[0].is_module and not calls:
        names = {role: f"{layer.members[0].layer}.{ROLES[role]}" for role in names}
    eps = head.main.attributes.get_float("epsilon", 1e-5)
    return Parameters(**names, eps=eps, computed=len(names) < len(given))
