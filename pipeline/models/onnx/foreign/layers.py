"""Groups a foreign file's operators into layers, as they would be named in torch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipeline.core.walks import reachable
from pipeline.models import naming
from pipeline.models.layer_graph import WEIGHTED, Kind, Member
from pipeline.models.layer_ids import LayerId
from pipeline.models.onnx.foreign.families import family, family_of, kind_of
from pipeline.models.onnx.foreign.guide import Guide, parents
from pipeline.models.onnx.foreign.places import Place
from pipeline.models.onnx.units import Unit

_SPECIAL_ENDS = ("multiheadattention", "lstm", "gru", "rnn")


@dataclass(eq=False)
class Layer:
    units: list[Unit]
    members: tuple[Member, ...]
    place: Place | None = None
    layer_id: LayerId | None = None
    # False if operators of unknown origin may belong to the layer, so that its end is unknown.
    is_whole: bool = True
    writers: list[Layer | None] = field(default_factory=list)  # None: an input of the model
    readers: list[Layer] = field(default_factory=list)

    @property
    def head(self) -> Unit:
        """The operator that does its main work."""
        return next((unit for unit in self.units if kind_of(unit) is not Kind.MOVE), self.units[0])

    @property
    def kind(self) -> Kind:
        return self.members[0].kind

    @property
    def family(self) -> str:
        work = [unit for unit in self.units if kind_of(unit) is not Kind.MOVE]
        is_plain = self.kind is not Kind.OTHER or len(work) < 2
        return family(self.head.op if is_plain else self.members[0].type)

    def take(self, reader: Layer) -> None:
        """Merges the layer's only reader into it."""
        self.units, self.readers, reader.units = self.units + reader.units, reader.readers, []
        self.members += reader.members
        for later in self.readers:
            later.writers = [self if writer is reader else writer for writer in later.writers]
        reader.writers = []

    def take_writer(self, writer: Layer) -> None:
        """Merges into this layer a layer that feeds no other."""
        self.units, writer.units = writer.units + self.units, []
        rest = [other for other in self.writers if other is not writer]
        self.writers = list(dict.fromkeys([*rest, *writer.writers]))
        for earlier in filter(None, writer.writers):
            earlier.readers = list(
                dict.fromkeys(self if r is writer else r for r in earlier.readers)
            )
        writer.writers = []


def group_layers(
    units: Sequence[Unit],
    layer_ids: Mapping[Unit, LayerId],
    places: Mapping[Unit, Place],
    guide: Guide,
) -> list[Layer]:
    """The layers in execution order. An operator of unknown origin is a layer named after its
    node."""
    grouping = _Grouping(
        units, {u: p for u, p in places.items() if u not in layer_ids}, guide, layer_ids
    )
    known = _grouped(layer_ids, lambda unit: layer_ids[unit].key)
    layers = [
        Layer(group, layer_ids[group[0]].members, layer_id=layer_ids[group[0]]) for group in known
    ]
    layers += [*grouping.modules(), *grouping.functions()]
    owners = {unit: layer for layer in layers for unit in layer.units}
    has_traces = bool(owners)
    owners |= {u: Layer([u], (node_member(u, has_traces),)) for u in units if u not in owners}
    for unit in units:
        layer = owners[unit]
        for writer in (owners[other] if other else None for other in unit.writers):
            if writer is not layer and writer not in layer.writers:
                layer.writers.append(writer)
                if writer is not None:
                    writer.readers.append(layer)
    return [owners[unit] for unit in units if owners[unit].units[-1] is unit]


def node_member(unit: Unit, has_traces: bool = True) -> Member:
    """A layer for one unplaced operator. If others have torch names, a reshape gets no row."""
    kind = kind_of(unit)
    return Member(unit.name, 0, unit.op, kind, peers=int(has_traces and kind is Kind.MOVE))


