"""Matches each layer of a foreign file to a call in the guide model: by name, then by structure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from pipeline.core.walks import reachable
from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Kind
from pipeline.models.onnx import ops
from pipeline.models.onnx.foreign.families import (
    ATTENTION,
    depths,
    family,
    family_of,
    is_serial,
    kind_of,
)
from pipeline.models.onnx.foreign.guide import Call, Guide
from pipeline.models.onnx.foreign.layers import Layer
from pipeline.models.onnx.units import after_quantizers, former_name, stored_source

_Vertex = TypeVar("_Vertex", Layer, Call)
_Anchors = frozenset[Layer | None]  # None stands for the model's inputs
_PROJECTIONS = "q_proj", "k_proj", "v_proj"  # as transformers calls them


def align(layers: Sequence[Layer], guide: Guide) -> dict[Layer, list[Call]]:
    """The guide's calls that each layer stands for. Layers that came from one call are merged."""
    return _Alignment(layers, guide).run()


class _Side(Generic[_Vertex]):
    """One of the two graphs, and the layer that each of its vertices is matched with."""

    def __init__(self, vertices: Sequence[_Vertex]) -> None:
        self.matched: dict[_Vertex, Layer] = {}
        self._positions: dict[_Vertex, int] = {it: n for n, it in enumerate(vertices)}
        self._input_readers: list[_Vertex] = [it for it in vertices if None in it.writers]

    def anchors(self, vertex: _Vertex, known: Mapping[Any, _Anchors]) -> _Anchors:
        """A vertex's anchors, which are the nearest matched layers that feed it."""

        def is_end(it: Any) -> bool:
            return it is None or it in self.matched or it in known

        above: set[Any] = reachable([vertex], lambda it: () if is_end(it) else it.writers)
        ends = (known.get(it, [self.matched.get(it)]) for it in above if is_end(it))
        return frozenset[Layer | None]().union(*ends)

    def anchored(self, anchors: _Anchors, start: _Vertex | None) -> list[_Vertex]:
        """The unmatched vertices that have exactly these anchors. The search begins at `start`."""
        known: dict[_Vertex, _Anchors] = {}

        def step(vertex: _Vertex | None) -> Iterator[_Vertex]:
            for reader in self.free_readers(vertex):
                known[reader] = known.get(reader) or self.anchors(reader, known)
                if known[reader] <= anchors:  # a further anchor would pass to every vertex below
                    yield reader

        found = (it for it in reachable([start], step) if it and known[it] == anchors)
        return sorted(found, key=self._positions.__getitem__)

    def free_readers(self, vertex: _Vertex | None) -> list[_Vertex]:
        readers = vertex.readers if vertex else self._input_readers
        return [reader for reader in readers if reader not in self.matched]


