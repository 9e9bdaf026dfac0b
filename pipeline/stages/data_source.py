"""The stage that brings data into a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from pipeline.data.kinds import ARRAY_SUFFIXES
from pipeline.errors import InputError
from pipeline.results import Result
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.source import Source

_READY_MADE = ("pipeline.examples.digits.samples", "pipeline.examples.photos.crops")
_PREPROCESSOR_FILES = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")


class LoadData(Source):
    """A stream of batches from a file, a folder or a factory."""

    takes: ClassVar = {"model": Product.MODEL}
    gives: ClassVar = Product.DATA
    source_group: ClassVar = "data"

    batch_size: PositiveInt | None = None
    limit: PositiveInt | None = None
    label: str | int | None = None
    split: Literal["all", "train", "calibration", "eval"] = "all"
    model: str | None = None  # whose preprocessing, class names and input shapes to use
    preprocess: str | dict[str, Any] | None = None
    classes: list[str | int] | dict[str | int, NonNegativeInt] | None = None
    text: str | int | list[str | int] | None = None
    max_length: PositiveInt | None = None
    encoding: str | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.factory is not None and self.path is not None:
            raise InputError(
                "has both a `factory` and a `path`. Keep one; for a file, use data=custom."
            )
        return self

    @classmethod
    def idle_edges(cls, options: Mapping[str, Any]) -> Collection[str]:
        factory = options.get("factory")
        target = factory.get("_target_") if isinstance(factory, Mapping) else factory
        is_tensors = str(options.get("path")).lower().endswith(ARRAY_SUFFIXES)
        return ("model",) if is_tensors or target in _READY_MADE else ()

    def run(self, context: Context) -> Outcome:
        from pipeline.data.loading import load_data, load_factory

        inputs = self._inputs(context)
        options = self.model_dump(exclude={"kind", "factory", "path"})
        options |= {
            "model": context.values.get(self.model or ""),
            "preprocess": self.preprocess or self._beside_model_file(context),
            "seed": context.seed,
        }
        if self.factory is None:
            data = load_data(self.path, **options)
        else:
            data = load_factory(self.factory, **options)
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
            "notes": list(data.source.notes),
        }
        return Outcome(Result(kind=self.kind, summary=summary), data, inputs)

    def _beside_model_file(self, context: Context) -> str | None:
        """Hugging Face's exporters leave the tokenizer or image processor beside the file."""
        stage = context.stages.get(self.model or "")
        if not isinstance(stage, Source) or stage.factory is not None or stage.path is None:
            return None
        folder = Path(stage.path).expanduser().absolute().parent
        folder = (
            folder.parent if folder.name == "onnx" and not _has_preprocessor(folder) else folder
        )
        return str(folder) if _has_preprocessor(folder) else None


def _has_preprocessor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _PREPROCESSOR_FILES)
