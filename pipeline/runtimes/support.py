"""What a runtime runs in integers, and at what cost. `quantize` makes its plan from this.

The unit of cost is one multiply-accumulate of a dense float conv. Each runtime's table is the same
on every processor, so that a recipe always gives the same model. The costs only guide choices:
every reported speed is measured.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipeline.core.errors import InputError
from pipeline.models.layer_graph import Kind


class Cost(NamedTuple):
    in_float: float
    in_integers: float


class Unsupported(NamedTuple):
    """The values of a recipe's option that a runtime has no fast kernels for."""

    values: tuple[Any, ...]
    why: str  # why, and what to use instead


BLOCKS = Unsupported(
    (16, 32, 64, 128, 256),
    "weights in blocks, as used for language models, are written with onnxruntime's own operators. "
    "Use that runtime, or +experiment=quantize with recipe=default",
)


@dataclass(frozen=True)
class Support:
    runtime: str
    # The operators without weights that have an integer kernel, by their names in ONNX.
    operators: tuple[str, ...]
    # The layers whose integer kernel can write floats, so that their output need not be quantized.
    float_outputs: tuple[Kind, ...]
    # For each kind of product: the cost of a multiply-accumulate, and of writing a value.
    products: Mapping[str, tuple[Cost, Cost]]
    by_value: Mapping[str, Cost]  # the cost for each value, by operator
    conversion: float  # the cost of quantizing or dequantizing one value
    new_layout: float = 0  # added to that if only integer convs are channels-last
    channel_factor: float = 0  # the cost of scaling a value, if no weights can absorb the factor
    saturates: bool = True  # on x86 without VNNI, where two products are added in 16 bits
    # Whether a linear can write floats only if it is dynamically quantized.
    dynamic_linears: bool = False
    unpacks_weights: bool = True  # whether a float kernel can be given int8 weights
    keeps_reduced_axes: bool = False  # whether a reduction keeps its axes, to be dropped after it
    needs_onnxruntime_patterns: bool = False  # whether files are rewritten for its node fusions
    float_results: bool = False  # whether a linear that ends the model writes floats in any case
    scales_floats: bool = True  # whether equalisation may add a multiplication of floats
    # By the recipe's option, such as `weights.bits`.
    lacks: Mapping[str, Unsupported] = field(default_factory=dict)

    def for_recipe(self, recipe: Mapping[str, Any] | None) -> Support:
        """Narrowed to the recipe's accelerator, if any, on which every output is quantized."""
        if not (own := (recipe or {}).get("accelerator")):
            return self
        why = f"the recipe's `accelerator` limits it to the target {own['name']}"
        return replace(
            self,
            operators=tuple(own["operators"]),
            float_outputs=(),
            float_results=own["float_results"],
            scales_floats=own["scales_floats"],
            lacks={
                option: Unsupported(tuple(values), why) for option, values in own["lacks"].items()
            },
        )

    def runs(self, **groups: Mapping[str, Any]) -> bool:
        """Whether these `activations` and `weights` may be tried or advised."""
        return not self._lacking(groups)

    def require(self, recipe: Mapping[str, Any]) -> None:
        for part in (recipe, *recipe["overrides"]):
            for lacking in self._lacking(part):
                raise InputError(f"runtime={self.runtime} cannot run a recipe with {lacking}.")

    def _lacking(self, part: Mapping[str, Any]) -> list[str]:
        groups = "weights", "activations"
        given = {f"{it}.{key}": own for it in groups for key, own in part.get(it, {}).items()}
        return [
            f"{option}={str(given[option]).lower()}: {lack.why}"
            for option, lack in self.lacks.items()
            if given.get(option) in lack.values
        ]