class _Alignment:
    def __init__(self, layers: Sequence[Layer], guide: Guide) -> None:
        self._layers, self._guide = layers, guide
        self._ours = _Side(layers)
        self._theirs = _Side(list(guide.calls.values()))
        self._calls: dict[Layer, list[Call]] = {}

    def run(self) -> dict[Layer, list[Call]]:
        self._match_names()
        if not self._calls:  # with no name in common, they may not be the same model
            return {}
        for layer in self._layers:
            if layer not in self._calls and heads_of(layer):
                self._match_projections(layer)
            if layer.units and layer not in self._calls:
                self._match_structure(layer)
            if layer.units and layer not in self._calls and _ends_attention(layer):
                self._match_attention(layer)
            if layer in self._calls:
                self._settle_bias(layer)
                self._take_in_what_is_missing(layer)
        for layer in [layer for layer in self._calls if self._may_hide_a_fold(layer)]:
            self._unmatch(layer)
        return self._calls

    def _match_names(self) -> None:
        guide = self._guide
        counts = Counter(layer.members[0].layer for layer in self._layers)
        shifted = self._shifted_serials()
        for layer in (layer for layer in self._layers if layer not in shifted):
            own = layer.members[0]
            call = guide.calls.get(own.key)
            if layer.layer_id is not None:
                self._match(
                    layer, [guide.calls[m.key] for m in layer.members if m.key in guide.calls]
                )
            elif call and own.type == ATTENTION and own.peers == call.member.peers:
                self._match(layer, [call] if layer.units[-1].op in ("MatMul", "Attention") else [])
            elif call and own.type == "group_query_attention" and own == call.member:
                self._match(layer, [call])
            elif call and own.is_module and counts[own.layer] == guide.call_counts[own.layer]:
                is_by_scope = layer.place is not None and not layer.place.by_weight
                if is_by_scope or layer.family == family_of(call.member):
                    self._match(layer, [call])
        theirs = _alone_by_name((call.parameters.weight, call) for call in guide.calls.values())
        ours = _alone_by_name((_weight_name(layer), layer) for layer in self._layers)
        for name, layer in ours.items():
            is_free = layer not in self._calls and theirs.get(name) not in self._theirs.matched
            if is_free and name in theirs and layer.kind is theirs[name].member.kind:
                self._match(layer, [theirs[name]])

    def _shifted_serials(self) -> set[Layer]:
        """The layers with serial names such as `Conv_7`, if those numbers have shifted from the
        guide's."""
        calls = self._guide.calls
        bare = (layer for layer in self._layers if not (layer.place or layer.layer_id))
        numbered = {layer for layer in bare if is_serial(layer.members[0].layer)}
        ours = depths(self._layers, lambda layer: layer.kind in WEIGHTED)
        theirs = depths(calls.values(), lambda call: call.member.kind in WEIGHTED)
        namesakes = ((layer, calls.get(layer.members[0].key)) for layer in numbered)
        agree = all(call is None or ours[layer] == theirs[call] for layer, call in namesakes)
        return set() if agree else numbered

    def _match_structure(self, layer: Layer) -> None:
        """Matches a layer if both graphs have equally many like it between the same matched
        layers."""
        if layer.kind is Kind.MOVE or not layer.is_whole:
            return
        anchors = self._ours.anchors(layer, {})
        if not anchors:
            return
        start, own = next(iter(anchors)), layer.family
        scope = layer.place and layer.place.path
        our_region = self._ours.anchored(anchors, start)
        their_region = self._theirs.anchored(anchors, self._calls[start][-1] if start else None)
        # Where the scope is known, only operations in it count.
        ours = [
            other
            for other in our_region
            if other.family == own and other.kind is not Kind.MOVE
            if scope is None or other.place is None or other.place.path == scope
        ]
        theirs = [
            call
            for call in their_region
            if family_of(call.member) == own or _is_same_module(layer, call)
            if scope in (None, call.scope)
        ]
        if len(ours) != len(theirs) or layer not in ours:
            return
        if all(other.place for other in ours):
            ours.sort(key=lambda other: other.place.position if other.place else ())
            theirs.sort(key=lambda call: call.order)
            self._match(layer, [theirs[ours.index(layer)]])
            return
        our_levels, their_levels = _levels(ours, our_region), _levels(theirs, their_region)
        if our_levels[0] == [layer] and len(their_levels[0]) == 1:
            self._match(layer, their_levels[0])
        # Exporters never split a conv or linear, so if both graphs order them alike, all can be
        # paired at once. That cuts a long unnamed stretch into short ones.
        if layer.kind in WEIGHTED and [*map(len, our_levels)] == [*map(len, their_levels)]:
            for (other, *beside), (call, *_) in zip(our_levels, their_levels, strict=True):
                if not (beside or other.place) and other.kind is call.member.kind is layer.kind:
                    self._match(other, [call])

    def _match_projections(self, layer: Layer) -> None:
        source = self._calls.get(layer.writers[0])  # type: ignore[arg-type]
        readers = source[-1].readers if source else []
        named = {it.member.layer.rpartition(".")[2]: it for it in readers}
        if all(name in named for name in _PROJECTIONS):
            self._match(layer, [named[name] for name in _PROJECTIONS])

    def _match_attention(self, layer: Layer) -> None:
        """Matches the two matmuls and the softmax that came from `scaled_dot_product_attention`."""
        values = layer.writers[-1]
        is_free = values and values not in self._calls
        anchors = self._ours.anchors(values, {}) if values and is_free else {values}
        start = next(iter(anchors))
        if start is None or len(anchors) > 1:
            return
        ours = list(filter(_ends_attention, reachable([start], self._ours.free_readers)))
        below = reachable(self._calls[start][-1:], self._theirs.free_readers)
        theirs = [call for call in below if call.member.type == ATTENTION]
        if ours != [layer] or len(theirs) != 1:
            return
        while parts := [
            writer
            for writer in layer.writers
            if writer and writer not in self._calls and writer.readers == [layer]
            if writer.kind is not Kind.LINEAR
        ]:
            layer.take_writer(parts[0])
        self._match(layer, theirs)

    def _settle_bias(self, layer: Layer) -> None:
        """Handles a matmul and its bias being one layer in one graph and two in the other."""
        call = self._calls[layer][-1]
        if layer.kind is not Kind.LINEAR or layer.layer_id or len(self._calls[layer]) > 1:
            return
        if family_of(call.member) != "matmul" or call.parameters.computed:
            return
        has_bias = bool(layer.head.bias or layer.units[-1].stored_addend)
        wants_bias = bool(call.parameters.bias) or call.member.type == "addmm"
        following = call.next_in_line
        if wants_bias and not has_bias:
            adder = layer.readers[0] if len(layer.readers) == 1 else None
            if adder and adder not in self._calls and adder.head.stored_addend:
                layer.take(adder)  # if there is no adder, the exporter dropped a zero bias
        elif has_bias and not wants_bias and following and following.member.kind is Kind.ADD:
            self._match(layer, [following])

    def _take_in_what_is_missing(self, layer: Layer) -> None:
        """Also matches a BatchNorm that was folded into the layer, or a ReLU left to its
        quantizer."""
        written = self._guide.relative.tensors.get(former_name(layer.units[-1].result))
        line = list(self._free_line_after(layer)) if written else []
        keys = [call.member.key for call in line]
        if written and written.key in keys:
            passed = line[: keys.index(written.key) + 1]
            while passed and passed[-1].member.kind is Kind.MOVE:  # two reshapes became one
                passed.pop()
            self._match(layer, passed)
        for call in self._free_line_after(layer):
            is_norm = "batchnorm" in family_of(call.member) and layer.kind in WEIGHTED
            is_activation = call.member.kind in ACTIVATIONS
            if not (is_norm or is_activation) or self._may_follow(layer, is_norm):
                break
            self._match(layer, [call])

    def _may_follow(self, layer: Layer, is_norm: bool) -> bool:
        """Whether an unmatched reader could be the BatchNorm or ReLU, whole or in pieces."""
        pieces = ("BatchNormalization", "Mul", "Sub") if is_norm else ("Relu", "Clip", "Max")
        free = (r for r in layer.readers if r not in self._calls and r.writers == [layer])
        return any(reader.head.op in pieces for reader in free)

    def _may_hide_a_fold(self, layer: Layer) -> bool:
        """Whether an optimiser may have folded the scaling after this conv into it, or into the
        next."""
        after = next(self._free_line_after(layer), None)
        scales = after is not None and family(after.member.type) in ("mul", "add", "sub", "div")
        has_it = any(reader not in self._calls for reader in layer.readers)
        return layer.kind is Kind.CONV and scales and not has_it

    def _free_line_after(self, layer: Layer) -> Iterator[Call]:
        call = self._calls[layer][-1].next_in_line
        while call is not None and call not in self._theirs.matched:
            yield call
            call = call.next_in_line

    def _match(self, layer: Layer, calls: list[Call]) -> None:
        if calls and not any(call in self._theirs.matched for call in calls):
            self._calls.setdefault(layer, []).extend(calls)
            self._ours.matched[layer] = layer
            self._theirs.matched.update(dict.fromkeys(calls, layer))

    def _unmatch(self, layer: Layer) -> None:
        del self._ours.matched[layer]
        for call in self._calls.pop(layer):
            del self._theirs.matched[call]


