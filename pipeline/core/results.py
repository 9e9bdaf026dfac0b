"""What an analysis returns: a summary, tables, measurements and findings, all strict JSON."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

Severity = Literal["info", "warning", "error"]
About = Literal["quality", "speed", "placement", "kernels", "memory", "size", "other"]
Row = dict[str, Any]

SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "error": 2}
NO_LAYER = "<no layer>"  # time that belongs to no layer is listed under this name
LAYER_GRAPH = "layer_graph"  # the table of edges from which the report draws the model
LAST_BIT = 1e-9  # a tolerance for float error, so that 3 of 300 counts as a drop of 0.01
RUINED_DB = 6.0  # under this SQNR, the error is over half of the signal

ALLOWED_KL = 0.05  # the most that a language model may have and still ship
# The advice for an objection that more or better samples may settle.
MORE_SAMPLES = "Score it on a few hundred held-out samples."
WITH_LABELS = "Score it on a few hundred held-out samples, with labels."
REAL_SAMPLES = "Score it on real samples: data=custom data.path=..."


class Finding(BaseModel):
    """Something worth telling the user, with what to do about it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    code: str
    severity: Severity
    model: str | None = None
    layer: str | None = None
    message: str
    advice: str = ""
    cause: str | None = Field(
        None, description="Findings with the same code and cause are shown as one"
    )
    call: int | None = Field(None, description="Which call of the layer. Null means all")
    covers: list[str] = Field(default_factory=list, description="The members of a fused group")
    override: dict[str, Any] | None = Field(
        None, description="The recipe override that the advice names"
    )

    def __hash__(self) -> int:
        return hash((self.code, self.model, self.layer, self.message))


class Measurement(BaseModel):
    """One figure of one model, or of one of its layers. Limits and `diff` use these."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    model: str
    value: int | float | None = Field(
        description="Null if it was not measured, and then `reason` says why"
    )
    unit: str = Field("", description="`fraction` is shown as a percentage, and `bytes` as a size")
    higher_is_better: bool = True
    about: About = "other"
    low: float | None = Field(None, description="With `high`, the 95% confidence interval")
    high: float | None = None
    reason: str | None = None  # why there is no value, or an explanation of it
    state: Literal["identical", "nonfinite"] | None = Field(
        None, description="Why an SQNR is infinite"
    )

    reference: str | None = None
    relative: bool = Field(
        False, description="Whether the value itself compares the model with the reference"
    )
    reference_value: float | None = None
    drop: float | None = Field(
        None, description="Positive if the model is worse than the reference"
    )
    drop_low: float | None = None
    drop_high: float | None = None

    layer: str | None = None
    call: int | None = None
    covers: list[str] = Field(default_factory=list)
    part: str = Field("", description="Tells apart figures of one name, as in `output boxes`")

    conditions: dict[str, Any] = Field(
        default_factory=dict, description="Two figures can be compared only if these are equal"
    )
    samples: int | None = None
    noise: str | None = Field(None, description="Why a timing cannot be trusted")
    simulated: bool = False  # measured on a model that only simulates quantization
    estimated: bool = False
    example: bool = Field(False, description="Whether the target is only the default example")
    text: str | None = Field(None, description="Shown in place of the value")
    note: str | None = None  # shown beside the value
    tolerance: float | None = Field(
        None, description="How far `diff` lets it change. By default that depends on the unit"
    )

    @field_validator(
        "value", "low", "high", "reference_value", "drop", "drop_low", "drop_high", "conditions",
        mode="before",
    )  # fmt: skip
    @classmethod
    def _make_strict(cls, value: Any) -> Any:
        return to_json_value(value)

    @field_validator("value", mode="before")
    @classmethod
    def _count_truth(cls, value: Any) -> Any:
        return int(value) if isinstance(value, bool) else value

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> Row:
        return {key: it for key, it in dump(self).items() if it != _DEFAULTS.get(key, ...)}

    @property
    def ranked(self) -> float | None:
        """The value for sorting, with an identical or a nonfinite SQNR as an infinity."""
        return {"identical": math.inf, "nonfinite": -math.inf}.get(self.state or "", self.value)


_DEFAULTS = {
    name: field.get_default(call_default_factory=True)
    for name, field in Measurement.model_fields.items()
    if not field.is_required()
}


class Objection(BaseModel):
    """Why a model cannot get the decision `ship`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    decision: Literal["reject", "check"]
    reason: str
    advice: str = Field(
        "", description="What would settle it. Empty if the model itself must change"
    )


