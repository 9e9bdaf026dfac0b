"""Finds where in the torch model each operator came from."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.models.layer_graph import WEIGHTED, Kind
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId, parse_layer_id
from pipeline.models.name_map import NameMap
from pipeline.models.naming import function_name
from pipeline.models.onnx import ops
from pipeline.models.onnx.foreign.families import family, family_of, function_of, kind_of
from pipeline.models.onnx.foreign.guide import Guide
from pipeline.models.onnx.quant_params import constant
from pipeline.models.onnx.units import Unit, former_name, is_stored, stored_source

_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")
# The first and last parts are what onnxruntime adds when it folds something into a conv.
_OWNED = re.compile(r"(?:Conv\w+?Fusion_W_)*([\w.]+)\.(?:in_proj_)?(?:weight|bias)(?:_token_\d+)*")
# OpenVINO's converter names an operator after its module and its call or, given an exported
# program, after the node.
_TRACED = re.compile(r"(?:__module\.?([^/]*)/)?(?:aten|prim|ov_ext)::(\w+)/([\w.]+)")
_EXPORTED = re.compile(r"(\w+)/aten\.\w+\.\w+/\w+")
_OWNERS = ("conv", "convtranspose", "matmul", "batchnorm", "layernorm", "embedding")


@dataclass(frozen=True)
class Place:
    path: str  # the innermost module's path
    function: str
    operation: str  # shared by all operators that came from one torch call
    order: int = 0  # its position among the module's calls of that function
    call: int | None = None  # which call of the module, if the file says
    type: str | None = None  # the module's class, if the file says
    by_weight: bool = False  # it was placed only by the name of its weight
    is_chosen: bool = False  # the user placed it, so the path is a whole layer name
    folded: str | None = None  # a later module that the exporter folded into it

    @property
    def position(self) -> tuple[int, int]:
        return self.call or 0, self.order


def layer_ids_of(units: Sequence[Unit], guide: Guide) -> dict[Unit, LayerId]:
    """The layer ids that are certain: from the file that this one was made from, or our export."""
    inherited = guide.relative.layer_ids
    if inherited:
        return {unit: inherited[unit.name] for unit in units if unit.name in inherited}
    own = {unit: unit.main.metadata_props.get(LAYER_ID_KEY) for unit in units}
    found = {unit: parse_layer_id(text) for unit, text in own.items() if text}
    # Quantization tools replace a MatMul, but leave the Add of its bias unchanged.
    for adder, layer_id in list(found.items()):
        if adder.stored_addend and layer_id.members[0].kind is Kind.LINEAR:
            for product in (it for it in adder.writers if it and it.op == "MatMul"):
                found.setdefault(product, layer_id)
    return {unit: found[unit] for unit in units if unit in found}


def places_of(
    units: Sequence[Unit], guide: Guide, names: NameMap, proto: onnx.ModelProto
) -> dict[Unit, Place]:
    """Where each operator came from. The user's `names` may refer to nodes or to module paths."""
    legacy, origins = _LegacyNames(units, guide, names), _folded_origins(proto)
    outputs = [value.name for value in proto.graph.output]
    places, counted = dict[Unit, Place](), _counted_places(units, guide)
    for unit in units:
        owner = _owner_of_weights(unit, origins)
        place = _from_metadata(unit) or _from_trace(unit) or legacy.place(unit, owner)
        if (place := place or counted.get(unit)) and _is_folded_into(unit, place):
            owner = owner or _before_norm(place, guide)
            place = replace(_by_weight(unit, owner), folded=place.path) if owner else None
        if place := place or (_by_weight(unit, owner) if owner else None):
            places[unit] = place
    # The dynamo exporter names a call's last node after the call, and quantizers keep the name.
    by_operation = {f"node_{place.operation}": place for place in places.values()}
    unplaced = [unit for unit in units if unit not in places]
    places |= {unit: by_operation[unit.name] for unit in unplaced if unit.name in by_operation}
    for unit in units:
        _join_bias(unit, places, origins)
    own_names = (name for unit in units for name in (unit.name, unit.main.name or ""))
    names.require_keys_among({*own_names, *(place.path for place in places.values()), *outputs})
    places = {unit: replace(place, path=names(place.path)) for unit, place in places.items()}
    for unit in units:
        chosen = names.entries.get(unit.main.name or "") or names.entries.get(unit.name)
        if chosen:
            places[unit] = Place(chosen, function_of(unit), unit.name, is_chosen=True)
    return places


