"""Picks the layers to keep at a higher precision: the least time added for the error to be left."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.quantize.recipe import Override

Level = Literal["uint8", "16 bits", "float"]
LEVELS: dict[Level, dict[str, Any]] = {
    "uint8": {"weights": {"range": "full", "symmetric": False}},
    "16 bits": {"activations": {"bits": 16}},
    "float": {"activations": {"bits": "float"}},
}


class Precision(NamedTuple):
    layer: str
    level: Level

    @property
    def override(self) -> Override:
        return Override.of(self.layer, LEVELS[self.level])


Assignment = frozenset[Precision]


@dataclass(frozen=True, eq=False)
class Rounding:
    """It is gone once all its `holders` are float, and finer with any of its `refiners`."""

    noise: float
    finer_noise: float
    holders: frozenset[str]
    refiners: Assignment

    def noise_at(self, chosen: Collection[Precision]) -> float:
        if all((layer, "float") in chosen for layer in self.holders):
            return 0.0
        is_finer = any(it in chosen and (it.layer, "float") not in chosen for it in self.refiners)
        return self.finer_noise if is_finer else self.noise


class MixedPrecision:
    """`costs` holds every precision that is allowed. One of `weighted` always stays quantized."""

    def __init__(
        self,
        roundings: Sequence[Rounding],
        costs: Mapping[Precision, float],
        weighted: Collection[str],
    ) -> None:
        self._roundings, self.costs, self._weighted = roundings, costs, weighted
        self._affected: dict[str, list[Rounding]] = defaultdict(list)
        for rounding in roundings:
            for layer in _layers_of(rounding):
                self._affected[layer].append(rounding)
        # A quantizer between two layers only goes when both are float, so they move as one too.
        together = (frozenset(Precision(name, "float") for name in r.holders) for r in roundings)
        moves = dict.fromkeys([*(frozenset({item}) for item in costs), *together])
        self._moves = [move for move in moves if move and move <= costs.keys()]

    def without(self, banned: Collection[Precision]) -> MixedPrecision:
        costs = {item: cost for item, cost in self.costs.items() if item not in banned}
        return MixedPrecision(self._roundings, costs, self._weighted)

    def at_levels(self, levels: Collection[Level]) -> set[Precision]:
        return {item for item in self.costs if item.level in levels}

    def noise(self, chosen: Assignment) -> float:
        return sum(rounding.noise_at(chosen) for rounding in self._roundings)

    def cost(self, chosen: Assignment) -> float:
        return sum(self.costs[item] for item in sorted(_effective(chosen)))

    def assign(self, most_noise: float, most_cost: float = math.inf) -> Assignment:
        """A cheap way down to that noise, or else as far down as is allowed."""
        chosen: Assignment = frozenset()
        changes = {move: self._change(chosen, move) for move in self._moves}
        noise, room, finishes = self.noise(chosen), most_cost, []
        while noise > most_noise:
            quantized = {Precision(layer, "float") for layer in self._weighted} - chosen
            usable = {
                move: (saved, cost)
                for move, (saved, cost) in changes.items()
                if saved > 0 and cost <= room and not quantized <= move
            }
            if not usable:
                break
            # The best buy is not always the cheapest way to finish from here.
            if last := [move for move, (saved, _) in usable.items() if noise - saved <= most_noise]:
                finishes.append(chosen | min(last, key=lambda move: usable[move][1]))
            best = max(usable, key=lambda move: usable[move][0] / max(usable[move][1], 1e-9))
            chosen, noise, room = chosen | best, noise - usable[best][0], room - usable[best][1]
            near = self._neighbours(best)
            stale = (move for move in self._moves if any(item.layer in near for item in move))
            changes |= {move: self._change(chosen, move) for move in stale}
        pruned = (self._pruned(each, most_noise) for each in finishes)
        return min(pruned, key=self.cost, default=_effective(chosen))

    def _touched(self, move: Assignment) -> Collection[Rounding]:
        return dict.fromkeys(own for item in sorted(move) for own in self._affected[item.layer])

    def _neighbours(self, move: Assignment) -> set[str]:
        return {item.layer for item in move}.union(*map(_layers_of, self._touched(move)))

    def _change(self, chosen: Assignment, move: Assignment) -> tuple[float, float]:
        """The noise that a move saves, and what it costs."""
        near = (Precision(layer, level) for layer in self._neighbours(move) for level in LEVELS)
        before = frozenset(item for item in near if item in chosen)
        after = before | move
        saved = sum(own.noise_at(before) - own.noise_at(after) for own in self._touched(move))
        return saved, self.cost(after) - self.cost(before)

    def _pruned(self, chosen: Assignment, most_noise: float) -> Assignment:
        """A large late move can make earlier ones needless."""
        chosen = _effective(chosen)
        noise = self.noise(chosen)
        for item in sorted(chosen, key=lambda item: (-self.costs[item], item)):
            saved, _ = self._change(chosen - {item}, frozenset({item}))
            if noise + saved <= most_noise:
                chosen, noise = chosen - {item}, noise + saved
        return chosen


def _layers_of(rounding: Rounding) -> set[str]:
    return {*rounding.holders, *(item.layer for item in rounding.refiners)}


def _effective(chosen: Assignment) -> Assignment:
    return frozenset(
        it for it in chosen if it.level == "float" or (it.layer, "float") not in chosen
    )
