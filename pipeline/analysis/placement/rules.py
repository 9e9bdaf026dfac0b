"""One rule of a target: a bound on a fact of an operator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from pipeline.analysis.placement.facts import Fact, fact_named
from pipeline.analysis.placement.ops import Op
from pipeline.core.configs import Options
from pipeline.core.errors import InputError


def _require_kind(name: str, value: Any) -> None:
    """A value of another kind could never match, and the rule would silently mean nothing."""
    kind = fact_named(name).kind
    for item in value if isinstance(value, list) else [value]:
        fits = isinstance(item, str) if kind == "text" else isinstance(item, int | float)
        if kind and item is not None and not fits:
            raise ValueError(f"'{name}' is {kind}, so it is never {item!r}")


def _checked_conditions(conditions: dict[str, Any]) -> dict[str, Any]:
    for name, wanted in conditions.items():
        _require_kind(name, wanted)
    return conditions


Conditions = Annotated[dict[str, Any], AfterValidator(_checked_conditions)]


def holds(conditions: Mapping[str, Any], op: Op) -> bool:
    return all(_matches(fact_named(name).of(op), wanted) for name, wanted in conditions.items())


class Rule(Options):
    """It applies when the facts in `when` have those values."""

    fact: str
    min: float | None = None
    max: float | None = None
    one_of: list[Any] | None = None
    when: Conditions = Field(default_factory=dict)
    otherwise: Literal["cpu", "unsupported"] = "cpu"
    reason: str | None = None  # in place of the one that is worded from the bound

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
                return f"{op.type}: {self.reason or self._worded(fact, value, fault)}"
        return None

    def _fault(self, value: Any) -> str | None:
        if self.one_of is not None and value not in self.one_of:
            return f"but must be {' or '.join(map(str, self.one_of))}"
        if not isinstance(value, int | float) and (self.min, self.max) != (None, None):
            raise InputError(
                f"target: '{self.fact}' is {value!r}, no number. Bound it by `one_of`."
            )
        if self.min is not None and value < self.min:
            return f"under the limit of {self.min:.12g}"
        if self.max is not None and value > self.max:
            return f"over the limit of {self.max:.12g}"
        return None

    def _worded(self, fact: Fact, value: Any, fault: str) -> str:
        shown = f"{value:g}" if isinstance(value, float) else value
        text = f"{fact.label} is {shown}, {fault}"
        if isinstance(value, bool):
            text = f"{fact.label} is {'not allowed' if value else 'required'}"
        conditions = ", ".join(_condition(*item) for item in self.when.items())
        return f"{text} ({conditions})" if conditions else text


def _matches(measured: Any, wanted: Any) -> bool:
    """One value stands for all of a fact's, such as both sides of a kernel."""
    if isinstance(wanted, list) and not isinstance(measured, list):
        return measured in wanted
    if isinstance(measured, list) and measured and not isinstance(wanted, list):
        return all(value == wanted for value in measured)
    return bool(measured == wanted)


def _condition(name: str, wanted: Any) -> str:
    label = fact_named(name).label
    if isinstance(wanted, bool):
        return f"when {label}" if wanted else f"unless {label}"
    return f"when {label} is {wanted}"
