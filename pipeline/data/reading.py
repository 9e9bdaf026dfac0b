"""Everything that decides how a source is read: the options, and the facts of the model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import field_validator, model_validator

from pipeline.data.model_facts import ModelFacts, NamedModel, facts_of
from pipeline.data.options import DataOptions
from pipeline.data.pretrained import files_beside
from pipeline.data.text.tokenizing import Tokenizing

Classes = Sequence[str | int] | Mapping[Any, int] | None


class Reading(DataOptions):
    seed: int = 0
    model: Any = None
    structure_only: bool = False  # nothing is scored, so preprocessing may be guessed
    whole: bool = False  # no sample is held out, so a split only orders the samples
    unlabelled: bool = False  # folders are not taken for classes
    label: str | int | None = None
    # Set if `label` listed several. `label` is then the first.
    label_columns: list[str | int] | None = None
    text: list[str | int] | None = None
    inputs: list[str | int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_one_label(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        label = options.get("label")
        if isinstance(label, os.PathLike):
            return {**options, "label": os.fspath(label)}
        if isinstance(label, str) or not isinstance(label, Sequence) or not label:
            return options
        return {**options, "label": label[0], "label_columns": [*label] if label[1:] else None}

    @field_validator("text", "inputs", mode="before")
    @classmethod
    def _as_list(cls, columns: Any) -> Any:
        return [columns] if isinstance(columns, str | int) else columns

    @property
    def enough(self) -> int | None:
        """How many samples a reader needs, or None for all. A split is always taken from all."""
        return self.limit if self.split == "all" else None

    @cached_property
    def tokenizing(self) -> Tokenizing:
        return Tokenizing(self.facts, self.max_length)

    @cached_property
    def facts(self) -> ModelFacts:
        file = getattr(self.model, "read_from", None)
        place = files_beside(file) if isinstance(file, Path) else None
        return facts_of(NamedModel(self.model, place, {}) if place else self.model, self.preprocess)
