"""One rule of a target: a bound on a fact of an operator."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from pipeline.analysis.placement.facts import FACTS, Fact, fact_named
from pipeline.analysis.placement.ops import Op
from pipeline.core.configs import Options
from pipeline.core.configs.wording import Called
from pipeline.core.errors import InputError


def _require_kind(name: str, value: Any) -> None:
    """Refuse a value of the wrong kind, which could never match and would disable the rule."""
    kind = fact_named(name).kind
    for item in value if isinstance(value, list) else [value]:
        fits = isinstance(item, str) if kind == "text" else isinstance(item, int | float)
        if kind and item is not None and not fits:
            raise ValueError(f"the fact '{name}' is {kind}, so it can never be {item!r}")


def _checked_conditions(conditions: dict[str, Any]) -> dict[str, Any]:
    for name, wanted in conditions.items():
        _require_kind(name, wanted)
    return conditions


Conditions = Annotated[dict[str, Any], AfterValidator(_checked_conditions)]


def holds(conditions: Mapping[str, Any], op: Op) -> bool:
    return all(_matches(fact_named(name).of(op), wanted) for name, wanted in conditions.items())


class Rule(Options):
    """A rule bounds one fact of an operator. A fact with several values, such as a kernel's height
    and width, must keep the rule in all of them. A fact that the operator lacks breaks no rule.
    """

    fact: str = Field(
        description="A fact from the list below, or `attribute.NAME` for an ONNX attribute"
    )
    min: float | None = Field(None, description="The least allowed value")
    max: float | None = Field(None, description="The greatest allowed value")
    one_of: list[Any] | None = Field(None, description="The allowed values")
    when: Conditions = Field(
        default_factory=dict,
        description="The rule applies only where these facts have these values. For a fact with "
        "one value, a list means any of its items",
    )
    otherwise: Literal["cpu", "unsupported"] = Field(
        "cpu", description="What happens to an operator that breaks the rule"
    )
    reason: str | None = Field(
        None, description="Your own wording for a broken rule. `{FACT}` stands for a fact's value"
    )

    @field_validator("fact")
    @classmethod
    def _is_known(cls, name: str) -> str:
        fact_named(name)
        return name

    @model_validator(mode="after")
    def _has_a_sound_bound(self) -> Rule:
        has_range = self.min is not None or self.max is not None
        if not has_range and self.one_of is None:
            raise ValueError("a rule needs `min`, `max` or `one_of`")
        if has_range and fact_named(self.fact).kind == "text":
            raise ValueError(f"'{self.fact}' is text, so it takes `one_of`, not `min` or `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"`min` is {self.min:.12g}, above `max`, {self.max:.12g}")
        _require_kind(self.fact, self.one_of)
        return self

    def broken_by(self, op: Op) -> str | None:
        if not holds(self.when, op):
            return None
        fact = fact_named(self.fact)
        measured = fact.of(op)
        for value in measured if isinstance(measured, list) else [measured]:
            if value is not None and (fault := self._fault(value)):
                return (
                    f"for this {op.type}, "
                    f"{self._own_reason(op) or self._worded(fact, value, fault)}"
                )
        return None

    def _fault(self, value: Any) -> str | None:
        if self.one_of is not None and value not in self.one_of:
            return f"the chip needs {' or '.join(map(str, self.one_of))}"
        if not isinstance(value, int | float) and (self.min, self.max) != (None, None):
            raise InputError(
                f"target: '{self.fact}' is {value!r}, which is not a number. Use `one_of` instead "
                "of `min` or `max`."
            )
        if self.min is not None and value < self.min:
            return f"the chip needs at least {self.min:.12g}"
        if self.max is not None and value > self.max:
            return f"the chip allows at most {self.max:.12g}"
        return None

    def _own_reason(self, op: Op) -> str:
        def value_of(match: re.Match[str]) -> str:
            value = FACTS[match[1]].of(op) if match[1] in FACTS else match[0]
            return " and ".join(map(str, value if isinstance(value, list) else [value]))

        return re.sub(r"\{(\w+)\}", value_of, self.reason or "")

    def _worded(self, fact: Fact, value: Any, fault: str) -> str:
        shown = f"{value:g}" if isinstance(value, float) else value
        text = f"the {fact.label} is {shown}, but {fault}"
        if isinstance(value, bool) and value:
            text = f"{fact.label}, which the chip does not support"
        elif isinstance(value, bool):
            text = f"the chip requires that {fact.label}"
        conditions = " and ".join(_condition(*item) for item in self.when.items())
        return f"{text} (this applies {conditions})" if conditions else text


Rules = list[Annotated[Rule, Called("rule")]]


def _matches(measured: Any, wanted: Any) -> bool:
    """A single wanted value must match all of a fact's values, such as both sides of a kernel."""
    if isinstance(wanted, list) and not isinstance(measured, list):
        return measured in wanted
    if isinstance(measured, list) and measured and not isinstance(wanted, list):
        return all(value == wanted for value in measured)
    return bool(measured == wanted)


def _condition(name: str, wanted: Any) -> str:
    label = fact_named(name).label
    if isinstance(wanted, bool):
        return f"when {label}" if wanted else f"unless {label}"
    return f"when the {label} is {wanted}"
