"""The picture of the model's graph. Each module is a box that unfolds into a graph of its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from pipeline.core.results import LAYER_GRAPH, Row
from pipeline.report.formats import counted
from pipeline.report.store.report import Report
from pipeline.report.views.page.graph_colours import Colouring, Shade, colourings
from pipeline.report.views.page.layers import Layer
from pipeline.report.views.page.layout import Spot, can_lay_out, ranks

_BOX = 0.94  # the width of a box, where the layout gives it 1
_TERMINALS = ("input", "output")
_MOST_TERMINALS = 3  # more inputs or outputs, such as those of a KV cache, share one box
_SMALL_MODEL = 16  # layers. Its modules start unfolded


@dataclass(eq=False)
class Node:
    """One call of a layer or of a fused group, or an input or output of the model."""

    path: list[str]  # the modules that hold it, and then its own name
    type: str
    layer: Layer | None  # its row in the table of layers, if it has one
    inputs: list[Node]
    readers: list[Node] = field(default_factory=list)


@dataclass
class Box:
    name: str  # within the module that holds it
    tip: str
    shades: list[Shade | None]  # one for each colouring. None where nothing was measured
    layer: Layer | None = None
    is_terminal: bool = False  # an input or output of the model
    inside: Level | None = None  # of a module
    notes: list[str] = field(default_factory=list)  # a module's tooltip under each colouring
    id: str = ""
    is_open: bool = False


@dataclass
class Rank:
    """One row of the picture. All places are percentages of its width."""

    curves: list[tuple[float, float]]  # the ends of the edges that come from the row above
    wires: list[float]  # edges that run down through the row
    # Each with its left edge and width, and the same for when it is unfolded.
    boxes: list[tuple[Box, float, float, float, float]]


@dataclass
class Level:
    """The graph of one module's children."""

    width: float  # in boxes
    ranks: list[Rank]


@dataclass
class ModelGraph:
    model: str
    colourings: list[Colouring]
    top: Level


def model_graph(report: Report, layers: list[Layer], featured: str | None) -> ModelGraph | None:
    """Draws the featured model, or else the last one with stored edges. None if there is none."""
    tables = (it.tables.get(LAYER_GRAPH) for it in report.results.values())
    stored = {rows[0]["model"]: rows for rows in tables if rows}
    if not stored or not can_lay_out():
        return None
    model = featured if featured and featured in stored else list(stored)[-1]
    if not (nodes := _nodes(stored[model], layers)):
        return None
    colours = colourings(report, layers, model)
    return ModelGraph(model, colours, _Builder(colours, len(nodes)).level(nodes, 0))


def _nodes(rows: list[Row], layers: list[Layer]) -> list[Node]:
    """Layers that share a row of the table share a node. A reshape with no row is left out."""
    holding: dict[str, list[Layer]] = defaultdict(list)  # a layer's rows are its calls, in order
    for layer in layers:
        for name in layer.covers:
            holding[name].append(layer)
    by_key = {(it.name, it.call): it for it in layers}
    nodes: dict[object, Node] = {}
    writers: list[list[Node]] = []  # for each row, the nodes that its readers are joined to
    terminals = Counter(row["type"] for row in rows if row["type"] in _TERMINALS)
    for number, row in enumerate(rows):
        name, call = row["layer"], row["call"]
        inner = [it for it in holding[name][call : call + 1] if it.name != name]
        found = by_key.get((name, call)) or next(iter(inner), None)
        earlier = (at for at in row["inputs"] if at < number)
        sources = list(dict.fromkeys(node for at in earlier for node in writers[at]))
        if row["is_reshape"] and found is None:
            writers.append(sources)
            continue
        first = (found.covers if found else row["covers"] or [name])[0]
        module, colon, operation = first.partition(":")
        path = [*filter(None, [*module.split("."), colon + operation])] or ["<model>"]
        key = found or number
        if terminals[row["type"]] > _MOST_TERMINALS:
            key, path = row["type"], [f"<{terminals[row['type']]} {row['type']}s>"]
        # A fused group takes its place when its last member runs.
        node = nodes[key] = nodes.pop(key, Node(path, row["type"], found, []))
        node.inputs += [it for it in sources if it is not node and it not in node.inputs]
        writers.append([node])
    for node in nodes.values():
        for source in node.inputs:
            source.readers.append(node)
    return list(nodes.values())


