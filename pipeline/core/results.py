"""What an analysis returns: a summary, tables and findings, all of them strict JSON."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Severity = Literal["info", "warning", "error"]
Row = dict[str, Any]

SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "error": 2}
NO_LAYER = "<no layer>"  # time that belongs to no layer is listed under this name
LAST_BIT = 1e-9  # 3 of 300 is a drop of 0.01, whatever the last bit says
RUINED_DB = 6.0  # under this SQNR, the error is over half of the signal


class Finding(BaseModel):
    """Something worth telling the user, with what to do about it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    code: str
    severity: Severity
    model: str | None = None
    layer: str | None = None
    message: str
    advice: str = ""


class Table(list[Row]):
    """Rows made from dataclass instances. It knows its columns even when it is empty."""

    def __init__(self, row_type: type, rows: Iterable[Any] = ()) -> None:
        super().__init__(dataclasses.asdict(row) for row in rows)
        self.columns = [field.name for field in dataclasses.fields(row_type)]


class Result(BaseModel):
    """The outcome of one stage. Figures that are undefined or infinite become None."""

    model_config = ConfigDict(extra="forbid")

    kind: str
    summary: dict[str, Any] = Field(default_factory=dict)
    tables: dict[str, list[Row]] = Field(default_factory=dict)
    findings: list[Finding] = Field(default_factory=list)
    columns: dict[str, list[str]] = Field(default_factory=dict)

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

    def columns_of(self, table: str) -> list[str]:
        """Every column that a table declares or that one of its rows has, in order."""
        names = dict.fromkeys(self.columns.get(table, []))
        for row in self.tables[table]:
            names.update(dict.fromkeys(row))
        return list(names)


def to_json_value(value: Any) -> Any:
    """The same value in JSON's own types, with NaN and the infinities as None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, bool | int | str):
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
