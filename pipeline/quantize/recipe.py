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
        8,
        description="`float` leaves the layer unquantized, weights too. onnxruntime has no "
        "integer kernels for 16 bits",
    )
    symmetric: bool = Field(
        False, description="False: unsigned, with a zero point. True: signed, with zero point 0"
    )
    arithmetic: Literal["auto", "integer", "float"] = Field(
        "auto",
        description="`float` stores int8 weights but computes in float. `auto` does that where "
        "integers cost accuracy and gain little speed, by a fixed table of kernel costs, and "
        "leaves the most sensitive weights in float. With 16-bit or symmetric activations, "
        "`auto` means `integer`",
    )
    noise_for_time: float = Field(
        0.2,
        gt=0,
        description="How much accuracy `arithmetic: auto` trades for speed: the output error, "
        "as a share of the outputs' variance, that is worth the float model's whole run time. "
        "Higher is faster, and lower is more accurate",
    )
    dynamic: bool = Field(
        False,
        description="Linear layers measure their input's range at run time. All other layers "
        "compute in float",
    )
    calibration: Literal["gradient", "minmax", "percentile", "histogram"] = Field(
        "gradient",
        description="`gradient` picks the range that changes the model's outputs least, so it "
        "may clip on purpose. `histogram` is torchao's search for the least squared error in the "
        "tensor itself. All methods ignore NaN and infinity",
    )
    percentile: float = Field(
        99.99,
        gt=50,
        le=100,
        description="Percentile calibration clips (100 − this)% of the values at each end",
    )
    equalize: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = Field(
        "auto",
        description="Scales the channels of a layer's input to similar sizes, and its weights "
        "the opposite way. 1 gives all channels the same peak, and 0.5 splits the difference "
        "with the weights, as SmoothQuant does. A number has no effect after a quantized add or "
        "ReLU6, or on shared weights. `auto` equalises only where that helps, and also works "
        "through adds",
    )

    @property
    def strength(self) -> float:
        """The equalisation strength that the recipe sets explicitly. 0 for `auto`."""
        return 0.0 if isinstance(self.equalize, str) else self.equalize

    @property
    def needs_gradients(self) -> bool:
        return self.equalize == "auto" or (self.calibration == "gradient" and not self.dynamic)

    @property
    def chooses_arithmetic(self) -> bool:
        """Whether `auto` applies. The table of kernel costs covers only unsigned 8-bit
        activations."""
        return self.arithmetic == "auto" and self.bits == 8 and not self.symmetric


class Weights(Options):
    bits: Literal[4, 8] = Field(8, description="4: ±7, or 0 to 15 when asymmetric")
    block_size: Literal[16, 32, 64, 128, 256] | None = Field(
        None,
        description="Linear layers and embeddings get [a scale for each "
        "block](language-models.md#methods) of this many weights, and float activations. Other "
        "layers keep 8 bits, as does a layer whose input size is not a multiple of 16",
    )
    scale_search: bool = Field(
        True,
        description="Each 4-bit block gets the scale with the least error, weighted by the "
        "importance of each input. False: min-max",
    )
    range: Literal["auto", "reduced", "full"] = Field(
        "auto",
        description="For 8-bit weights. `reduced`: ±63, or 0 to 127 when asymmetric. `full`: "
        "±127, or 0 to 255, which [can saturate](quantize.md#weight-range-and-saturation) when "
        "symmetric. `auto`: the widest range that cannot saturate",
    )
    per_channel: bool = Field(
        True,
        description="One scale for each output channel. A grouped transposed conv always has "
        "one scale",
    )
    symmetric: bool = Field(
        True,
        description="True: int8, with zero point 0. False: uint8, with a zero point, which "
        "runs on slower kernels",
    )
    bias_correction: bool = Field(
        True,
        description="Subtract the mean error of the quantized weights from the bias. Layers "
        "without a bias, and transposed convs, are left as they are",
    )
    rounding: Literal["nearest", "compensated"] = Field(
        "compensated",
        description="`compensated` is GPTQ, which adjusts the remaining weights to make up for "
        "each rounding error. A layer keeps it only if it beats `nearest` on held-out "
        "calibration samples. Shared weights always get `nearest`",
    )

    def on_floats(self) -> Weights:
        """The options for a layer that computes in float, where no kernel can saturate."""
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
        """An override for exactly these layers, with glob characters in their names escaped."""
        names = [layers] if isinstance(layers, str) else layers
        globs = [re.sub(r"([*?\[])", r"[\1]", name) for name in names]
        return cls.model_validate({"match": globs if globs[1:] else globs[0], **options})

    def to_text(self) -> str:
        """The override on one line, valid both in YAML and on the command line."""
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
    """A target's constraints on the plan, beyond the options of each layer."""

    name: str
    operators: list[str]  # the operators without weights that may compute in integers
    linear_weights: dict[Literal["symmetric", "per_channel"], bool] = Field(default_factory=dict)
    fixed_batch: bool = False
    scales_floats: bool = False  # whether equalisation may add a float multiplication
    float_results: bool = False  # a final linear layer does not quantize its output
    # Option values never to try or advise.
    lacks: dict[str, list[Any]] = Field(default_factory=dict)


