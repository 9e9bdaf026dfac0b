"""A target's rule file, and the verdict that it gives on one operator."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator

from pipeline.analysis.placement.facts import FACTS
from pipeline.analysis.placement.ops import Op, UnknownShapeError, decomposed
from pipeline.configs import Options
from pipeline.errors import did_you_mean

Device = Literal["accelerator", "cpu", "unsupported"]


class Verdict(NamedTuple):
    device: Device
    reason: str | None = None


class Rule(Options):
    """A bound on one fact of an operator. It applies when the facts in `when` have those values."""

    fact: str
    min: float | None = None
    max: float | None = None
    one_of: list[Any] | None = None
    when: dict[str, Any] = Field(default_factory=dict)
    otherwise: Literal["cpu", "unsupported"] = "cpu"

    @field_validator("fact", "when")
    @classmethod
    def _is_known(cls, value: str | dict[str, Any]) -> str | dict[str, Any]:
        for name in [value] if isinstance(value, str) else value:
            if name not in FACTS:
                raise ValueError(f"unknown fact '{name}'. {did_you_mean(name, FACTS)}")
        return value

    @model_validator(mode="after")
    def _has_a_bound(self) -> Rule:
        if self.min is None and self.max is None and self.one_of is None:
            raise ValueError("a rule needs `min`, `max` or `one_of`")
        return self

    def broken_by(self, op: Op) -> str | None:
        if any(FACTS[name](op) != wanted for name, wanted in self.when.items()):
            return None
        measured = FACTS[self.fact](op)
        for value in measured if isinstance(measured, list) else [measured]:
            if value is not None and (fault := self._fault(value)):
                conditions = ", ".join(_condition(*item) for item in self.when.items())
                shown = f"{value:g}" if isinstance(value, float) else value
                text = f"{op.type}: {FACTS[self.fact].__doc__} is {shown}, {fault}"
                return f"{text} ({conditions})" if conditions else text
        return None

    def _fault(self, value: Any) -> str | None:
        if self.one_of is not None and value not in self.one_of:
            return f"but must be {' or '.join(map(str, self.one_of))}"
        if self.min is not None and value < self.min:
            return f"under the limit of {self.min:.12g}"
        if self.max is not None and value > self.max:
            return f"over the limit of {self.max:.12g}"
        return None


class Target(Options):
    name: str
    description: str = ""
    source: str = ""
    limits: list[Rule] = Field(default_factory=list)  # for every accelerated operator
    accelerator: dict[str, list[Rule]]
    cpu: list[str] = Field(default_factory=list)
    notes: dict[str, str] = Field(default_factory=dict)  # why an operator is not accelerated

    def judge(self, op: Op) -> Verdict:
        try:
            return self._judge(op)
        except UnknownShapeError:
            return Verdict("cpu", f"{op.type}: a shape is only known at run time")

    def _judge(self, op: Op) -> Verdict:
        note = f" ({self.notes[op.type]})" if op.type in self.notes else ""
        if op.type in self.cpu:
            return Verdict("cpu", f"{op.type} runs on the CPU on {self.name}{note}")
        if op.type in self.accelerator:
            for rule in (*self.accelerator[op.type], *self.limits):
                if reason := rule.broken_by(op):
                    return Verdict(rule.otherwise, reason)
            return Verdict("accelerator")
        parts = decomposed(op)
        if parts is None:
            return Verdict("unsupported", f"{self.name} has no {op.type} operator{note}")
        for device, reason in map(self._judge, parts):
            if device != "accelerator":
                return Verdict(device, f"{op.type} is made of simpler operators, and {reason}")
        return Verdict("accelerator")


def _condition(name: str, wanted: Any) -> str:
    label = FACTS[name].__doc__
    if isinstance(wanted, bool):
        return f"when {label}" if wanted else f"unless {label}"
    return f"when {label} is {wanted}"
