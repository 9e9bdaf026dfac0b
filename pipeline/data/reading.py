"""All that says how a source is read: the options, and what the model shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pydantic import field_validator

from pipeline.data.model_facts import ModelFacts, facts_of
from pipeline.data.options import DataOptions

Classes = Sequence[str | int] | Mapping[Any, int] | None


class Reading(DataOptions):
    seed: int = 0
    model: Any = None
    structure_only: bool = False  # nothing is scored, so what only changes scores may be guessed
    unlabelled: bool = False  # folders are not taken for classes
    text: list[str | int] | None = None
    inputs: list[str | int] | None = None

    @field_validator("text", "inputs", mode="before")
    @classmethod
    def _as_list(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str | int) else columns

    @property
    def enough(self) -> int | None:
        """The samples after which a reader may stop. A split is taken from all of them."""
        return self.limit if self.split == "all" else None

    @cached_property
    def facts(self) -> ModelFacts:
        return facts_of(self.model, self.preprocess)
