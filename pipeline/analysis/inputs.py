"""Accepts the models, data and options of an analysis, in whatever shape they come."""

from __future__ import annotations

import functools
import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

from pydantic import create_model

from pipeline import configs
from pipeline.errors import InputError
from pipeline.models.base import Model
from pipeline.models.graph.aliases import with_one_path_per_module
from pipeline.models.loading import load_model
from pipeline.results import Result

# Models by name, or a list of them, or one. Each is a Model, an nn.Module or a path.
Models = Any
Arguments = ParamSpec("Arguments")


def named_models(models: Models, at_least: int = 1) -> dict[str, Model]:
    """Models in a list are named `model0`, `model1` and so on."""
    if not isinstance(models, Mapping):
        is_list = isinstance(models, Sequence) and not isinstance(models, str | os.PathLike)
        models = {f"model{i}": item for i, item in enumerate(models if is_list else [models])}
    if len(models) < at_least:
        raise InputError(f"this analysis needs at least {at_least} model(s), not {len(models)}")
    return with_one_path_per_module({str(name): load_model(item) for name, item in models.items()})


def references(names: Sequence[str], against: str) -> dict[str, str]:
    """The reference of each model but the first."""
    return {
        name: names[0] if against == "first" else names[position]
        for position, name in enumerate(names[1:])
    }


def checks_options(analysis: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Validate keyword options against their annotations, as config is."""
    hints = typing.get_type_hints(analysis, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints[name], parameter.default)
        for name, parameter in inspect.signature(analysis).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    config = {**configs.Options.model_config, "strict": False, "arbitrary_types_allowed": True}
    schema = create_model(analysis.__name__, __config__=config, **fields)  # type: ignore[call-overload]

    @functools.wraps(analysis)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given = {key: value for key, value in kwargs.items() if key not in ("models", "data")}
        options = configs.parse(schema, given, analysis.__name__)
        kwargs.update({key: getattr(options, key) for key in given})
        return analysis(*args, **kwargs)

    return checked
