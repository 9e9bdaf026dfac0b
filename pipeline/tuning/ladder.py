"""Picks the fewest and cheapest layers to raise, for any error that is to be left."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.quantize.recipe import Override

Level = Literal["uint8", "16 bits", "float"]
OPTIONS: dict[Level, dict[str, Any]] = {
    "uint8": {"weights": {"range": "full", "symmetric": False}},
    "16 bits": {"activations": {"bits": 16}},
    "float": {"activations": {"bits": "float"}},
}


class Raise(NamedTuple):
    layer: str
    level: Level

    @property
    def override(self) -> Override:
        return Override.of(self.layer, OPTIONS[self.level])


Rung = frozenset[Raise]


@dataclass(frozen=True, eq=False)
class Source:
    """A rounding that adds noise. It is gone once all its `holders` are float, and finer once any
    of `refiners` is raised."""

    noise: float
    finer_noise: float
    holders: frozenset[str]
    refiners: frozenset[Raise]

    def noise_at(self, rung: Collection[Raise]) -> float:
        if all(Raise(layer, "float") in rung for layer in self.holders):
            return 0.0
        is_finer = any(r in rung and Raise(r.layer, "float") not in rung for r in self.refiners)
        return self.finer_noise if is_finer else self.noise


class Ladder:
    """`costs` holds every raise that is allowed. One of `weighted` always stays quantized."""

    def __init__(
        self, sources: Sequence[Source], costs: Mapping[Raise, float], weighted: Collection[str]
    ) -> None:
        self._sources, self._costs, self._weighted = sources, costs, weighted
        self._affected: dict[str, list[Source]] = defaultdict(list)
        for source in sources:
            for layer in {*source.holders, *(item.layer for item in source.refiners)}:
                self._affected[layer].append(source)
        # A quantizer between two layers only goes when both are float, so they move as one too.
        together = (frozenset(Raise(name, "float") for name in s.holders) for s in sources)
        moves = [*(frozenset({item}) for item in costs), *together]
        self._moves = [move for move in dict.fromkeys(moves) if move and move <= costs.keys()]

    def without(self, banned: Collection[Raise]) -> Ladder:
        costs = {item: cost for item, cost in self._costs.items() if item not in banned}
        return Ladder(self._sources, costs, self._weighted)

    def at_levels(self, levels: Collection[Level]) -> list[Raise]:
        return [item for item in self._costs if item.level in levels]

    def noise(self, rung: Rung) -> float:
        return sum(source.noise_at(rung) for source in self._sources)

    def cost(self, rung: Rung) -> float:
        return sum(self._costs[item] for item in sorted(_effective(rung)))

    def rung(self, most_noise: float, most_cost: float = math.inf) -> Rung:
        """A cheap way down to that noise, or else as far down as is allowed."""
        rung: Rung = frozenset()
        finishes = []
        while (noise := self.noise(rung)) > most_noise:
            room = most_cost - self.cost(rung)
            steps = [(move, *self._change(rung, move)) for move in self._moves if not move <= rung]
            steps = [s for s in steps if s[1] > 0 and s[2] <= room and self._is_allowed(rung, s[0])]
            if not steps:
                break
            # The best buy is not always the cheapest way to finish from here.
            if last := [step for step in steps if noise - step[1] <= most_noise]:
                finishes.append(rung | min(last, key=lambda step: step[2])[0])
            rung |= max(steps, key=lambda step: step[1] / max(step[2], 1e-9))[0]
        if not finishes:
            return _effective(rung)
        return min((self._pruned(each, most_noise) for each in finishes), key=self.cost)

    def _change(self, rung: Rung, move: Rung) -> tuple[float, float]:
        """The noise that a move saves, and what it costs."""
        layers = sorted({item.layer for item in move})
        sources = dict.fromkeys(source for layer in layers for source in self._affected[layer])
        near = {r for s in sources for r in (*s.refiners, *(Raise(n, "float") for n in s.holders))}
        before = frozenset(item for item in near if item in rung)
        after = before | move
        saved = sum(source.noise_at(before) - source.noise_at(after) for source in sources)
        return saved, self.cost(after) - self.cost(before)

    def _is_allowed(self, rung: Rung, move: Rung) -> bool:
        floats = (Raise(layer, "float") for layer in self._weighted)
        return any(item not in rung and item not in move for item in floats)

    def _pruned(self, rung: Rung, most_noise: float) -> Rung:
        """A large late move can make earlier ones needless."""
        rung = _effective(rung)
        noise = self.noise(rung)
        for item in sorted(rung, key=lambda item: (-self._costs[item], item)):
            saved, _ = self._change(rung - {item}, frozenset({item}))
            if noise + saved <= most_noise:
                rung, noise = rung - {item}, noise + saved
        return rung


def _effective(rung: Rung) -> Rung:
    return frozenset(r for r in rung if r.level == "float" or Raise(r.layer, "float") not in rung)
