"""How to quantize a model, as the user writes it in YAML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field

from pipeline.configs import Options


class Activations(Options):
    bits: Literal[8, 16, "float"] = 8  # "float" leaves the whole layer unquantized
    symmetric: bool = False
    calibration: Literal["minmax", "percentile", "histogram"] = "minmax"
    percentile: float = Field(99.99, gt=50, le=100)


class Weights(Options):
    # x86 without VNNI adds two uint8 × int8 products in 16 bits. 2 × 255 × 63 fits; ±127 does not.
    range: Literal["reduced", "full"] = "reduced"
    per_channel: bool = True
    symmetric: bool = True


class Override(Options):
    """Changes only the options that it sets, for layers whose `covers` match the glob."""

    match: str = Field(min_length=1)
    activations: Activations = Activations()
    weights: Weights = Weights()

    def matches(self, covers: Sequence[str]) -> bool:
        return any(fnmatchcase(layer, self.match) for layer in covers)


@dataclass(frozen=True)
class LayerRecipe:
    activations: Activations
    weights: Weights
    last_override: int  # 0 when none matched

    @property
    def is_float(self) -> bool:
        return self.activations.bits == "float"


class Recipe(Options):
    activations: Activations = Activations()
    weights: Weights = Weights()
    overrides: list[Override] = Field(default_factory=list)

    def for_layer(self, covers: Sequence[str]) -> LayerRecipe:
        activations, weights, last = self.activations, self.weights, 0
        for number, override in enumerate(self.overrides, start=1):
            if override.matches(covers):
                changes = override.model_dump(exclude_unset=True)
                activations = activations.model_copy(update=changes.get("activations"))
                weights = weights.model_copy(update=changes.get("weights"))
                last = number
        return LayerRecipe(activations, weights, last)

    def to_mapping(self) -> dict[str, object]:
        """Plain values that parse back to this recipe."""
        overrides = [override.model_dump(exclude_unset=True) for override in self.overrides]
        return {**self.model_dump(), "overrides": overrides}
