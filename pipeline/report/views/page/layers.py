"""Joins every stage's rows, measurements and findings to the layer that they are about."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.core.results import NO_LAYER, SEVERITY_RANK, Finding, Measurement, Row
from pipeline.report.store.report import Report

Item = Any  # a table's row, or a measurement


class Source(NamedTuple):
    """Where figures about layers come from: a table of one kind of stage, or a measurement.

    With `kind` None, `name` is the name of a measurement. Otherwise it is the name of a table.
    """

    kind: str | None
    name: str
    is_in_running_order: bool = True
    adds_layers: bool = True

    def by_model(self, report: Report) -> dict[tuple[str, str], list[Item]]:
        """This source's rows or measurements, grouped by (stage, model) in the report's order."""
        found: dict[tuple[str, str], list[Item]] = defaultdict(list)
        for stage, result in report.results.items():
            for it in result.measurements if self.kind is None else ():
                if it.name == self.name and it.layer is not None:
                    found[stage, it.model].append(it)
            for row in result.tables.get(self.name, []) if result.kind == self.kind else ():
                if isinstance(row.get("layer"), str) and isinstance(row.get("model"), str):
                    found[stage, row["model"]].append(row)
        if self.kind == "sensitivity":  # that table is stored with the worst layer first
            return {key: sorted(it, key=_position) for key, it in found.items()}
        return found


def _position(row: Row) -> int:
    return row.get("position") or 0


ERRORS = Source("featuremap_similarity", "layers")
UNMATCHED = Source("featuremap_similarity", "unmatched", False)
KERNELS = Source("kernels", "kernels")
SATURATION = Source("kernels", "saturation", adds_layers=False)
PLACEMENT = Source("deploy_device", "placement")
QUANTIZERS = Source("check_quantizers", "quantizers")
STATS = Source("featuremap_stats", "layers")
CHANNELS = Source("featuremap_stats", "channels", adds_layers=False)
MEMORY = Source("memory", "layers")
SENSITIVITY = Source("sensitivity", "layers", False)
ADVICE = Source("sensitivity", "advice", adds_layers=False)
TIMES = Source("profile_ops", "layers", False)
WEIGHTS = Source("compare_weights", "weights")
# The first of these tables to name a layer decides its fused group and its place in the order.
_TABLES = (
    *(ERRORS, KERNELS, PLACEMENT, QUANTIZERS, STATS, MEMORY, SENSITIVITY, TIMES, WEIGHTS),
    *(UNMATCHED, SATURATION, CHANNELS, ADVICE),
)


class Place(NamedTuple):
    layer: str
    call: int | None
    covers: list[str]


def place_of(item: Row | Measurement) -> Place:
    own = item if isinstance(item, dict) else vars(item)
    return Place(own["layer"], own.get("call"), own.get("covers") or [own["layer"]])


@dataclass(eq=False)
class Layer:
    """One call of a layer or of a fused group, with every stage's figures and findings for it."""

    name: str
    call: int
    covers: list[str]
    position: tuple[float, ...]
    earlier_calls: int = 0  # how often its first member was called before
    number: int = 0  # its place in the table, from 1
    # By source, and then by stage and model.
    items: dict[Source, dict[tuple[str, str], list[Item]]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def rows(self, source: Source) -> list[Item]:
        return [item for own in self.items.get(source, {}).values() for item in own]

    def ends_with(self, item: Item) -> bool:
        """Whether the item describes this group's output, and not one of its inner members."""
        place = place_of(item)
        return (place.layer, place.call or 0) == (self.name, self.call)

    def is_all_of(self, item: Item) -> bool:
        return self.ends_with(item) and place_of(item).covers == self.covers

    @property
    def is_placed(self) -> bool:
        """Whether a stage recorded where this layer comes in the running order."""
        return self.position[0] != math.inf

    @property
    def label(self) -> str:
        """A fused group is named after its first member: the conv says more than the ReLU."""
        number = self.call if len(self.covers) == 1 else self.earlier_calls
        return (self.covers[0] or "<model>") + f" (call {number})" * bool(number)

    @property
    def type(self) -> str:
        rows = (row for source in _TABLES for row in self.rows(source) if self.is_all_of(row))
        return next(filter(None, (row.get("type") or row.get("op") for row in rows)), "")

    @property
    def alarms(self) -> dict[str, str]:
        """The codes of this layer's warnings and errors, each with its highest severity."""
        ranked = sorted(self.findings, key=lambda finding: SEVERITY_RANK[finding.severity])
        return {it.code: it.severity for it in ranked if it.severity != "info"}

    @property
    def source_line(self) -> str | None:
        rows = (row for source in (ERRORS, STATS) for row in self.rows(source))
        own = (row.get("source") for row in rows if place_of(row).covers[0] == self.covers[0])
        return next(filter(None, own), None)


ByLayer = dict[Layer, list[Item]]


def measurement_names(report: Report) -> list[str]:
    own = (it for result in report.results.values() for it in result.measurements)
    return list(dict.fromkeys(it.name for it in own if it.layer is not None))


def gathered(report: Report, layers: list[Layer], source: Source) -> dict[str, dict[str, ByLayer]]:
    """A source's items for each layer, grouped by stage and then by model in report order."""
    found: dict[str, dict[str, ByLayer]] = defaultdict(dict)
    for key in source.by_model(report):
        if own := {it: items for it in layers if (items := it.items.get(source, {}).get(key))}:
            found[key[0]][key[1]] = own
    return found


def joined_layers(report: Report) -> list[Layer]:
    """Every layer in the report, in running order. Layers whose place is unknown come last."""
    join = _Join()
    for source in (*_TABLES, *(Source(None, name) for name in measurement_names(report))):
        groups = source.by_model(report)
        fused = {
            key: sum(len(place_of(it).covers) - 1 for it in own) for key, own in groups.items()
        }
        # The model that fuses most comes first, so that the others' layers fall into its groups.
        for key in sorted(fused, key=fused.__getitem__, reverse=True):
            for layer, item in join.add(source, groups[key]):
                layer.items.setdefault(source, {}).setdefault(key, []).append(item)
    for finding in report.findings:
        for layer in join.meant_by(finding):
            layer.findings.append(finding)
    layers = sorted(join.layers.values(), key=lambda layer: layer.position)
    calls: Counter[str] = Counter()
    for number, layer in enumerate(layers, 1):
        layer.number, layer.earlier_calls = number, calls[layer.covers[0]]
        calls.update(layer.covers)
    return layers


class _Join:
    def __init__(self) -> None:
        self.layers: dict[tuple[str, int], Layer] = {}
        self._holding: dict[str | None, list[Layer]] = defaultdict(list)
        self._serial = itertools.count()

    def add(self, source: Source, items: list[Item]) -> Iterator[tuple[Layer, Item]]:
        """Match each item to its layer. A new layer goes after the table's last known layer."""
        after: tuple[float, ...] = (-1,) if self.layers else ()
        fresh: set[Layer] = set()
        # Sensitivity tables in older reports have no `position`, and so no running order.
        is_ordered = source.is_in_running_order or (
            source is SENSITIVITY and "position" in items[0]
        )
        for item in items:
            layer = self._find(place := place_of(item))
            if layer is None and source.adds_layers:
                is_placed = is_ordered and place.layer != NO_LAYER
                fresh.add(layer := self._new(place, after if is_placed else (math.inf,)))
            if layer is not None:
                # Where one kernel runs a conv and an add, its time goes to the conv.
                if source is TIMES:
                    earlier = [
                        it for it in self._holding[place.covers[0]] if it.position <= layer.position
                    ]
                    layer = max(earlier, key=lambda it: it.position, default=layer)
                after = after if layer in fresh else layer.position
                yield layer, item

    def meant_by(self, finding: Finding) -> list[Layer]:
        holding = self._holding[finding.layer]
        named = [it for it in holding if it.covers == finding.covers] or holding
        return [it for it in named if (it.name, it.call) == (finding.layer, finding.call)] or named

    def _new(self, place: Place, after: tuple[float, ...]) -> Layer:
        layer = Layer(place.layer, place.call or 0, place.covers, (*after, next(self._serial)))
        self.layers[layer.name, layer.call] = layer
        for name in dict.fromkeys(layer.covers):
            self._holding[name].append(layer)
        return layer

    def _find(self, place: Place) -> Layer | None:
        name, call, holding = place.layer, place.call, self._holding[place.layer]
        if call is None:  # a weight is the same in every call, so it goes to the first
            return next((layer for layer in holding if place.covers[0] in layer.covers), None)
        if (name, call) in self.layers:
            return self.layers[name, call]
        # The layer is inside a fused group. Its nth call is in the nth group that contains it.
        ordered = sorted(holding, key=lambda layer: layer.position)
        return ordered[call] if call < len(ordered) and ordered[call].name != name else None
