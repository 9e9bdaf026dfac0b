"""The stages that bring a model or data into a run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline import configs, plugins
from pipeline.errors import InputError, did_you_mean
from pipeline.results import Result
from pipeline.stages.base import (
    Context,
    ExistingFile,
    NameOrUserCode,
    Outcome,
    Product,
    Stage,
    UserCode,
)

_LOSSES = ("auto", "cross_entropy", "mse", "distill")


def _known_loss(loss: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(loss, str) and "." not in loss and loss not in _LOSSES:
        raise InputError(
            f"unknown loss '{loss}'. {did_you_mean(loss, _LOSSES)} Your own is a dotted path."
        )
    return loss


LossOption = Annotated[NameOrUserCode, AfterValidator(_known_loss)]


class Training(configs.Options):
    epochs: NonNegativeInt = 0
    lr: PositiveFloat = 1e-3
    loss: LossOption = "auto"


class _Source(Stage):
    factory: UserCode | None = None
    path: ExistingFile | None = None

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.factory is None and self.path is None:
            group = self.source_group
            raise InputError(
                f"needs a `factory` or a `path`, such as {group}.factory=... or {group}.path=..."
            )
        return self

    def _inputs(self, context: Context) -> dict[str, Any]:
        """Seeds the generators for the factory, and returns what the manifest says of it."""
        from pipeline.stages.seeding import seed_everything

        # The run's seed and not the stage's: two stages that call one factory must get the same
        # samples to split, or the same random weights to compare.
        seed_everything(context.seed)
        path = None if self.path is None else str(Path(self.path).expanduser().resolve())
        return {"factory": self.factory, "path": path}


class LoadModel(_Source):
    """A model from a factory, with `path` as its checkpoint, or from an .onnx or .pt2 file."""

    source_group: ClassVar = "model"

    train: Training | None = None  # what a `train` stage does with this model

    @model_validator(mode="after")
    def _can_read_the_file(self) -> Self:
        is_whole_model = str(self.path).lower().endswith((".onnx", ".pt2"))
        if self.path and self.factory is None and not is_whole_model:
            raise InputError(
                f"{self.path} is not an .onnx or .pt2 file. A checkpoint needs a `factory` too."
            )
        if self.factory is not None and is_whole_model:
            raise InputError(
                f"{self.path} is a whole model, not a checkpoint. Leave `factory` out, or use "
                "model=custom."
            )
        return self

    @classmethod
    def product(cls, options: Mapping[str, Any]) -> Product:
        return Product.ONNX if str(options.get("path")).lower().endswith(".onnx") else Product.TORCH

    def run(self, context: Context) -> Outcome:
        from torch import nn

        from pipeline.models.checkpoints import load_checkpoint
        from pipeline.models.loading import load_model

        inputs, notes = self._inputs(context), []
        source = self.path if self.factory is None else plugins.build(self.factory)
        if (
            self.factory is not None
            and not isinstance(source, nn.Module)
            and not hasattr(source, "module")
        ):
            name = plugins.target_of(self.factory)
            raise InputError(f"{name} must return an nn.Module, not a {type(source).__name__}")
        if isinstance(source, nn.Module) and self.path:
            notes = load_checkpoint(source, Path(self.path).expanduser())
        model = load_model(source)
        summary = {**model.describe(), "notes": notes}
        return Outcome(Result(kind=self.kind, summary=summary), model, inputs)


class LoadData(_Source):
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
