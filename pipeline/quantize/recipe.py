"""How to quantize a model, as the user writes it in YAML."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import Field

from pipeline.core.configs import Options


class Activations(Options):
    bits: Literal[8, 16, "float"] = Field(
        8, description="`float` leaves the layer unquantized, weights too"
    )
    symmetric: bool = Field(
        False, description="False: unsigned, with a zero point. True: signed, with zero point 0"
    )
    arithmetic: Literal["auto", "integer", "float"] = Field(
        "auto",
        description="`float` computes on floats from int8 weights. `auto` does so [where "
        "integers](recipes.md#integer-or-float-arithmetic) cost accuracy and gain little speed",
    )
    noise_for_time: float = Field(
        0.2,
        gt=0,
        description="What `auto` pays for speed: the noise, as a share of the outputs' energy, "
        "that is worth the float model's whole time. More is faster, and less is more accurate",
    )
    dynamic: bool = Field(
        False,
        description="Linears find the range of their input anew in each run. All else computes "
        "on floats",
    )
    calibration: Literal["gradient", "minmax", "percentile", "histogram"] = Field(
        "gradient",
        description="`gradient` picks the range that [moves the outputs least](recipes.md#ranges). "
        "`histogram` is torchao's search for less squared error in the tensor itself. All skip "
        "NaN and infinities",
    )
    percentile: float = Field(
        99.99,
        gt=50,
        le=100,
        description="That calibration clips exactly (100 − this)% of the values at each end",
    )
    equalize: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = Field(
        "auto",
        description="How far to [even out](recipes.md#equalisation) the channels that the layer "
        "reads, from 0 to 1. `auto` does it wherever that helps",
    )

    @property
    def strength(self) -> float:
        """Of the equalisation that is asked for outright."""
        return 0.0 if isinstance(self.equalize, str) else self.equalize

    @property
    def needs_gradients(self) -> bool:
        return self.equalize == "auto" or (self.calibration == "gradient" and not self.dynamic)

    @property
    def chooses_arithmetic(self) -> bool:
        """Signed and 16-bit activations are for other hardware than the table of costs knows."""
        return self.arithmetic == "auto" and self.bits == 8 and not self.symmetric


class Weights(Options):
    bits: Literal[4, 8] = Field(8, description="4: ±7, or 0 to 15 when asymmetric")
    block_size: Literal[16, 32, 64, 128, 256] | None = Field(
        None,
        description="Linears and embeddings get [a scale for each block](language-models.md) of "
        "this many inputs, and their activations stay float. Other layers then keep 8 bits",
    )
    scale_search: bool = Field(
        True,
        description="A 4-bit block gets the scale with the least error, weighted by the "
        "importance of each input. False: min-max",
    )
    range: Literal["auto", "reduced", "full"] = Field(
        "auto",
        description="At 8 bits. `reduced`: ±63, or 0 to 127 when asymmetric. `full`: ±127, or 0 "
        "to 255, which [can saturate](recipes.md#weight-range-and-saturation). `auto`: as much "
        "of that as cannot",
    )
    per_channel: bool = Field(
        True,
        description="One scale for each output channel. A grouped transposed conv always has "
        "one scale",
    )
    symmetric: bool = Field(
        True, description="True: int8, with zero point 0. False: uint8, with a zero point"
    )
    bias_correction: bool = Field(
        True,
        description="Take the mean error of the rounded weights [out of the "
        "bias](recipes.md#corrections)",
    )
    rounding: Literal["nearest", "compensated"] = Field(
        "compensated",
        description="`compensated` is GPTQ: later weights [make up for each "
        "error](recipes.md#corrections)",
    )

    def on_floats(self) -> Weights:
        """For a layer that computes on floats, where nothing can saturate."""
        return self.model_copy(update={"range": "full"} if self.range == "auto" else {})


class Override(Options):
    """Changes only the options that it sets, for layers whose `covers` match a glob."""

    match: str | list[str] = Field(min_length=1)
    activations: Activations = Activations()
    weights: Weights = Weights()

    @property
    def globs(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    def matches(self, covers: Sequence[str]) -> bool:
        return any(fnmatchcase(layer, glob) for layer in covers for glob in self.globs)

    @classmethod
    def of(cls, layers: str | Sequence[str], options: Mapping[str, Any]) -> Override:
        """For these very layers, whatever characters their names have."""
        names = [layers] if isinstance(layers, str) else layers
        globs = [re.sub(r"([*?\[])", r"[\1]", name) for name in names]
        return cls.model_validate({"match": globs if globs[1:] else globs[0], **options})

    def to_text(self) -> str:
        """On one line, as both YAML and the command line take it."""
        options = self.model_dump(exclude_unset=True, exclude={"match"})
        quoted = ", ".join("'" + glob.replace("'", "''") + "'" for glob in self.globs)
        quoted = quoted if isinstance(self.match, str) else f"[{quoted}]"
        return _inline({"match": quoted} | {n: _inline(o) for n, o in options.items()})


def _inline(values: Mapping[str, Any]) -> str:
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


class Accelerator(Options):
    """What a target asks of a plan, beyond the options of each layer."""

    name: str
    operators: list[str]  # without weights, that may compute on integers
    linear_weights: dict[Literal["symmetric", "per_channel"], bool] = Field(default_factory=dict)
    fixed_batch: bool = False
    scales_floats: bool = False  # equalisation may add a multiplication of floats
    float_results: bool = False  # a linear that ends the model does not round its output
    lacks: dict[str, list[Any]] = Field(default_factory=dict)  # not to be tried or advised


class Recipe(Options):
    activations: Activations = Activations()
    weights: Weights = Weights()
    overrides: list[Override] = Field(
        default_factory=list,
        description="Other options for [some layers](recipes.md#overrides). The last match wins",
    )
    algorithms: list[str | dict[str, Any]] = Field(
        default_factory=list,
        description="[Your own algorithms](recipes.md#your-own-algorithm), each a dotted path or "
        "a `_target_` mapping",
    )
    calibration_share: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Calibrate on only this share of the samples. They are chosen by content, "
        "so their order does not matter",
    )
    accelerator: Accelerator | None = Field(
        None, description="A `target` fills it in, so that the recipe alone rebuilds its model"
    )

    @property
    def has_blocks(self) -> bool:
        return any(it.block_size for it in (self.weights, *(own.weights for own in self.overrides)))

    def for_layer(self, covers: Sequence[str]) -> LayerRecipe:
        activations, weights, last = self.activations, self.weights, 0
        for number, override in enumerate(self.overrides, start=1):
            if override.matches(covers):
                changes = override.model_dump(exclude_unset=True)
                activations = activations.model_copy(update=changes.get("activations"))
                weights = weights.model_copy(update=changes.get("weights"))
                last = number
        if self.algorithms and activations.equalize == "auto":  # they see the tensors unscaled
            activations = activations.model_copy(update={"equalize": 0.0})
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
        unused = None if self.accelerator else {"accelerator"}
        return {**self.model_dump(exclude=unused), "overrides": overrides}
