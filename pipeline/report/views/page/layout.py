"""Lays an acyclic graph out in ranks with fast-sugiyama. No edge passes behind a box."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

_BOX_ROOM, _WIRE_ROOM = 100, 8


@dataclass(eq=False)
class Spot:
    """A box, or a place where a wire passes through a rank."""

    node: int | None  # None for a wire
    at: float  # its centre across the rank. Neighbouring boxes are at least 1 apart
    source: int  # the node whose output it carries
    feeds: list[Spot] = field(default_factory=list, repr=False)  # in the rank before


def can_lay_out() -> bool:
    """The package is an extra, since its Linux wheels need a newer glibc than torch's do."""
    return importlib.util.find_spec("fast_sugiyama") is not None


def ranks(inputs: Sequence[Collection[int]]) -> list[list[Spot]]:
    """`inputs[n]` lists the earlier nodes that node n reads. Each rank is in order of `at`."""
    from fast_sugiyama import from_edges

    depths: list[int] = []
    for own in inputs:
        depths.append(max((depths[source] + 1 for source in own), default=0))
    root = len(inputs)  # is not drawn. It joins the graph's separate parts into one
    every = [(source, node) for node, own in enumerate(inputs) for source in own or [root]]
    # A node's output runs down one wire to its last reader, and the other readers branch off it.
    # With a wire for each edge, an attention mask or a DenseNet block would be far too wide.
    last = dict(sorted(every, key=lambda edge: depths[edge[1]]))
    edges = [(a, b) for a, b in every if a == root or last[a] == b or depths[b] == depths[a] + 1]
    ((places, _, _, links),) = from_edges(
        edges,
        vertex_spacing=_BOX_ROOM,
        dummy_vertices=True,
        dummy_size=_WIRE_ROOM,
        ranking_type="up",  # a node's rank is its depth
        check_layout=False,
    )
    at = {node: -x / _BOX_ROOM for node, (x, _) in places}  # so that earlier branches come first
    # The layout breaks a long edge at nodes of its own, which are not among ours.
    wire_after = {start: end for start, end in links or [] if end not in range(root)}
    found: list[dict[int, Spot]] = [{} for _ in range(max(depths) + 1)]
    for node, depth in enumerate(depths):
        feeds = [found[depth - 1][source] for source in inputs[node]]
        spot = found[depth][node] = Spot(node, at[node], node, feeds)
        wire = wire_after.get(node)
        while wire is not None:
            depth, spot = depth + 1, Spot(None, at[wire], node, [spot])
            found[depth][node], wire = spot, wire_after.get(wire)
    return [sorted(rank.values(), key=lambda spot: spot.at) for rank in found]
