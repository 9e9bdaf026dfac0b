"""The options that say how to quantize, for stages and Python alike. They load without torch."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator

from pipeline.analysis.placement.target import Target, load_target
from pipeline.core import configs, plugins
from pipeline.core.configs import Options
from pipeline.quantize.recipe import Recipe
from pipeline.tasks.options import TaskOption

CALIBRATION_SIZE = 64


def with_entries(keywords: dict[str, Any]) -> dict[str, Any]:
    """In Python, a recipe or a target may be a name or a path."""
    if isinstance(recipe := keywords.get("recipe"), str | os.PathLike):
        keywords["recipe"] = configs.read_entry("recipe", os.fspath(recipe))
    if keywords.get("target") is not None:
        keywords["target"] = load_target(keywords["target"])
    return keywords


def recipe_for(recipe: Recipe, target: Target | None) -> Recipe:
    """On an accelerator that has only integers, a layer with float arithmetic would leave it."""
    if target is None or target.example or not target.computes_in_integers:
        return recipe
    plain: dict = recipe.to_mapping()
    for part in (plain, *plain["overrides"]):
        if part.get("activations", {}).get("arithmetic") == "auto":
            part["activations"]["arithmetic"] = "integer"
    return Recipe.model_validate(plain)


MaxSize = Annotated[
    PositiveFloat | Literal["auto"] | None,
    Field(
        description="With 4-bit blocks: the size on disk to [spend on 8-bit "
        "layers](language-models.md), in 10⁶ bytes. `auto`: a third more than the smallest file"
    ),
]


class RecipeOptions(Options):
    target: Target | None = Field(
        None,
        description="On an [accelerator](targets.md) that computes only in integers, "
        "`arithmetic: auto` becomes `integer`",
    )
    # After `target`, which its check reads.
    recipe: Recipe = Field(
        default_factory=Recipe,
        validate_default=True,
        description="How to quantize: see [Recipe](#recipe)",
    )
    task: TaskOption = "auto"

    @field_validator("recipe")
    @classmethod
    def _settled(cls, recipe: Recipe, info: ValidationInfo) -> Recipe:
        for algorithm in recipe.algorithms:  # not in Recipe: a stored one must open without them
            plugins.require_module(algorithm)
        return recipe_for(recipe, info.data.get("target"))
