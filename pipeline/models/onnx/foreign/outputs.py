"""Gives a foreign file's tensors the output paths that they have in the guide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from pipeline.models.layer_graph import Key, Kind
from pipeline.models.name_map import NameMap
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.foreign.families import ATTENTION, family, kind_of
from pipeline.models.onnx.foreign.guide import Call, Guide
from pipeline.models.onnx.foreign.layers import Layer
from pipeline.models.onnx.units import Unit, after_quantizers, before_quantizers, former_name

# Where torch returns what an ONNX operator gives first, second and third.
_RECURRENT_PATHS = {"LSTM": ("0", "1.0", "1.1"), "GRU": ("0", "1"), "RNN": ("0", "1")}
# These norms add the residual first, and output that sum too. Attention also outputs its cache.
_FUSED_PATHS: dict[str, dict[int | None, str]] = {
    "SkipLayerNormalization": {0: "", 3: "sum"},
    "SkipSimplifiedLayerNormalization": {0: "", 3: "sum"},
    "GroupQueryAttention": {0: ""},
}


def layer_outputs(layer: Layer, call: Call | None, guide: Guide) -> dict[str, ir.Value]:
    """The tensors that leave a layer, by path. Those whose path is not known are left out."""
    values = _leaving(layer) if layer.is_whole else []
    wanted = call.outputs if call else None
    if layer.members[0].type == ATTENTION:  # later calls reuse its work on the mask
        values = [value for value in values if value is layer.units[-1].result]
    if (fused := _FUSED_PATHS.get(layer.head.op)) and len(layer.units) == 1:
        return {fused[value.index()]: value for value in values if value.index() in fused}
    if wanted is not None and len(wanted) == 1 == len(values):
        return {wanted[0]: values[0]}
    if call is not None and guide.relative.tensors:
        taps = ((guide.relative.tensors.get(former_name(value)), value) for value in values)
        return {tap.output: value for tap, value in taps if tap and tap.key == call.member.key}
    named = [(_known_path(layer, value), value) for value in values]
    if len(values) == 1 and named[0][0] is None:
        return {"": values[0]}
    paths = [path or former_name(value) for path, value in named]
    return {
        path: value for path, value in zip(paths, values, strict=True) if paths.count(path) == 1
    }


def model_outputs(
    names: Sequence[str], writers: Sequence[Key | None], guide: Guide, chosen: NameMap
) -> list[str]:
    """The guide's path for each output: by its writer, by its name, or as exporters order them."""
    paths = list(guide.layer_graph.output_scales)
    found: dict[int, str] = {}
    for position, (name, writer) in enumerate(zip(names, writers, strict=True)):
        by_writer = [
            path for path, key in guide.layer_graph.output_writers.items() if key == writer
        ]
        # The legacy exporter numbers outputs arbitrarily, so a number does not count as a name.
        by_name = [p for p in paths if not name.isdigit() and name in (p, p.rpartition(".")[2])]
        inherited = [guide.relative.outputs[name]] if name in guide.relative.outputs else []
        inherited = [chosen.entries[name]] if chosen.entries.get(name) in paths else inherited
        by_writer = by_writer if writers.count(writer) == 1 else []
        path = next((ways[0] for ways in (inherited, by_name, by_writer) if len(ways) == 1), None)
        if path is not None and path not in found.values():
            found[position] = path
    if len(paths) == len(names) and all(paths[n] == path for n, path in found.items()):
        return paths
    own = [""] if len(names) == 1 else names
    adopted = [found.get(position, name) for position, name in enumerate(own)]
    return adopted if len(set(adopted)) == len(adopted) else list(own)


def _leaving(layer: Layer) -> list[ir.Value]:
    inside = {node for unit in layer.units for node in unit.nodes}

    def leaves(value: ir.Value) -> bool:
        forms = list(after_quantizers(value))
        users = (node for form in forms for node in nodes.readers(form))
        is_read = any(node not in inside and not ops.is_quantizer(node) for node in users)
        return is_read or any(form.is_graph_output() for form in forms)

    return [v for unit in layer.units for v in unit.nodes[-1].outputs if v.name and leaves(v)]


def _known_path(layer: Layer, value: ir.Value) -> str | None:
    units = {node: unit for unit in layer.units for node in unit.nodes}
    node = value.producer()
    if layer.place is None and node is not None and len(node.outputs) > 1:
        return str(value.index())
    unit, source = _before_moves(value, units)
    if unit is not None and unit.op in _RECURRENT_PATHS and layer.place is not None:
        return _RECURRENT_PATHS[unit.op][source.index() or 0]
    if unit is not None and family(layer.members[0].type) == "multiheadattention":
        return "0" if unit.op in ("Gemm", "MatMul", "Add") else "1"
    return str(value.index()) if node is not None and len(node.outputs) > 1 else None


def _before_moves(value: ir.Value, units: Mapping[ir.Node, Unit]) -> tuple[Unit | None, ir.Value]:
    """The layer's operator that computed a value, before it was rearranged or joined."""
    while unit := units.get(value.producer()):  # type: ignore[arg-type]
        source = ops.operand(unit.main, 0).value
        if source is None or not (kind_of(unit) is Kind.MOVE or unit.op == "Concat"):
            break
        value = before_quantizers(source)
    return unit, value
