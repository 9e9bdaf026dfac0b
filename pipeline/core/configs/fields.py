"""Types of option that name a file, or the user's own code."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, ValidatorFunctionWrapHandler, WrapValidator

from pipeline.core import plugins
from pipeline.core.configs.wording import Called
from pipeline.core.errors import InputError, with_home


def _existing_file(path: str) -> str:
    if not with_home(path).exists():
        raise InputError(f"no such file: {path}")
    return path


def _code(reference: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not callable(reference):  # a call from Python may give the function itself
        plugins.require_module(reference := validate(reference))
    return reference


def _name_or_code(reference: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    is_name = isinstance(reference, str) and "." not in reference
    return reference if is_name else _code(reference, validate)


ExistingFile = Annotated[str, AfterValidator(_existing_file), Called("path")]
UserCode = Annotated[str | dict[str, Any], WrapValidator(_code), Called("code")]
NameOrUserCode = Annotated[
    str | dict[str, Any], WrapValidator(_name_or_code), Called("name or code")
]
