"""How the headline figures move from version to version, where versions can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.report.decisions.figures import in_leading_order
from pipeline.report.diff import rules
from pipeline.report.diff.changes import Move
from pipeline.report.formats import NOT_MEASURED, figure_text, label
from pipeline.report.index.headlines import SHOWN, Headline

_NAMES = {"sqnr_db": "output SQNR", "file_bytes": "on disk"}
_LOOK_BACK = 40  # versions
_WIDTH, _HEIGHT, _MARGIN = 150, 36, 4
# By unit, the least that a line's height stands for, so that noise does not look like a cliff.
_LEAST_SPAN = {"fraction": 0.02, "dB": 4.0, "count": 2.0}
_LEAST_RELATIVE_SPAN = {"×": 0.6, "ms": 0.6, "bytes": 0.1}

Version = tuple[str, Headline]


@dataclass(frozen=True)
class Line:
    """The versions that can be held against the newest, oldest first, as points of an SVG."""

    versions: list[str]
    values: list[str]
    points: list[tuple[float, float]]
    width: int = _WIDTH
    height: int = _HEIGHT


def figure_names(headlines: Iterable[Headline]) -> dict[str, str]:
    """The heading of each figure that any of them has. The newest one's score leads."""
    found = [it for own in [*headlines][::-1] for it, _ in reversed(own.shown.values())]
    others = dict.fromkeys(it.name for it in found if it.about != "quality")
    names = [*in_leading_order(it for it in found if it.about == "quality")]
    names += sorted(others, key=lambda it: SHOWN.index(it) if it in SHOWN else math.inf)
    return {name: _NAMES.get(name) or label(name) for name in names}


def text_of(name: str, headline: Headline) -> str:
    """With a star on a noisy timing."""
    if name not in headline.shown:
        return NOT_MEASURED
    it, _ = headline.shown[name]
    return figure_text(it.ranked, it.unit) + "*" * bool(it.noise)


def step(name: str, headline: Headline, earlier: Sequence[Version]) -> tuple[Move, str] | None:
    """From the latest of the earlier versions that can be compared, judged as `diff` would."""
    for version, old in reversed(earlier[-_LOOK_BACK:]):
        if _are_comparable(name, old, headline):
            moves = rules.moves(old.shown[name][1], headline.shown[name][1], rules.Circumstances())
            own = (it for it in moves if (it.figure, it.where) == (name, ""))
            return next(((it, version) for it in own), None)
    return None


def line(name: str, versions: Sequence[Version]) -> Line | None:
    """It ends at the last of the versions."""
    newest, latest = versions[-1]
    own = (
        (version, it) for version, it in versions[-_LOOK_BACK:] if _are_comparable(name, it, latest)
    )
    values = {
        version: value for version, it in own if (value := it.shown[name][0].value) is not None
    }
    if len(values) < 2 or newest not in values:
        return None
    low, high, unit = min(values.values()), max(values.values()), latest.shown[name][0].unit
    least = _LEAST_SPAN.get(unit) or _LEAST_RELATIVE_SPAN.get(unit, 0.02) * abs(high)
    span = max(high - low, least) or 1
    points = [
        (
            round(_MARGIN + (_WIDTH - 2 * _MARGIN) * number / (len(values) - 1), 1),
            round(_HEIGHT / 2 - (_HEIGHT - 2 * _MARGIN) * (value - (low + high) / 2) / span, 1),
        )
        for number, value in enumerate(values.values())
    ]
    return Line(list(values), [figure_text(it, unit) for it in values.values()], points)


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