class Gate(BaseModel):
    """One check that the config asked for."""

    name: str = Field(
        description="`fail_on`, a key of `limits`, or STAGE.GOAL for a goal of `tune`"
    )
    passed: bool
    message: str  # what was found and what was wanted, in words
    brief: str = ""  # a short form of the message, to follow its name in a list
    model: str | None = None
    limit: float | None = None
    found: float | None = Field(
        None, description="Null if the figure is infinite or was not measured"
    )
    measured: bool | None = None  # for a limit, whether its figure was measured
    stage: str | None = None  # for a goal of `tune`, that stage's id


class Span(BaseModel):
    """A piece of a line of text."""

    text: str
    marked: bool = False  # it differs from the other model's, or from the label
    colour: str | None = Field(None, pattern="^#[0-9a-f]{6}$")  # that it has in the picture


class Panel(BaseModel):
    """One side of a sample: its input, its label, or what one model makes of it."""

    title: str
    picture: str | None = Field(None, pattern="^[A-Za-z0-9+/]*={0,2}$")  # a JPEG, in base64
    lines: list[list[Span]] = Field(default_factory=list)


class ShownSample(BaseModel):
    """The user's own data, which a result holds only with `show_samples`."""

    model: str
    index: int
    panels: list[Panel]


class Table(list[Row]):
    """Rows made from dataclass instances. It knows its columns even when it is empty."""

    def __init__(self, row_type: type, rows: Iterable[Any] = ()) -> None:
        super().__init__(dataclasses.asdict(row) for row in rows)
        self.columns = [field.name for field in dataclasses.fields(row_type)]


class Result(BaseModel):
    """The outcome of one stage. A figure that is undefined or infinite is null."""

    model_config = ConfigDict(extra="forbid")

    kind: str
    summary: dict[str, Any] = Field(default_factory=dict)
    tables: dict[str, list[Row]] = Field(
        default_factory=dict, description="A list of rows for each table name"
    )
    findings: list[Finding] = Field(default_factory=list)
    measurements: list[Measurement] = Field(default_factory=list)
    objections: dict[str, list[Objection]] = Field(
        default_factory=dict,
        description="By model. An empty list means that the stage scored it and has no objection",
    )
    gates: list[Gate] = Field(default_factory=list)  # the goals that the stage was given
    columns: dict[str, list[str]] = Field(
        default_factory=dict, description="The columns of tables that have no rows"
    )
    # The worst first. They are stored in a file of their own.
    shown_samples: SkipJsonSchema[list[ShownSample]] = Field(default_factory=list, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _note_columns(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("tables"), Mapping):
            return fields
        declared = {
            name: rows.columns
            for name, rows in fields["tables"].items()
            if isinstance(rows, Table) and not rows
        }
        return {**fields, "columns": {**declared, **fields.get("columns", {})}}

    @field_validator("summary", "tables")
    @classmethod
    def _make_strict(cls, value: Any) -> Any:
        return to_json_value(value)

    def __repr__(self) -> str:
        tables = ", ".join(f"{name}[{len(rows)}]" for name, rows in self.tables.items())
        codes = ", ".join(dict.fromkeys(it.code for it in self.findings))
        return f"<Result of {self.kind}. Tables: {tables or 'none'}. Findings: {codes or 'none'}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        """For notebooks. The view is imported by name, since it is in a higher layer."""
        return str(import_module("pipeline.report.views.notebook").result_html(self))

    def columns_of(self, table: str) -> list[str]:
        """Every column that a table declares or that one of its rows has, in order."""
        names = dict.fromkeys(self.columns.get(table, []))
        for row in self.tables[table]:
            names.update(dict.fromkeys(row))
        return list(names)


def to_json_value(value: Any) -> Any:
    """The same value in JSON's own types, with NaN and the infinities as None."""
    if value is None or type(value) in (str, int, bool):  # most of a table, so first
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch values
        return to_json_value(value.tolist())
    raise ValueError(f"a result cannot hold a {type(value).__name__}; use numbers, text or lists")
