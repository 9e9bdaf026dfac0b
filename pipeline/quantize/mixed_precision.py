"""Chooses the 4-bit layers that get 8 bits, for the least predicted error within a size."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize

from pipeline.quantize.algorithms.block_weights import Rounding, roundings
from pipeline.quantize.blocks import matrix_of
from pipeline.quantize.plan import BlockLayer, make_plan
from pipeline.quantize.recipe import Override, Recipe
from pipeline.quantize.statistics import Statistics

# At 8 bits, zero points and GPTQ gain almost nothing, and larger blocks lose almost nothing.
_WIDE = {"bits": 8, "block_size": 64, "symmetric": True, "rounding": "nearest"}


@dataclass(frozen=True, eq=False)
class Choice:
    """One stored tensor in two formats: the recipe's, and 8 bits. The two may be the same."""

    narrow: BlockLayer
    wide: BlockLayer
    narrow_bytes: int
    wide_bytes: int
    parameters: int

    @property
    def names(self) -> list[str]:
        """The names of the layers that share the tensor, starting with the one it is quantized
        for."""
        return list(dict.fromkeys(op.covers[0] for op in reversed(self.narrow.ops)))


class Mixer:
    """Sizes here count only the blockwise tensors. A layer whose bits an override sets keeps
    them."""

    def __init__(self, statistics: Statistics, recipe: Recipe) -> None:
        self._statistics, self._recipe, sim = statistics, recipe, statistics.sim
        narrow = make_plan(sim, recipe).blocks
        pins = [it for it in recipe.overrides if "bits" in it.weights.model_fields_set]
        free = [
            op.covers[0]
            for layer in narrow
            if layer.scheme.bits < 8
            and not any(pin.matches(it.covers) for pin in pins for it in layer.ops)
            for op in layer.ops
        ]
        self.choices = []
        for layers in zip(narrow, make_plan(sim, self._widened(free)).blocks, strict=True):
            matrix = matrix_of(sim, layers[0].ops[0])
            first, second = (it.scheme.stored_bytes(*matrix.shape) for it in layers)
            self.choices.append(Choice(*layers, first, second, matrix.numel()))
        self._free = [it for it in self.choices if it.wide != it.narrow]

    @cached_property
    def roundings(self) -> dict[BlockLayer, Rounding]:
        layers = [layer for it in self.choices for layer in (it.narrow, it.wide)]
        return dict(zip(layers, roundings(self._statistics, layers), strict=True))

    def stored_bytes(self, wide: Collection[Choice]) -> int:
        return sum(it.narrow_bytes for it in self.choices) + self.added_bytes(wide)

    def added_bytes(self, wide: Collection[Choice]) -> int:
        return sum(it.wide_bytes - it.narrow_bytes for it in wide)

    def error(self, wide: Collection[Choice]) -> float:
        """The predicted error, summed over the layers."""
        layers = (it.wide if it in wide else it.narrow for it in self.choices)
        return sum(self.roundings[layer].error for layer in layers)

    def best_within(self, stored_bytes: float) -> list[Choice]:
        """The tensors that get 8 bits, by solving a knapsack problem. None do if gradients are
        missing."""
        free, rounded = self._free, self.roundings
        gains = np.array([rounded[it.narrow].error - rounded[it.wide].error for it in free])
        room = stored_bytes - self.stored_bytes(())
        if room <= 0 or self._statistics.underivable or not (gains > 0).any():
            return []
        costs = np.array([it.wide_bytes - it.narrow_bytes for it in free])
        found = optimize.milp(
            -gains / gains.max() * 1e3,  # scaled to suit the solver's tolerances
            constraints=optimize.LinearConstraint(costs, ub=room),
            integrality=np.ones(len(free)),
            bounds=optimize.Bounds(0, 1),
        )
        return [it for it, is_taken in zip(free, found.x > 0.5, strict=True) if is_taken]

    def recipe(self, wide: Sequence[Choice]) -> Recipe:
        """A recipe that pins every layer's bits, so it rebuilds this model whatever `max_size_mb`
        is."""
        recipe = self._widened([name for it in wide for name in it.names])
        pin = Override.model_validate({"match": "*", "weights": {"bits": recipe.weights.bits}})
        return recipe.model_copy(update={"overrides": [pin] * bool(self._free) + recipe.overrides})

    def widened_by(self, recipe: Recipe) -> list[Choice]:
        layers = set(make_plan(self._statistics.sim, recipe).blocks)
        return [it for it in self._free if it.wide in layers]

    def _widened(self, names: Sequence[str]) -> Recipe:
        return self._recipe.with_overrides(
            [Override.of(names, {"weights": _WIDE})] if names else []
        )
