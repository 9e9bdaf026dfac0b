"""How to quantize a model, as the user writes it in YAML."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import Field

from pipeline.configs import Options


class Activations(Options):
    bits: Literal[8, 16, "float"] = 8  # "float" leaves the whole layer unquantized
    symmetric: bool = False
    calibration: Literal["minmax", "percentile", "histogram"] = "minmax"
    percentile: float = Field(99.99, gt=50, le=100)
    equalize: float = Field(0.0, ge=0, le=1)  # how far to even out the channels that a layer reads


class Weights(Options):
    # x86 without VNNI adds two uint8 × int8 products in 16 bits. 2 × 255 × 63 fits; ±127 does not.
    range: Literal["reduced", "full"] = "reduced"
    per_channel: bool = True
    symmetric: bool = True
    # Off here and on in the default recipe, so that a stored recipe without it keeps its meaning.
    bias_correction: bool = False
    rounding: Literal["nearest", "compensated"] = "nearest"


class Override(Options):
    """Changes only the options that it sets, for layers whose `covers` match the glob."""

    match: str = Field(min_length=1)
    activations: Activations = Activations()
    weights: Weights = Weights()

    def matches(self, covers: Sequence[str]) -> bool:
        return any(fnmatchcase(layer, self.match) for layer in covers)

    @classmethod
    def of(cls, layer: str, options: Mapping[str, Any]) -> Override:
        """For one layer, whatever characters its name has."""
        return cls.model_validate({"match": re.sub(r"([*?\[])", r"[\1]", layer), **options})

    def to_text(self) -> str:
        """On one line, as both YAML and the command line take it."""
        options = self.model_dump(exclude_unset=True, exclude={"match"})
        quoted = "'" + self.match.replace("'", "''") + "'"
        return _flow_mapping({"match": quoted} | {n: _flow_mapping(o) for n, o in options.items()})


def _flow_mapping(values: Mapping[str, Any]) -> str:
    shown = {key: str(v).lower() if isinstance(v, bool) else v for key, v in values.items()}
    return "{" + ", ".join(f"{key}: {value}" for key, value in shown.items()) + "}"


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
    calibration_share: float = Field(1.0, gt=0, le=1)  # of the data that it is given

    def for_layer(self, covers: Sequence[str]) -> LayerRecipe:
        activations, weights, last = self.activations, self.weights, 0
        for number, override in enumerate(self.overrides, start=1):
            if override.matches(covers):
                changes = override.model_dump(exclude_unset=True)
                activations = activations.model_copy(update=changes.get("activations"))
                weights = weights.model_copy(update=changes.get("weights"))
                last = number
        return LayerRecipe(activations, weights, last)

    def edited(self, **groups: Mapping[str, Any]) -> Recipe:
        """With some options of `activations` or `weights` set for all layers."""
        changed = {name: getattr(self, name).model_copy(update=own) for name, own in groups.items()}
        return self.model_copy(update=changed)

    def with_overrides(self, overrides: Sequence[Override]) -> Recipe:
        return self.model_copy(update={"overrides": [*self.overrides, *overrides]})

    def to_mapping(self) -> dict[str, object]:
        """Plain values that parse back to this recipe."""
        overrides = [override.model_dump(exclude_unset=True) for override in self.overrides]
        return {**self.model_dump(), "overrides": overrides}