def _folded_origins(proto: onnx.ModelProto) -> dict[str, str]:
    """The weight behind each constant that the dynamo exporter made by transposing one."""
    notes = ((v.name, note) for v in proto.graph.value_info for note in v.metadata_props)
    sources = {name: _listed(note.value) for name, note in notes if note.key == _FOLDED_FROM}
    return {name: found[0] for name, found in sources.items() if len(found) == 1}


def _from_metadata(unit: Unit) -> Place | None:
    """Reads the dynamo exporter's metadata: the modules around a node, then the torch call."""
    notes = unit.main.metadata_props
    scopes, classes = _listed(notes.get(_SCOPES)), _listed(notes.get(_CLASSES))
    if len(scopes) < 2:
        return None
    function, order = _split_number(scopes[-1])
    module = classes[-2].rpartition(".")[2] if len(classes) > 1 else None
    return Place(scopes[-2], function_name(function), scopes[-1], order, type=module)


def _from_trace(unit: Unit) -> Place | None:
    if not (match := _TRACED.fullmatch(unit.name)):
        return None
    return Place(match[1] or "", function_name(match[2]), unit.name, _split_number(match[3])[1])


def _counted_places(units: Sequence[Unit], guide: Guide) -> dict[Unit, Place]:
    """Places nodes by count: `conv2d_2` is the third conv, if both models have equally many."""
    found, places = defaultdict(list), {}
    for unit in units:
        function, number = _split_number(it[1] if (it := _EXPORTED.fullmatch(unit.name)) else "")
        if function == "batch_norm":
            found[Kind.BATCH_NORM].append((unit, function, number))
        if (kind := kind_of(unit)) in WEIGHTED:
            found[kind].append((unit, function, number))
    for kind, own in found.items():
        calls = [call for call in guide.calls.values() if call.member.kind is kind]
        for unit, function, number in own if len(own) == len(calls) else ():
            if number < len(calls) and family(function) == family_of(calls[number].member):
                places[unit] = Place(calls[number].scope, function, unit.name, number)
    return places


def _before_norm(place: Place, guide: Guide) -> str | None:
    """The module into which OpenVINO folded this BatchNorm. With no guide, both take its name."""
    is_converted = any(it.fullmatch(place.operation) for it in (_TRACED, _EXPORTED))
    if family(place.function) != "batchnorm" or not is_converted:
        return None
    norms = (it for it in guide.calls.values() if it.member.kind is Kind.BATCH_NORM)
    writers = {own and own.member for it in norms if it.scope == place.path for own in it.writers}
    parent, dot, last = place.path.rpartition(".")
    if not writers and last.isdigit():  # the guide has folded it too, in a Sequential
        writers = {guide.modules.get(f"{parent}{dot}{int(last) - 1}")}
    paths = {it.layer if it and it.is_module and it.kind in WEIGHTED else None for it in writers}
    return place.path if not guide.calls else paths.pop() if len(paths) == 1 else None


def _is_folded_into(unit: Unit, place: Place) -> bool:
    """Whether a later layer was folded into this one, which then carries that layer's scope."""
    if place.by_weight or unit.op not in ("Conv", "ConvTranspose", "Gemm"):
        return False
    own = family(place.function)
    return own == "batchnorm" or (unit.op != "Gemm" and not own.startswith("conv"))


def _by_weight(unit: Unit, path: str) -> Place:
    return Place(path, function_of(unit), unit.name, by_weight=True)


def _owner_of_weights(unit: Unit, origins: Mapping[str, str]) -> str | None:
    if family(unit.op) not in _OWNERS:
        return None
    return _owner(_main_weight(unit), origins) or _owner(unit.bias, origins)


def _main_weight(unit: Unit) -> ir.Value | None:
    return ops.operand(unit.main, 0).value if unit.op == "Gather" else unit.weight.value


def _owner(value: ir.Value | None, origins: Mapping[str, str]) -> str | None:
    """The module that a stored tensor is named after."""
    if value is None or not is_stored(value):
        return None
    name = former_name(stored_source(value))
    match = _OWNED.fullmatch(origins.get(name, name))
    return match[1] if match else None


