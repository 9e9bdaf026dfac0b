"""A target's rule file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from pipeline.analysis.placement.provider_tables import read_table
from pipeline.analysis.placement.rules import Conditions, Rule, attributes_among
from pipeline.analysis.placement.spelling import require_attributes
from pipeline.core import configs
from pipeline.core.errors import InputError


def _with_empty_rules(operators: Any) -> Any:
    """A bare `Relu:`, or a plain list of operators, means that they have no rules."""
    if isinstance(operators, list) and all(isinstance(name, str) for name in operators):
        return {name: [] for name in operators}
    if isinstance(operators, Mapping):
        return {name: [] if rules is None else rules for name, rules in operators.items()}
    return operators


Operators = Annotated[dict[str, list[Rule]], BeforeValidator(_with_empty_rules)]


class Target(configs.Options):
    name: str
    description: str = ""
    source: str = ""
    example: bool = False  # the user did not choose it, so what it refuses is no fault
    opset: PositiveInt | None = None  # the last that its lists cover
    onnxruntime_table: str | None = None  # lists its operators; `accelerator` only adds rules
    computes_in: Literal["int8", "int16", "float16", "as_written"] = "int8"
    fixes_input_shapes: bool = True
    takes_open_axes: bool = False  # of those that it does not fix
    note: str = ""  # shown with every result

    limits: list[Rule] = Field(default_factory=list)  # for every accelerated operator
    # An operator that is listed twice counts for the first of these four.
    cpu: list[str] = Field(default_factory=list)
    accelerator: Operators
    on_request: Operators = Field(default_factory=dict)
    not_integrated: list[str] = Field(default_factory=list)
    unlisted: Literal["cpu", "unsupported"] = "unsupported"

    removed: list[str] = Field(default_factory=lambda: ["Dropout"])
    folded_into: dict[str, list[str]] = Field(default_factory=dict)
    int32_outputs: dict[str, Conditions] = Field(default_factory=dict)
    notes: dict[str, str] = Field(default_factory=dict)  # why an operator is not accelerated

    @field_validator("onnxruntime_table")
    @classmethod
    def _is_shipped(cls, table: str | None) -> str | None:
        if table is not None:
            read_table(table)
        return table

    @property
    def is_provider(self) -> bool:
        """A provider of onnxruntime takes the file node by node, where a compiler rewrites it."""
        return self.onnxruntime_table is not None

    @property
    def computes_in_integers(self) -> bool:
        return self.computes_in.startswith("int")

    @property
    def listed(self) -> set[str]:
        return {*self.cpu, *self.accelerator, *self.on_request, *self.not_integrated}


def load_target(target: str | os.PathLike[str] | Target | Mapping[str, Any]) -> Target:
    """From a built-in name, the path of a rule file, or the rules themselves."""
    if isinstance(target, str | os.PathLike):
        source = os.fspath(target)
        where, values = f"{source}: target", configs.read_entry("target", source)
        return _with_real_attributes(configs.parse(Target, values, where), where)
    return _with_real_attributes(configs.parse(Target, target, "target"), "target")


def _with_real_attributes(target: Target, where: str) -> Target:
    """No validator, since it needs onnx and a config is checked without it."""
    by_operator = [*target.accelerator.items(), *target.on_request.items()]
    for op_type, rules in [(None, target.limits), *by_operator]:
        facts = (name for rule in rules for name in (rule.fact, *rule.when))
        try:
            require_attributes(op_type, attributes_among(facts))
        except ValueError as error:
            raise InputError(f"{where} {target.name}: {error}") from error
    return target
