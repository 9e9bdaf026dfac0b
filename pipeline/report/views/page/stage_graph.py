"""Lays the stages out as a graph, from left to right. No edge passes behind a box."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import mean

from pipeline.report.store.manifest import Manifest

WIDTH, HEIGHT = 108, 42  # of a box
_COLUMN_GAP, _ROW_GAP, _WIRE_HEIGHT = 26, 8, 4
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
    column_of: dict[str, int] = {}
    for position, (name, own) in enumerate(needs.items()):
        # A report that holds no edges is drawn as rows of boxes.
        start = 0 if manifest.needs else position % 8
        column_of[name] = max((column_of[need] + 1 for need in own), default=start)
    reach = dict(column_of)  # the last column that reads a stage
    for name, own in needs.items():
        for need in own:
            reach[need] = max(reach[need], column_of[name])
    boxes: list[Box] = []
    paths: list[tuple[str, bool]] = []
    exits: dict[str, float] = {}  # the height at which each line leaves the column before
    height, columns = 0.0, max(column_of.values()) + 1
    for column in range(columns):
        x = column * (WIDTH + _COLUMN_GAP)
        feeds = {name: own for name, own in needs.items() if column_of[name] == column}
        feeds |= {name: [name] for name in exits if reach[name] > column}
        y, middles = 0.0, {}
        for name in sorted(feeds, key=lambda n: _rank(feeds[n], exits, reach[n] > column)):
            is_box = column_of[name] == column
            size = HEIGHT if is_box else _WIRE_HEIGHT
            middles[name] = y + size / 2
            if is_box:
                boxes.append(_box(manifest, name, kinds[name], x, y))
            for source in feeds[name]:
                path = _curve(x, exits[source], middles[name]) + f"h{WIDTH}" * (not is_box)
                paths.append((path, kinds[source] == "load_data"))
            y += size + _ROW_GAP
        exits, height = middles, max(height, y - _ROW_GAP)
    return Graph(boxes, paths, columns * (WIDTH + _COLUMN_GAP) - _COLUMN_GAP, height)


def _without_implied(needs: dict[str, list[str]]) -> dict[str, list[str]]:
    """An edge is left out where a longer way leads from the same stage to the same stage."""
    before: dict[str, set[str]] = {}
    direct = {}
    for name, listed in needs.items():
        own = [need for need in listed if need in before]
        implied = set().union(*(before[need] for need in own))
        direct[name], before[name] = [n for n in own if n not in implied], implied | set(own)
    return direct


def _rank(sources: list[str], exits: dict[str, float], goes_on: bool) -> tuple[float, bool]:
    return mean([exits[source] for source in sources] or [0]), not goes_on


def _curve(x: float, start: float, end: float) -> str:
    middle = x - _COLUMN_GAP / 2
    return f"M{x - _COLUMN_GAP:g} {start:g}C{middle:g} {start:g} {middle:g} {end:g} {x:g} {end:g}"


def _box(manifest: Manifest, name: str, kind: str, x: float, y: float) -> Box:
    if (record := manifest.stages.get(name)) is None:
        return Box(name, kind, "unfinished", None, 0, x, y)
    longest = max(each.seconds for each in manifest.stages.values()) or 1
    seconds = None if record.status == "skipped" else record.seconds
    return Box(name, kind, record.status, seconds, record.seconds / longest, x, y)
