"""Validates the user's options, and turns pydantic's errors into plain messages."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline.core.errors import InputError, did_you_mean

_UNION_LABELS = ("str", "int", "float", "bool", "callable", "constrained-int")

Schema = TypeVar("Schema", bound=BaseModel)


class Options(BaseModel):
    """Base of everything that users configure: no unknown keys and no silent conversions."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )


def parse(schema: type[Schema], values: Any, where: str, strict: bool | None = None) -> Schema:
    """Validates options. Python calls are not `strict`, so a tuple is accepted as a list."""
    try:
        return schema.model_validate(values, strict=strict)
    except ValidationError as error:
        raise InputError("\n".join(_problems(schema, error, where))) from None


def signature_with(
    function: Callable[..., Any], schema: type[BaseModel], without: Collection[str] = ()
) -> inspect.Signature:
    """The function's signature, with the schema's fields as keywords in place of `**options`."""
    signature = inspect.signature(function)
    keywords = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty
            if field.is_required()
            else field.get_default(call_default_factory=True),
        )
        for name, field in schema.model_fields.items()
        if name not in without
    ]
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])


def _problems(schema: type[BaseModel], error: ValidationError, where: str) -> list[str]:
    """One line for each fault that pydantic found, under the key that the user wrote."""
    by_key: dict[str, list[str]] = {}
    for fault in error.errors():
        path, owner = _follow(schema, fault["loc"])
        key = ".".join(filter(None, (where, *path)))
        if fault["type"] == "extra_forbidden":
            text = f"unknown key. {did_you_mean(path[-1], owner.model_fields)}"
        elif fault["type"] == "missing":
            text = "is required"
        elif fault["type"] == "too_short":
            text = f"needs at least {fault['ctx']['min_length']} entries, not {fault['input']!r}"
        elif fault["type"] == "value_error":
            text = fault["msg"].removeprefix("Value error, ")
        else:
            wanted = fault["msg"].removeprefix("Input ").split(" or instance of")[0]
            text = f"{wanted[0].lower()}{wanted[1:]}, not {fault['input']!r}"
        by_key.setdefault(key, []).append(text)
    return [f"{key}: {'; or '.join(dict.fromkeys(texts))}" for key, texts in by_key.items()]


def _follow(
    schema: type[BaseModel], location: tuple[int | str, ...]
) -> tuple[list[str], type[BaseModel]]:
    """The user's keys in an error's location, and the model that owns the last of them."""
    path: list[str] = []
    owner = schema
    inner: type[BaseModel] | None = schema
    for part in map(str, location):
        # pydantic also lists the member of a union that it tried: `str`, `dict[str,any]`.
        names_a_type = part in _UNION_LABELS or (inner is not None and part == inner.__name__)
        if "[" in part or (path and names_a_type):
            continue
        path.append(part)
        owner = inner or owner
        if part in owner.model_fields:
            inner = _model_in(owner.model_fields[part].annotation)
    return path, owner


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if typing.get_origin(annotation) is None:
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return annotation if is_model else None
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