@dataclass
class _Builder:
    colourings: list[Colouring]
    layer_count: int
    modules: int = 0

    def level(self, nodes: list[Node], depth: int) -> Level:
        """A module whose calls are not consecutive gets a box for each run of them. One box for
        all its calls would put a cycle into the graph."""
        runs = groupby(nodes, lambda it: it.path[depth] if len(it.path) > depth + 1 else it)
        groups = [list(own) for _, own in runs]
        # Inside a module, node 0 stands for what comes in, and the last node for what goes out.
        first = int(depth > 0)
        boxes = {at: self._box(own, depth) for at, own in enumerate(groups, first)}
        group_of = {node: at for at, own in enumerate(groups, first) for node in own}
        inputs: list[set[int]] = [set()] * first
        for at, own in enumerate(groups, first):
            sources = (group_of.get(source, 0) for it in own for source in it.inputs)
            inputs.append({it for it in sources if it < at})
        leaving = {group_of[it] for it in nodes if any(r not in group_of for r in it.readers)}
        return _placed(ranks([*inputs, leaving] if leaving else inputs), boxes)

    def _box(self, nodes: list[Node], depth: int) -> Box:
        first, layers = nodes[0], [it.layer for it in nodes if it.layer]
        shades = [it.shade(layers) for it in self.colourings]
        if len(nodes) == 1:
            name = first.layer.label if first.layer else _name(first.path)
            tip = f"{name} ({(first.layer and first.layer.type) or first.type})"
            is_terminal = first.type in _TERMINALS
            return Box(_name(first.path, depth), tip, shades, first.layer, is_terminal)
        end = depth + 1  # a module that holds only one other shares that module's box
        while all(len(it.path) > end + 1 and it.path[end] == first.path[end] for it in nodes):
            end += 1
        self.modules += 1
        tip = f"{_name(first.path[:end])}: {counted(len(nodes), 'layer')}"
        box = Box(_name(first.path[:end], depth), tip, shades, id=str(self.modules))
        counts = (sum(bool(it.shade([layer])) for layer in layers) for it in self.colourings)
        box.notes = [f"{tip}, of which {count} measured" for count in counts]
        box.is_open = self.layer_count <= _SMALL_MODEL or len(nodes) > 0.7 * self.layer_count
        box.inside = self.level(nodes, end)
        return box


def _name(path: list[str], depth: int = 0) -> str:
    """The path from `depth` on. A bare number, as in a Sequential, keeps its parent's name."""
    start = depth - 1 if depth and path[depth].isdigit() else depth
    return ".".join(path[start:]).replace(".:", ":")


def _placed(rows: list[list[Spot]], boxes: dict[int, Box]) -> Level:
    def half(spot: Spot) -> float:
        return _BOX / 2 if spot.node in boxes else 0.04

    spots = [spot for row in rows for spot in row]
    start = min(it.at - half(it) for it in spots)
    width = max(it.at + half(it) for it in spots) - start

    def percent(at: float) -> float:
        return round(100 * (at - start) / width, 1)

    made, box_width = [], percent(start + _BOX)
    for row in rows:
        # An unfolded module may take the room up to halfway to its neighbours.
        gaps = (percent((a.at + half(a) + b.at - half(b)) / 2) for a, b in pairwise(row))
        placed = [
            (boxes[it.node], percent(it.at - _BOX / 2), box_width, left, round(right - left, 1))
            for it, (left, right) in zip(row, pairwise([0, *gaps, 100]), strict=True)
            if it.node is not None and it.node in boxes
        ]
        curves = [(percent(feed.at), percent(it.at)) for it in row for feed in it.feeds]
        made.append(Rank(curves, [], placed))
    for above, below in pairwise(made):
        above.wires = sorted({start for start, _ in below.curves})
    return Level(round(width, 2), made)