class _Grouping:
    def __init__(
        self,
        units: Sequence[Unit],
        places: dict[Unit, Place],
        guide: Guide,
        layer_ids: Mapping[Unit, LayerId],
    ) -> None:
        self._places, self._guide, self._layer_ids = places, guide, layer_ids
        self._positions = {unit: position for position, unit in enumerate(units)}
        paths = {place.path for place in places.values()}
        self._containers = {"", *guide.containers, *(p for path in paths for p in parents(path))}
        leaves = {u: p.path if p.is_chosen else self._leaf(p.path) for u, p in places.items()}
        self._leaves = {unit: leaf for unit, leaf in leaves.items() if leaf}

    def modules(self) -> Iterator[Layer]:
        for group in _grouped(self._in_order(self._leaves), self._leaves.get):
            path = self._leaves[group[0]]
            for number, call in enumerate(self._calls(self._with_lost_parts(path, group))):
                place = replace(self._places[call[0]], path=path)
                member = Member(path, number, self._type(path, call), _module_kind(call))
                members = (member, *self._folded_norm(place))
                yield Layer(call, members, place, is_whole=self._is_whole(call, member))

    def functions(self) -> Iterator[Layer]:
        places = {u: self._places[u] for u in self._in_order(self._places) if u not in self._leaves}
        calls = _grouped(places, lambda unit: (places[unit].path, places[unit].operation))
        calls.sort(key=lambda call: places[call[0]].order)
        scopes = [(p.path, p.call or 0, p.function) for p in (places[call[0]] for call in calls)]
        totals, seen = Counter(scopes), Counter[tuple[str, int, str]]()
        for call, scope in zip(calls, scopes, strict=True):
            path, number, function = scope
            name = naming.operation_name(path, function, seen[scope])
            seen[scope] += 1
            kind = _module_kind(call)
            if function in ("select", "index", "getitem"):
                kind = Kind.MOVE
            yield Layer(
                call, (Member(name, number, function, kind, totals[scope]),), places[call[0]]
            )

    def _leaf(self, path: str) -> str | None:
        """The module that is a layer and holds this path, if any."""
        if path in self._guide.containers and path not in self._guide.modules:
            return None
        known = (outer for outer in (path, *parents(path)) if outer in self._guide.modules)
        return next(known, None if path in self._containers else path)

    def _with_lost_parts(self, path: str, group: list[Unit]) -> list[Unit]:
        """Adds the unplaced operators that lie between two operators of a module that is called
        once."""
        known = self._guide.call_counts[path]
        if known > 1 or not (known or family(self._type(path, group)) in _SPECIAL_ENDS):
            return group
        below = reachable(group, lambda unit: self._lost(unit.readers))
        inside = below and below & reachable(group, lambda unit: self._lost(unit.writers))
        for unit in inside:
            self._places[unit] = replace(self._places[group[0]], operation=unit.name, call=None)
            self._leaves[unit] = path
        return self._in_order({*group, *inside}) if inside else group

    def _calls(self, group: list[Unit]) -> list[list[Unit]]:
        """One module's operators, call by call."""
        places = self._places
        if self._guide.call_counts[self._leaves[group[0]]] == 1 and not places[group[0]].by_weight:
            return [group]
        if all(places[unit].call is not None for unit in group):
            calls = _grouped(group, lambda unit: places[unit].call)
            return sorted(calls, key=lambda call: places[call[0]].call or 0)
        if all(self._is_one_function(places[unit], self._leaves[unit]) for unit in group):
            calls = _grouped(group, lambda unit: places[unit].operation)
        else:
            calls = _connected(group)
        return sorted(calls, key=lambda call: places[call[0]].order)

    def _is_one_function(self, place: Place, leaf: str) -> bool:
        if place.is_chosen:
            return True
        if place.by_weight:
            return family(self._type(leaf, [])) not in _SPECIAL_ENDS
        return family(place.function) == family(place.type or "")

    def _type(self, path: str, call: Sequence[Unit]) -> str:
        if path in self._guide.modules:
            return self._guide.modules[path].type
        stated = (self._places[unit].type for unit in call)
        work = (unit.op for unit in call if kind_of(unit) is not Kind.MOVE)
        is_plain = _module_kind(call) is not Kind.OTHER or len(call) == 1
        return next(filter(None, stated), None) or (next(work, "") if is_plain else "") or "Module"

    def _folded_norm(self, place: Place) -> list[Member]:
        is_module = place.folded != place.path and place.folded not in self._containers
        if self._guide.calls or not place.folded or not is_module:
            return []  # a guide gives this more exactly
        return [Member(place.folded, 0, "BatchNorm", Kind.BATCH_NORM)]

    def _is_whole(self, call: list[Unit], member: Member) -> bool:
        last, own = call[-1], family_of(member)
        place = self._places[last]
        ends_its_function = last.name == f"node_{place.operation}" and family(place.function) == own
        is_recognised = own in (family(last.op), *_SPECIAL_ENDS) or ends_its_function
        if place.is_chosen or is_recognised or (own == "matmul" and member.kind is Kind.LINEAR):
            return True
        lost = self._lost(reader for unit in call for reader in unit.readers)
        return not place.by_weight and all(kind_of(u) in {*WEIGHTED, Kind.MOVE} for u in lost)

    def _lost(self, units: Iterable[Unit | None]) -> list[Unit]:
        return [it for it in units if it and it not in self._places and it not in self._layer_ids]

    def _in_order(self, chosen: Iterable[Unit]) -> list[Unit]:
        return sorted(chosen, key=self._positions.__getitem__)


def _module_kind(call: Sequence[Unit]) -> Kind:
    work = [unit for unit in call if kind_of(unit) is not Kind.MOVE]
    if len(work) == 2 and kind_of(work[0]) is Kind.LINEAR and work[1].stored_addend:
        return Kind.LINEAR
    return Kind.OTHER if len(work) > 1 else kind_of(work[0]) if work else Kind.MOVE


def _grouped(units: Iterable[Unit], key: Callable[[Unit], Hashable]) -> list[list[Unit]]:
    groups: dict[Hashable, list[Unit]] = defaultdict(list)
    for unit in units:
        groups[key(unit)].append(unit)
    return list(groups.values())


def _connected(units: Sequence[Unit]) -> list[list[Unit]]:
    """Groups in which the operators feed one another. The order is kept."""
    own, first = set(units), dict[Unit, Unit]()
    for unit in (unit for unit in units if unit not in first):
        joined = reachable([unit], lambda it: own.intersection([*it.writers, *it.readers]))
        first |= dict.fromkeys([unit, *joined], unit)
    return _grouped(units, first.get)