class Recipe(Options):
    """The defaults are those of the recipe `default`. See [Quantize](quantize.md).

    - The steps run in this order: the choice of arithmetic, equalisation, activation ranges, weight
      ranges, your algorithms, GPTQ and bias correction. Each choice is fitted on some of the
      calibration samples, and kept only if it helps on the others. Labels are not used.
    - OpenVINO refuses dynamic quantization, blocks, 16-bit activations and asymmetric weights.
      ExecuTorch refuses float arithmetic, blocks, 16-bit activations, and 4-bit or asymmetric
      weights.
    """

    activations: Activations = Activations()
    weights: Weights = Weights()
    overrides: list[Override] = Field(
        default_factory=list,
        description="Other options for [some layers](quantize.md#overrides). The last match wins",
    )
    algorithms: list[str | dict[str, Any]] = Field(
        default_factory=list,
        description="[Your own algorithms](extending.md#your-own-algorithm), each a dotted path "
        "or a `_target_` mapping. An algorithm may set `qparams` in `encodings.activations` and "
        "`encodings.layers`, and `rounded` in the latter. It must replace tensors and never edit "
        "them, and before its first `yield` it may only request statistics. Blockwise weights "
        "are not included. With any algorithm, `equalize: auto` means 0 and the stage is not "
        "cached. `sensitivity` never runs them",
    )
    calibration_share: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Calibrate on only this share of the samples. They are chosen by content, "
        "so their order does not matter",
    )
    accelerator: Accelerator | None = Field(
        None,
        description="Filled in from the `target`, so that the recipe alone can rebuild the model",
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
        # A user's algorithms must see unscaled tensors.
        if self.algorithms and activations.equalize == "auto":
            activations = activations.model_copy(update={"equalize": 0.0})
        return LayerRecipe(activations, weights, last)

    def edited(self, **groups: Mapping[str, Any]) -> Recipe:
        """A copy with some options of `activations` or `weights` set for all layers."""
        changed = {name: getattr(self, name).model_copy(update=own) for name, own in groups.items()}
        return self.model_copy(update=changed)

    def with_overrides(self, overrides: Sequence[Override]) -> Recipe:
        return self.model_copy(update={"overrides": [*self.overrides, *overrides]})

    def to_mapping(self) -> dict[str, object]:
        """Plain values that parse back to this recipe."""
        overrides = [override.model_dump(exclude_unset=True) for override in self.overrides]
        unused = None if self.accelerator else {"accelerator"}
        return {**self.model_dump(exclude=unused), "overrides": overrides}
