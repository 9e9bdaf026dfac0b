"""The stage that brings data into a run."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from pipeline.errors import InputError
from pipeline.results import Result
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.source import Source


class LoadData(Source):
    """A stream of batches from a file or a factory."""

    gives: ClassVar = Product.DATA
    source_group: ClassVar = "data"

    batch_size: PositiveInt | None = None
    limit: PositiveInt | None = None
    label: str | int | None = None
    split: Literal["all", "train", "calibration", "eval"] = "all"

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.factory is not None and self.path is not None:
            raise InputError(
                "has both a `factory` and a `path`. Keep one; for a file, use data=custom."
            )
        return self

    def run(self, context: Context) -> Outcome:
        from pipeline.data.loading import load_data, load_factory

        inputs = self._inputs(context)
        options = self.model_dump(include={"batch_size", "limit", "label", "split"})
        if self.factory is None:
            data = load_data(self.path, seed=context.seed, **options)
        else:
            data = load_factory(self.factory, seed=context.seed, **options)
        first = data.first()
        names = first.names or range(len(first.inputs))
        summary = {
            "split": self.split,
            "samples": data.samples,
            "batch_size": data.batch_size,
            "labelled": data.labelled,
            "shapes": {
                name: list(t.shape[1:]) for name, t in zip(names, first.inputs, strict=True)
            },
        }
        return Outcome(Result(kind=self.kind, summary=summary), data, inputs)
