"""Joins the rows of every stage's tables to the layer that they are about."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.core.results import NO_LAYER, SEVERITY_RANK, Finding, Row
from pipeline.report.store.files import Report


class Source(NamedTuple):
    """A table that has rows about layers."""

    kind: str
    table: str
    is_in_running_order: bool = True
    adds_layers: bool = True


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
# The first to name a layer decides what it is fused with, and where it stands.
_SOURCES = (
    *(ERRORS, KERNELS, PLACEMENT, QUANTIZERS, STATS, MEMORY, SENSITIVITY, TIMES, WEIGHTS),
    *(UNMATCHED, SATURATION, CHANNELS, ADVICE),
)


class Entry(NamedTuple):
    stage: str
    row: Row


@dataclass(eq=False)
class Layer:
    """One call of a layer or of a fused group, with all that the stages say of it."""

    name: str
    call: int
    covers: list[str]
    position: tuple[float, ...]
    earlier_calls: int = 0  # of its first member
    number: int = 0  # its place in the table, from 1
    entries: dict[Source, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    findings: list[Finding] = field(default_factory=list)

    def rows(self, source: Source) -> list[Row]:
        return [entry.row for entry in self.entries.get(source, [])]

    def ends_with(self, row: Row) -> bool:
        """Whether a row is about this group's output, and not about one of its inner members."""
        return (row["layer"], row.get("call") or 0) == (self.name, self.call)

    def is_all_of(self, row: Row) -> bool:
        return self.ends_with(row) and covers_of(row) == self.covers

    @property
    def label(self) -> str:
        """A group goes by its first member here, since it is not the ReLU that matters."""
        number = self.call if len(self.covers) == 1 else self.earlier_calls
        call = f" (call {number})" if number else ""
        return f"{self.covers[0] or '<model>'}{call}"

    @property
    def type(self) -> str:
        rows = (row for source in _SOURCES for row in self.rows(source) if self.is_all_of(row))
        return next(filter(None, (row.get("type") or row.get("op") for row in rows)), "")

    @property
    def alarms(self) -> dict[str, str]:
        """The severity of each code that warns of it."""
        ranked = sorted(self.findings, key=lambda finding: SEVERITY_RANK[finding.severity])
        return {f.code: f.severity for f in ranked if f.severity != "info"}

    @property
    def source_line(self) -> str | None:
        rows = (row for source in (ERRORS, STATS) for row in self.rows(source))
        own = (row.get("source") for row in rows if covers_of(row)[0] == self.covers[0])
        return next(filter(None, own), None)


def covers_of(row: Row) -> list[str]:
    return row.get("covers") or [row["layer"]]


def joined_layers(report: Report) -> list[Layer]:
    """In running order, as far as a table tells it."""
    join = _Join()
    for source in _SOURCES:
        for entries in _by_model(report, source):
            join.add(source, entries)
    for result in report.results.values():
        for finding in result.findings:
            for layer in join.meant_by(finding):
                layer.findings.append(finding)
    layers = sorted(join.layers.values(), key=lambda layer: layer.position)
    calls: Counter[str] = Counter()
    for number, layer in enumerate(layers, 1):
        layer.number, layer.earlier_calls = number, calls[layer.covers[0]]
        calls.update(layer.covers)
    return layers


def _by_model(report: Report, source: Source) -> list[list[Entry]]:
    """The model that fuses most comes first, so that the others' layers fall into its groups."""
    found: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for stage_id, result in report.results.items():
        for row in result.tables.get(source.table, []) if result.kind == source.kind else []:
            if isinstance(row.get("layer"), str) and isinstance(row.get("model"), str):
                found[stage_id, row["model"]].append(Entry(stage_id, row))

    def fused(entries: list[Entry]) -> int:
        return sum(len(covers_of(entry.row)) - 1 for entry in entries)

    return sorted(found.values(), key=fused, reverse=True)


class _Join:
    def __init__(self) -> None:
        self.layers: dict[tuple[str, int], Layer] = {}
        self._holding: dict[str, list[Layer]] = defaultdict(list)
        self._serial = itertools.count()

    def add(self, source: Source, entries: list[Entry]) -> None:
        """A layer that is new goes behind the last known one of the same table."""
        after: tuple[float, ...] = (-1,) if self.layers else ()
        fresh: set[Layer] = set()
        for entry in entries:
            layer = self._find(entry.row)
            if layer is None and source.adds_layers:
                is_placed = source.is_in_running_order and entry.row["layer"] != NO_LAYER
                fresh.add(layer := self._new(entry.row, after if is_placed else (math.inf,)))
            if layer is not None:
                layer = self._first_of(entry.row, layer) if source is TIMES else layer
                layer.entries[source].append(entry)
                after = after if layer in fresh else layer.position

    def meant_by(self, finding: Finding) -> Iterator[Layer]:
        """A finding names no call. Where its layer has several, its message may tell which."""
        holding = self._holding.get(finding.layer, []) if finding.layer is not None else []
        text = f" {finding.message} "
        named = [layer for layer in holding if f" {' + '.join(layer.covers)} " in text]
        by_call = [layer for layer in named if f"(call {layer.call})" in text]
        yield from holding if finding.code == "shared_op" else by_call or named or holding

    def _new(self, row: Row, after: tuple[float, ...]) -> Layer:
        layer = Layer(
            row["layer"], row.get("call") or 0, covers_of(row), (*after, next(self._serial))
        )
        self.layers[layer.name, layer.call] = layer
        for name in dict.fromkeys(layer.covers):
            self._holding[name].append(layer)
        return layer

    def _first_of(self, row: Row, last: Layer) -> Layer:
        """Where one kernel does a conv and the add after it, the time is the conv's."""
        holding = self._holding.get(covers_of(row)[0], [])
        earlier = (layer for layer in holding if layer.position <= last.position)
        return max(earlier, key=lambda layer: layer.position, default=last)

    def _find(self, row: Row) -> Layer | None:
        name, call = row["layer"], row.get("call")
        holding = self._holding.get(name, [])
        if call is None:  # a weight has no call, and is the same in each
            first = covers_of(row)[0]
            return next((layer for layer in holding if first in layer.covers), None)
        if (name, call) in self.layers:
            return self.layers[name, call]
        # An inner member of a group. The groups that hold a name are its calls, in order.
        ordered = sorted(holding, key=lambda layer: layer.position)
        return ordered[call] if call < len(ordered) and ordered[call].name != name else None
