"""How the headline figures move from version to version, where versions can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pipeline.report.decisions.figures import in_leading_order
from pipeline.report.diff import rules
from pipeline.report.diff.changes import Move
from pipeline.report.formats import NOT_MEASURED, figure_text, label
from pipeline.report.index.headlines import SHOWN, Headline

_NAMES = {"sqnr_db": "output SQNR", "file_bytes": "on disk"}
_LOOK_BACK = 40  # versions
_WIDTH, _HEIGHT, _MARGIN = 150, 36, 4
# The smallest range that a trend's height covers, by unit, so that noise does not look steep.
_LEAST_SPAN = {"fraction": 0.02, "dB": 4.0, "count": 2.0}
_LEAST_RELATIVE_SPAN = {"×": 0.6, "ms": 0.6, "bytes": 0.1}

Version = tuple[str, Headline]


@dataclass(frozen=True)
class Point:
    """One version's figure, in the coordinates of the trend's SVG."""

    version: str
    text: str
    x: float
    y: float
    interval: tuple[float, float] | None  # the heights of the ends of its 95% interval
    is_noisy: bool


@dataclass(frozen=True)
class Line:
    """The versions that can be compared with the newest, oldest first."""

    points: list[Point]
    width: int = _WIDTH
    height: int = _HEIGHT

    @property
    def segments(self) -> list[tuple[Point, Point]]:
        """A noisy timing cannot be compared with another, so no line leads to it."""
        return [(a, b) for a, b in pairwise(self.points) if not (a.is_noisy or b.is_noisy)]


def figure_names(headlines: Iterable[Headline]) -> dict[str, str]:
    """The heading of each figure that any run has. The newest run's task score comes first."""
    found = [it for own in [*headlines][::-1] for it, _ in reversed(own.shown.values())]
    others = dict.fromkeys(it.name for it in found if it.about != "quality")
    names = [*in_leading_order(it for it in found if it.about == "quality")]
    names += sorted(others, key=lambda it: SHOWN.index(it) if it in SHOWN else math.inf)
    return {name: _NAMES.get(name) or label(name) for name in names}


def text_of(name: str, headline: Headline) -> str:
    """The figure as text, with a star if it is a noisy timing."""
    if name not in headline.shown:
        return NOT_MEASURED
    it, _ = headline.shown[name]
    return figure_text(it.ranked, it.unit) + "*" * bool(it.noise)


def step(name: str, headline: Headline, earlier: Sequence[Version]) -> tuple[Move, str] | None:
    """The change since the latest comparable version, judged as `diff` does, and that version."""
    for version, old in reversed(earlier[-_LOOK_BACK:]):
        if _are_comparable(name, old, headline):
            moves = rules.moves(old.shown[name][1], headline.shown[name][1], rules.Circumstances())
            own = (it for it in moves if (it.figure, it.where) == (name, ""))
            return next(((it, version) for it in own), None)
    return None


def line(name: str, versions: Sequence[Version]) -> Line | None:
    """The trend that ends at the last of the versions, if an earlier one can be compared."""
    newest, latest = versions[-1]
    found = {
        version: figure
        for version, it in versions[-_LOOK_BACK:]
        if _are_comparable(name, it, latest) and (figure := it.shown[name][0]).value is not None
    }
    if len(found) < 2 or newest not in found:
        return None
    every = [end for it in found.values() for end in (it.value, it.low, it.high) if end is not None]
    low, high, unit = min(every), max(every), found[newest].unit
    least = _LEAST_SPAN.get(unit) or _LEAST_RELATIVE_SPAN.get(unit, 0.02) * abs(high)
    span = max(high - low, least) or 1

    def height(value: float) -> float:
        return round(_HEIGHT / 2 - (_HEIGHT - 2 * _MARGIN) * (value - (low + high) / 2) / span, 1)

    points = []
    for number, (version, it) in enumerate(found.items()):
        x = round(_MARGIN + (_WIDTH - 2 * _MARGIN) * number / (len(found) - 1), 1)
        text, interval = figure_text(it.value, unit), None
        if it.low is not None and it.high is not None:
            text += f" ({figure_text(it.low, unit)} to {figure_text(it.high, unit)})"
            interval = height(it.low), height(it.high)
        text += ", noisy" * bool(it.noise)
        points.append(Point(version, text, x, height(it.value or 0), interval, bool(it.noise)))
    return Line(points)


def _are_comparable(name: str, old: Headline, new: Headline) -> bool:
    if (old.status, old.model, old.networks) != ("ok", new.model, new.networks):
        return False
    if new.status != "ok" or name not in old.shown or name not in new.shown:
        return False
    (one, before), (two, after) = old.shown[name], new.shown[name]
    if rules.other_conditions(before, after) or one.about != two.about:
        return False
    if rules.other_task(before, after, name):
        return False
    if one.about == "speed":
        return one.reference == two.reference and not old.machine.difference(new.machine)
    if one.about in ("quality", "other"):
        is_same = one.reference == two.reference or not one.relative
        return is_same and not old.samples[before.stage].difference(new.samples[after.stage])
    return True