def heads_of(layer: Layer) -> list[int]:
    """For a packed QKV projection, its numbers of query, key and value heads. Otherwise empty."""
    node = layer.readers[0].head.main if len(layer.readers) == 1 and layer.units else None
    is_packed = node and node.op_type == "GroupQueryAttention" and node.inputs[1] is None
    if not (node and is_packed and layer.kind is Kind.LINEAR):
        return []
    return [node.attributes.get_int(f"{kind}num_heads", 0) for kind in ("", "kv_", "kv_")]


def joins_its_activation(layer: Layer) -> bool:
    """Whether a layer and the ReLU after it must be treated as one step.

    That is so if the layer's quantizer already has the ReLU's range, so that its output alone would
    look clipped. It is also so if the runtime fuses them into one integer kernel, which reading the
    tensor between them would prevent.
    """
    reader = layer.readers[0] if len(layer.readers) == 1 else None
    results = list(after_quantizers(layer.units[-1].result))
    if reader is None or reader.writers != [layer] or any(v.is_graph_output() for v in results):
        return False
    is_activation = reader.kind in ACTIVATIONS or reader.head.op == "Clip"
    if not is_activation or len(reader.units) > 1 or kind_of(layer.units[-1]) is Kind.MOVE:
        return False
    users = (node for unit in (layer.units[-1], reader.head) for node in unit.result.consumers())
    return ops.rounded_result(layer.units[-1].main) is not None or any(
        node.op_type == ops.QUANTIZE for node in users
    )


def _levels(chosen: Sequence[_Vertex], region: Sequence[_Vertex]) -> list[list[_Vertex]]:
    """Groups vertices by depth: first those that none of the others feeds, and so on."""
    depth = depths(region, set(chosen).__contains__)
    levels: dict[int, list[_Vertex]] = defaultdict(list)
    for vertex in chosen:
        levels[depth[vertex]].append(vertex)
    return [levels[number] for number in sorted(levels)]


def _ends_attention(layer: Layer) -> bool:
    """Whether it is a matmul whose first factor is a softmax, perhaps with its NaNs replaced."""
    if len(layer.units) != 1 or layer.head.op != "MatMul" or len(layer.writers) != 2:
        return False
    factor = layer.writers[0]
    while factor and factor.head.op in ("Where", "IsNaN", "Cast", "Identity", "Dropout"):
        factor = factor.writers[0]
    return factor is not None and factor.head.op == "Softmax"


def _is_same_module(layer: Layer, call: Call) -> bool:
    """Whether both are the same single-operator module, even if the file lost other calls of it."""
    own = layer.members[0]
    return own.is_module and own.layer == call.member.layer and len(layer.units) == 1


def _weight_name(layer: Layer) -> str | None:
    value = layer.head.weight.value
    return former_name(stored_source(value)) if value and layer.kind in WEIGHTED else None


def _alone_by_name(named: Iterable[tuple[str | None, _Vertex]]) -> dict[str, _Vertex]:
    pairs = list(named)
    counts = Counter(name for name, _ in pairs)
    return {name: vertex for name, vertex in pairs if name and counts[name] == 1}
