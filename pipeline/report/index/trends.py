"""How the headline figures move from version to version, where versions can be compared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.report.diff.changes import Move, Tolerances, higher_is_better
from pipeline.report.diff.figures import bytes_move, partitions_move
from pipeline.report.diff.timings import Circumstances, other_conditions, speedup_move
from pipeline.report.diff.wording import value_text
from pipeline.report.index.headlines import Headline

FIGURES = {
    "accuracy": "accuracy",
    "agreement": "agreement",
    "sqnr_db": "output SQNR",
    "speedup": "speed-up",
    "file_bytes": "on disk",
    "size_bytes": "tensors",
    "partitions": "partitions",
}
_LOOK_BACK = 40  # versions
_WIDTH, _HEIGHT, _MARGIN = 150, 36, 4
# The least that a line's height stands for, so that noise does not look like a cliff.
_LEAST_SPAN = {"accuracy": 0.02, "agreement": 0.02, "sqnr_db": 4.0, "partitions": 2.0}
_LEAST_RELATIVE_SPAN = {"speedup": 0.6, "size_bytes": 0.1, "file_bytes": 0.1}

Version = tuple[str, Headline]


@dataclass(frozen=True)
class Step:
    move: Move
    since: str  # the version that it is held against


@dataclass(frozen=True)
class Line:
    """The versions that can be held against the newest, oldest first, as points of an SVG."""

    versions: list[str]
    values: list[float]
    points: list[tuple[float, float]]
    width: int = _WIDTH
    height: int = _HEIGHT


def value_of(figure: str, headline: Headline) -> float | None:
    quality = headline.quality
    if figure == "accuracy":
        return quality.accuracy if quality else None
    if figure in ("agreement", "sqnr_db"):
        if quality is None or quality.is_reference:
            return None
        return quality.agreement if figure == "agreement" else quality.ranked_sqnr_db
    if figure == "speedup":
        return headline.timing.speedup if headline.timing else None
    if figure == "partitions":
        return headline.placement.partitions if headline.placement else None
    return getattr(headline, figure)


def text_of(figure: str, headline: Headline) -> str:
    """With a star on a noisy speed-up."""
    value, timing = value_of(figure, headline), headline.timing
    is_noisy = figure == "speedup" and value and timing and timing.speedup_noise
    return value_text(figure, value) + "*" * bool(is_noisy)


def step(figure: str, headline: Headline, earlier: Sequence[Version]) -> Step | None:
    """From the latest of the earlier versions that can be compared, judged as `diff` would."""
    for name, old in reversed(earlier[-_LOOK_BACK:]):
        if _are_comparable(figure, old, headline):
            return Step(_move(figure, old, headline), name)
    return None


def line(figure: str, versions: Sequence[Version]) -> Line | None:
    """It ends at the last of the versions."""
    values = {
        name: value
        for name, own in versions[-_LOOK_BACK:]
        if _are_comparable(figure, own, versions[-1][1])
        and (value := value_of(figure, own)) is not None
        and math.isfinite(value)
    }
    if len(values) < 2 or versions[-1][0] not in values:
        return None
    low, high = min(values.values()), max(values.values())
    span = max(high - low, _LEAST_SPAN.get(figure) or _LEAST_RELATIVE_SPAN[figure] * high) or 1
    points = [
        (
            round(_MARGIN + (_WIDTH - 2 * _MARGIN) * number / (len(values) - 1), 1),
            round(_HEIGHT / 2 - (_HEIGHT - 2 * _MARGIN) * (value - (low + high) / 2) / span, 1),
        )
        for number, value in enumerate(values.values())
    ]
    return Line(list(values), list(values.values()), points)


def _are_comparable(figure: str, old: Headline, new: Headline) -> bool:
    if (old.status, new.status) != ("ok", "ok") or (old.model, old.networks) != (
        new.model,
        new.networks,
    ):
        return False
    if value_of(figure, old) is None or value_of(figure, new) is None:
        return False
    if figure == "speedup" and old.timing and new.timing:
        differs = other_conditions(old.timing, new.timing) or old.machine.difference(new.machine)
        return not differs and old.timing.reference == new.timing.reference
    if figure == "partitions" and old.placement and new.placement:
        return old.placement.target == new.placement.target
    if not figure.endswith("_bytes") and old.quality and new.quality:
        one, two = ((own.reference, own.output) for own in (old.quality, new.quality))
        return one == two and not old.samples.difference(new.samples)
    return True


def _move(figure: str, old: Headline, new: Headline) -> Move:
    if figure == "speedup" and old.timing and new.timing:
        # The index does not look for a cause, without which a noisy timing shows nothing.
        around = Circumstances(has_cause=False)
        return speedup_move(old.timing, new.timing, Tolerances.speedup, around)
    if figure == "partitions" and old.placement and new.placement:
        return partitions_move(old.placement, new.placement)
    if figure.endswith("_bytes"):
        return bytes_move(figure, getattr(old, figure), getattr(new, figure))
    values = value_of(figure, old), value_of(figure, new)
    return higher_is_better(figure, *values, getattr(Tolerances, figure))
