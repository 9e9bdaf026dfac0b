"""Checks a function's keyword options against their annotations, as config is checked."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pydantic import create_model

from pipeline.core.configs.schemas import Options, parse

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def checks_keywords(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters
    fields: dict[str, Any] = {
        name: (hints[name], parameter.default)
        for name, parameter in parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    config = {**Options.model_config, "strict": False, "arbitrary_types_allowed": True}
    schema = create_model(function.__name__, __config__=config, **fields)  # type: ignore[call-overload]

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        given = {k: value for k, value in kwargs.items() if k in fields or k not in parameters}
        options = parse(schema, given, function.__name__)
        kwargs.update({key: getattr(options, key) for key in given})
        return function(*args, **kwargs)

    return checked
