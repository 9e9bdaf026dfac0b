"""The picture of a run's stages, from left to right."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.report.store.manifest import Manifest
from pipeline.report.views.page.layout import Spot, can_lay_out, ranks

WIDTH, HEIGHT = 108, 42  # of a box
_COLUMN_GAP, _ROW_GAP = 26, 8
_NAME_CHARS = 14


@dataclass(frozen=True)
class Box:
    stage: str
    kind: str
    status: str
    seconds: float | None
    share: float  # of the longest stage's time
    x: float
    y: float

    @property
    def name(self) -> str:
        fits = len(self.stage) <= _NAME_CHARS
        return self.stage if fits else f"{self.stage[: _NAME_CHARS - 1]}…"


@dataclass(frozen=True)
class Graph:
    boxes: list[Box]
    paths: list[tuple[str, bool]]  # an SVG path, and whether it carries data and not a model
    width: float
    height: float


def stage_graph(manifest: Manifest) -> Graph | None:
    kinds = manifest.kinds
    if not kinds:
        return None
    needs = _without_implied({name: manifest.needs.get(name, []) for name in kinds})
    names, boxes, paths = list(needs), [], []
    if manifest.needs and can_lay_out():
        columns = ranks([[names.index(need) for need in own] for own in needs.values()])
    else:  # rows of eight boxes, with no edges. An old report stores none
        columns = [[Spot(n, n // 8, n) for n in range(at, len(names), 8)] for at in range(8)]
    top = min(spot.at for column in columns for spot in column)

    def middle(spot: Spot) -> float:
        return round((spot.at - top) * (HEIGHT + _ROW_GAP) + HEIGHT / 2, 1)

    for number, column in enumerate(columns):
        x = number * (WIDTH + _COLUMN_GAP)
        for spot in column:
            if spot.node is not None:
                name = names[spot.node]
                boxes.append(_box(manifest, name, kinds[name], x, middle(spot) - HEIGHT / 2))
            for feed in spot.feeds:
                path = _curve(x, middle(feed), middle(spot)) + f"h{WIDTH}" * (spot.node is None)
                paths.append((path, kinds[names[feed.source]] == "load_data"))
    height = max(middle(spot) for column in columns for spot in column) + HEIGHT / 2
    return Graph(boxes, paths, max(box.x for box in boxes) + WIDTH, height)


def _without_implied(needs: dict[str, list[str]]) -> dict[str, list[str]]:
    """Leaves out an edge between two stages that a longer path also connects."""
    before: dict[str, set[str]] = {}
    direct = {}
    for name, listed in needs.items():
        own = [need for need in listed if need in before]
        implied = set().union(*(before[need] for need in own))
        direct[name], before[name] = [n for n in own if n not in implied], implied | set(own)
    return direct


def _curve(x: float, start: float, end: float) -> str:
    middle = x - _COLUMN_GAP / 2
    return f"M{x - _COLUMN_GAP:g} {start:g}C{middle:g} {start:g} {middle:g} {end:g} {x:g} {end:g}"


def _box(manifest: Manifest, name: str, kind: str, x: float, y: float) -> Box:
    if (record := manifest.stages.get(name)) is None:
        return Box(name, kind, "unfinished", None, 0, x, y)
    longest = max(each.seconds for each in manifest.stages.values()) or 1
    seconds = None if record.status == "skipped" else record.seconds
    return Box(name, kind, record.status, seconds, record.seconds / longest, x, y)
