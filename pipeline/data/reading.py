"""The options that say how a source is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pipeline.data.model_facts import ModelFacts, facts_of

Label = str | int | None
Columns = str | int | Sequence[str | int] | None
Items = Literal["samples", "batches", "inputs"]
Classes = Sequence[str | int] | Mapping[Any, int] | None


@dataclass(frozen=True)
class Reading:
    label: Label = None
    limit: int | None = None  # a reader may stop after this many samples
    seed: int = 0
    model: Any = None
    preprocess: Any = None
    classes: Classes = None
    ignore_label: Label = None
    require_labels: bool = True
    text: Sequence[str | int] | None = None
    max_length: int | None = None
    encoding: str | None = None
    header: bool | int | None = None
    inputs: Sequence[str | int] | None = None
    items: Items | None = None
    bit_depth: int | None = None
    structure_only: bool = False  # nothing is scored, so what only changes scores may be guessed

    @cached_property
    def facts(self) -> ModelFacts:
        return facts_of(self.model, self.preprocess)
