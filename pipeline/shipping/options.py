"""The options that say how to quantize, for stages and Python alike. They load without torch."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any, Literal, cast

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator

from pipeline.analysis.placement.target import Target, load_target
from pipeline.core import configs, plugins
from pipeline.core.configs import Options
from pipeline.core.errors import InputError
from pipeline.quantize.recipe import Recipe
from pipeline.runtimes.onnxruntime.support import SUPPORT
from pipeline.tasks.options import TaskOption

CALIBRATION_SIZE = 64
# The option values that any integer-only accelerator allows.
_IN_INTEGERS: dict[str, dict[str, list[Any]]] = {
    "activations": {"arithmetic": ["integer"], "bits": [8, 16], "dynamic": [False]},
    "weights": {"block_size": [None]},
}
# The values that `tune` tries and the analyses advise.
_REMEDIES: dict[tuple[str, str], list[Any]] = {
    ("activations", "arithmetic"): ["integer", "float"],
    ("activations", "bits"): [16, "float"],
    ("activations", "dynamic"): [True],
    ("weights", "symmetric"): [False],
}


def with_entries(keywords: dict[str, Any]) -> dict[str, Any]:
    """Loads the recipe and the target, which a Python caller may give as a name or a path."""
    if isinstance(recipe := keywords.get("recipe"), str | os.PathLike):
        keywords["recipe"] = configs.read_entry("recipe", os.fspath(recipe))
    if keywords.get("target") is not None:
        keywords["target"] = load_target(keywords["target"])
    return keywords


def recipe_for(recipe: Recipe, target: Target | None) -> Recipe:
    """The recipe within a target's limits. Default values are changed to fit, and a value that the
    user chose is refused if it does not."""
    if target is None or target.example:
        return recipe
    stated, plain = target.quantization, cast(dict, recipe.to_mapping())
    lacks = {}
    for group, implied in _IN_INTEGERS.items():
        own, defaults = getattr(recipe, group), getattr(Recipe(), group).model_dump()
        # The built-in recipes list every option, so in them a default value is not the user's
        # choice.
        chosen = own.model_fields_set if own.model_fields_set < set(defaults) else ()
        limits = (implied if target.computes_in_integers else {}) | getattr(stated, group)
        for option, allowed in limits.items():
            if others := [it for it in _REMEDIES.get((group, option), ()) if it not in allowed]:
                lacks[f"{group}.{option}"] = others
            for part in (it.get(group, {}) for it in (plain, *plain["overrides"])):
                if (value := part.get(option, allowed[0])) in allowed:
                    continue
                is_default = part is plain[group] and value == defaults[option]
                if value != "auto" and (option in chosen or not is_default):
                    raise InputError(
                        f"target {target.name} takes only {json.dumps(allowed)} for {group}."
                        f"{option}, and the recipe has {json.dumps(value)}. Change the recipe, or "
                        "set this stage's `target` to `example`, which has no limits."
                    )
                part[option] = allowed[0]
    # A product of two activations has no output quantizer, so a provider finds no QDQ group there.
    operators = [it for it in SUPPORT.operators if it != "MatMul" or not target.is_provider]
    plain["accelerator"] = {
        "name": target.name,
        "operators": operators if stated.operators is None else stated.operators,
        "linear_weights": stated.linear_weights,
        "fixed_batch": target.is_provider and not target.takes_open_axes,
        "float_results": "Gemm" in target.int32_outputs,
        "scales_floats": not target.computes_in_integers,
        "lacks": lacks,
    }
    return Recipe.model_validate(plain)


MaxSize = Annotated[
    PositiveFloat | Literal["auto"] | None,
    Field(
        description="For 4-bit blockwise weights: the file's size, in 10⁶ bytes. The room is "
        "[spent on 8-bit layers](language-models.md#the-best-mix-for-a-size). `auto`: a third "
        "more than the smallest file. Null: the recipe as it is"
    ),
]


class RecipeOptions(Options):
    target: Target | None = Field(
        None,
        description="The [accelerator](runtimes.md) whose limits the recipe must keep within. "
        "With none chosen, it is the `target` of the first `deploy_device` stage that places "
        "this model. `example` has no limits",
    )
    # Declared after `target`, which its validator reads.
    recipe: Recipe = Field(
        default_factory=Recipe,
        validate_default=True,
        description="How to quantize: see [Recipe](#recipe)",
    )
    task: TaskOption = "auto"

    @field_validator("recipe")
    @classmethod
    def _settled(cls, recipe: Recipe, info: ValidationInfo) -> Recipe:
        # Checked here, since a stored Recipe must load without them.
        for algorithm in recipe.algorithms:
            plugins.require_module(algorithm)
        return recipe_for(recipe, info.data.get("target"))
