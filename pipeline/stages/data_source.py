"""The stage that brings data into a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StrictBool, model_validator

from pipeline.core.configs.fields import ExistingFile, UserCode
from pipeline.core.errors import InputError
from pipeline.core.results import Result
from pipeline.data.kinds import ARRAY_SUFFIXES
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.preprocessing import check_preprocessing, is_structure_only, model_for
from pipeline.stages.source import Source

_READY_MADE = ("pipeline.examples.digits.samples", "pipeline.examples.photos.crops")
_MADE_FOR_A_MODEL = (
    "pipeline.data.random_input.random_input",
    "pipeline.examples.sentences.reviews",
)


class LoadData(Source):
    """A stream of batches from a file, a folder or a factory."""

    takes: ClassVar = {"model": Product.MODEL}
    gives: ClassVar = Product.DATA
    source_group: ClassVar = "data"

    factory: UserCode | None = Field(
        None, description="Returns a batch, an iterable of batches or a path"
    )
    path: ExistingFile | None = Field(None, description="Arrays, a folder of images or a table")
    batch_size: PositiveInt | None = Field(
        None, description="Null: 32, or that of a factory's first batch"
    )
    limit: PositiveInt | None = Field(
        None, description="The most samples to keep, counted after splitting"
    )
    label: str | int | None = Field(
        None,
        description="The name or position of the [labels](data.md#labels): 1 for a loader of "
        "`(x, y)`",
    )
    ignore_label: int | str | None = Field(
        None, description="One more label to skip, beside the negative ones. Null: 255 in masks"
    )
    split: Literal["all", "train", "calibration", "eval"] = Field(
        "all", description="`train` is 60% of the samples, `calibration` 15% and `eval` 25%"
    )
    model: str | None = Field(
        None, description="Whose preprocessing, class names and input shapes to use"
    )
    preprocess: str | dict[str, Any] | None = Field(
        None,
        description="For [images](data.md#images) and [text](data.md#text). Null: the model's own",
    )
    classes: list[str | int] | dict[str | int, NonNegativeInt] | None = Field(
        None,
        description="The labels in the order of the model's outputs, or the index of each. "
        "Null: the model's own",
    )
    require_labels: bool = Field(
        True,
        description="False goes on without labels where a text's class name is not the model's, "
        "which is otherwise refused",
    )
    text: str | int | list[str | int] | None = Field(
        None,
        description="The column that holds the text, or two for pairs. Null: a usual name "
        "(`text`, `sentence`, `premise` with `hypothesis`), or the only column of "
        "words",
    )
    max_length: PositiveInt | None = Field(
        None,
        description="Every text is cut or padded to this many tokens. Null: the length that an "
        "exported model fixes, or else [each text's own](data.md#text)",
    )
    encoding: str | None = Field(
        None,
        description="Of a text file. Null: [detected](data.md#encodings), and refused where "
        "it could be another",
    )
    header: StrictBool | PositiveInt | None = Field(
        None,
        description="The line of a [CSV file](data.md#tables) that names its columns. True: its "
        "first. False: it has none. Null: the row that holds the named columns",
    )
    inputs: str | int | list[str | int] | None = Field(
        None,
        description="The arrays or the columns of numbers that the model takes, in [its "
        "order](data.md#inputs)",
    )
    items: Literal["samples", "batches", "inputs"] | None = Field(
        None,
        description="What a list in a `.pt` file holds; `inputs` are those of one batch. Null: "
        "judged from the shapes, and refused where they leave doubt",
    )
    bit_depth: PositiveInt | None = Field(
        None,
        le=32,
        description="How many bits the values of [16- and 32-bit images](data.md#images) use. "
        "Null: judged from the values, and refused where they leave doubt",
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.factory is not None and self.path is not None:
            raise InputError(
                "has both a `factory` and a `path`. Keep one; for a file, use data=custom."
            )
        return self

    @classmethod
    def idle_edges(cls, options: Mapping[str, Any]) -> Collection[str]:
        is_tensors = str(options.get("path")).lower().endswith(ARRAY_SUFFIXES)
        return ("model",) if is_tensors or _target(options) in _READY_MADE else ()

    @classmethod
    def lacks_a_model(cls, options: Mapping[str, Any]) -> bool:
        """Whether it names none, though what it reads is known to be prepared for one."""
        is_raw = options.get("path") is not None or _target(options) in _MADE_FOR_A_MODEL
        return is_raw and options.get("model") is None and not cls.idle_edges(options)

    def run(self, context: Context) -> Outcome:
        from pipeline.cache.inputs import data_hashes
        from pipeline.cache.samples import Samples
        from pipeline.data.loading import load_data, load_factory

        inputs = self._inputs(context)
        options = self.model_dump(exclude={"kind", "factory", "path"})
        options |= {"model": model_for(self.model, context), "seed": context.seed}
        options["structure_only"] = is_structure_only(context)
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
            "notes": data.notes,
        }
        findings = check_preprocessing(data, context)
        samples = Samples(data, data.files or list(filter(None, [self._file])))
        inputs |= data_hashes(samples, self._file, [self.factory, self.preprocess])
        result = Result(kind=self.kind, summary=summary, findings=findings)
        return Outcome(result, data, inputs, samples)


def _target(options: Mapping[str, Any]) -> Any:
    factory = options.get("factory")
    return factory.get("_target_") if isinstance(factory, Mapping) else factory
