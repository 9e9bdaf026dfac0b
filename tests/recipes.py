"""Recipes for tests."""

from pipeline.core import configs
from pipeline.quantize.recipe import Recipe

_MINMAX = configs.read_entry("recipe", "minmax")


def minmax(**options):
    """Plain calibration with these changes. It mends no planted fault, and is easy to work out."""
    return Recipe.model_validate(configs.merged(_MINMAX, options))
