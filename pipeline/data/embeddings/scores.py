"""The labels of text pairs for an embedding model: a similarity score for each pair."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.core.errors import InputError, clipped
from pipeline.data.labels.classes import label_values
from pipeline.data.labels.coding import Labels
from pipeline.data.numbers import MISSING, read_numbers


@dataclass(frozen=True)
class PairScore:
    """A pair's similarity score. Both of its texts carry it."""

    score: float | None  # None: it is skipped


class PairScores(Labels):
    """The scores of pairs. Only their order counts, so they may be fractions or negative."""

    def of(self, code: int | None) -> PairScore | None:
        return None if code is None or self._are_dropped else PairScore(self._scores[code])

    def _settle_names(self) -> list[str]:
        places = self._places
        if self._reading.classes is None:
            scores = self._as_numbers(places)
        else:
            positions = label_values(places, self._reading, None)[0]
            scores = {name: it for name, it in positions.items() if it >= 0}
        if not scores:
            raise InputError(
                f"{next(iter(places.values()))} has no score, and neither has any other pair"
            )
        self._scores = [scores.get(name) for name in self._codes]
        blank = [name for name in places if name not in scores]
        return (
            [f"{blank} are skipped as having no score, as in {places[blank[0]]}"] if blank else []
        )

    def _as_numbers(self, places: Mapping[str, str]) -> dict[str, float]:
        ignored, numbers, scores = self._reading.ignore_label, read_numbers(places), {}
        for name, number in numbers.items():
            if name.casefold() in MISSING or (ignored is not None and ignored in (name, number)):
                continue
            if number is None:
                raise InputError(
                    f"{places[name]}: the score '{clipped(name)}' is not a number. Correct it, or "
                    "skip it with data.ignore_label. For names, list them from the least similar "
                    "to the most: data.classes=[FIRST,SECOND,...]."
                )
            scores[name] = number
        values = set(scores.values())
        if values == {-1, 0, 1}:
            raise InputError(
                "the scores are -1, 0 and 1. If -1 is the least similar, set "
                "data.classes=[-1,0,1]. If it marks pairs with no score, set data.ignore_label=-1."
            )
        # A single negative integer marks pairs without a score, unless the scale is symmetric about
        # 0.
        lowest, *rest = sorted(values) or [0.0]
        if lowest < 0 and lowest.is_integer() and min(rest, default=0) >= 0:
            is_mark = -lowest != max(rest, default=0)
            return {name: it for name, it in scores.items() if it >= 0 or not is_mark}
        return scores