def _join_bias(unit: Unit, places: dict[Unit, Place], origins: Mapping[str, str]) -> None:
    """Gives a Linear's MatMul and Add the same place, since either may have lost its metadata."""
    product = unit.writers[0] if len(unit.writers) == 1 and unit.stored_addend else None
    if product is None or product.op != "MatMul" or kind_of(product) is not Kind.LINEAR:
        return
    if len(product.readers) > 1:
        return
    owner, own, other = _owner(unit.stored_addend, origins), places.get(unit), places.get(product)
    if own is not None:
        if family(own.function) == "matmul" or (other is None and owner == own.path):
            places[product] = own if other is None or other.by_weight else other
    elif other is not None and owner in (None, other.path):
        places[unit] = other
    elif other is None and owner:
        places[unit] = places[product] = _by_weight(product, owner)


class _LegacyNames:
    """Reads the TorchScript exporter's node names, such as `/layer1/layer1.0/relu_1/Relu`.

    Each part is a called module's path from its last non-numeric name on, so modules that are never
    called are missing. The last module has `_n` appended from its second call on.
    """

    def __init__(self, units: Sequence[Unit], guide: Guide, name_map: NameMap) -> None:
        self._guide, self._name_map = guide, name_map
        self._scopes: dict[tuple[str, ...], list[Unit]] = {}  # in running order
        for unit in (unit for unit in units if unit.name.startswith("/")):
            self._scopes.setdefault(tuple(unit.name.split("/")[1:-1]), []).append(unit)
        self._order = {scope: number for number, scope in enumerate(self._scopes)}
        self._parents = {parts[:n] for parts in self._scopes for n in range(len(parts))}

    def place(self, unit: Unit, owner: str | None) -> Place | None:
        if not unit.name.startswith("/"):
            return None
        *parts, operator = unit.name.split("/")[1:]
        path, call = self._module(parts, owner) if parts else ("", 0)
        return Place(path, function_of(unit), unit.name, _split_number(operator)[1], call)

    def _module(self, parts: list[str], owner: str | None) -> tuple[str, int | None]:
        stem, number = _split_number(parts[-1])
        literal, repeated = _joined(parts), _joined([*parts[:-1], stem])
        readings = [(literal, 0), *([(repeated, number)] if number else [])]
        for path, call in (*readings, (_as_in_transformers(literal), 0)):
            if self._guide.knows(self._name_map(path)) or path == owner:
                return path, call
        for last in (parts[-1], stem):
            if owner and owner.endswith(f".{last}"):
                return owner, None
        for path, call in readings:
            if not self._name_map and (full := self._guide.completed(path)):
                return full, call
        return readings[-1] if self._repeats(tuple(parts), (*parts[:-1], stem)) else readings[0]

    def _repeats(self, scope: tuple[str, ...], first: tuple[str, ...]) -> bool:
        """Whether `fc_1` is the second call of `fc`, and not a module of that name."""
        if scope in self._parents or self._order.get(first, len(self._order)) >= self._order[scope]:
            return False
        ours, theirs = (_weights_of(self._scopes[own]) for own in (scope, first))
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _as_in_transformers(path: str) -> str:
    """Translates onnxruntime-genai's names for the attention and the last norm to transformers'."""
    path = re.sub(r"layers\.\d+\.final_norm_layernorm$", "norm", path)
    return re.sub(r"(?<=\d\.)attn\b", "self_attn", path)


def _weights_of(units: Sequence[Unit]) -> list[np.ndarray]:
    """The values of the operators' weights. Names would not do, as each call may have a copy."""
    owning = (
        unit for unit in units if family(unit.op) in _OWNERS and kind_of(unit) is not Kind.MOVE
    )
    values = (value for value in map(_main_weight, owning) if value and is_stored(value))
    return [array for value in values if (array := constant(stored_source(value))) is not None]


def _joined(parts: Sequence[str]) -> str:
    """`layer1`, `layer1.0`, `conv1` give `layer1.0.conv1`."""
    pairs = zip(["", *parts], parts, strict=False)
    return ".".join(part.removeprefix(f"{before}.") for before, part in pairs)


def _split_number(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2] or 0)) if match else (name, 0)


def _listed(text: str | None) -> list[str]:
    try:
        return [str(item) for item in ast.literal_eval(text or "[]")]
    except (ValueError, SyntaxError, TypeError):
        return []
