"""The stage that brings data into a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline.core.configs.fields import ExistingFile, UserCode
from pipeline.core.errors import InputError
from pipeline.core.results import Result
from pipeline.data.options import ARRAY_SUFFIXES, DataOptions
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.preprocessing import (
    check_preprocessing,
    is_structure_only,
    model_for,
    only_compares,
)
from pipeline.stages.source import Source

_DIGITS = "pipeline.examples.digits.samples"
_READY_MADE = (_DIGITS, "pipeline.examples.photos.crops")
_MADE_FOR_A_MODEL = (
    "pipeline.data.random_input.random_input",
    "pipeline.examples.sentences.reviews",
)


class LoadData(DataOptions, Source):
    """A stream of batches from a file, a folder or a factory."""

    takes: ClassVar = {"model": Product.MODEL}
    gives: ClassVar = Product.DATA
    source_group: ClassVar = "data"

    factory: UserCode | None = Field(
        None, description="Returns a batch, an iterable of batches or a path"
    )
    path: ExistingFile | None = Field(
        None, description="Arrays, a table, or a folder of images or audio"
    )
    calibration_path: ExistingFile | None = Field(
        None,
        description="[Other samples](data.md#batches-and-splits) for the splits `train` and "
        "`calibration`. The split `eval` is then all of `path`",
    )
    default_limit: PositiveInt | None = Field(None, description="Holds where `limit` is null")
    model: str | None = Field(
        None, description="Whose preprocessing, class names and input shapes to use"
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
        return ("model",) if _target(options) in _READY_MADE else ()

    @classmethod
    def lacks_a_model(cls, options: Mapping[str, Any]) -> bool:
        """Whether it names none, though what it reads is known to be prepared for one."""
        is_raw = options.get("path") is not None or _target(options) in _MADE_FOR_A_MODEL
        return is_raw and options.get("model") is None and not _is_tensors(options.get("path"))

    @property
    def _reads_other_samples(self) -> bool:
        return self.calibration_path is not None and self.split in ("train", "calibration")

    @property
    def _given_path(self) -> str | None:
        return self.calibration_path if self._reads_other_samples else self.path

    def _rest(self, context: Context) -> dict[str, Any]:
        """What the run's calibration leaves, or only `eval` where the model learns from `train`."""
        loads = [it for it in context.stages.values() if isinstance(it, LoadData)]
        sizes = {it.calibration_size for it in loads if it.split == "calibration"}
        model = context.values.get(self.model or "")
        is_trained = _target(dict(self)) == _DIGITS or (model and model.provenance.fitted_on)
        if is_trained or len(sizes) != 1 or any(it.split == "train" for it in loads):
            return {"split": "eval"}
        return {"calibration_size": sizes.pop()}

    def run(self, context: Context) -> Outcome:
        from pipeline.cache.inputs import data_hashes
        from pipeline.cache.samples import Samples
        from pipeline.data.loading import load_data, load_factory, load_for_calibration
        from pipeline.models.cut.pairing import with_cut
        from pipeline.models.cut.parts import find_cut

        inputs = self._inputs(context)
        options = self.model_dump(exclude={"kind", "factory", "path", "calibration_path"})
        options["limit"] = self.limit or self.default_limit
        del options["default_limit"]
        options |= {"model": model_for(self.model, context), "seed": context.seed}
        if self.split != "calibration":  # the data group's entry reaches every split
            options["calibration_size"] = None
        options["structure_only"] = is_structure_only(context)
        if self.calibration_path is not None and not self._reads_other_samples:
            options["split"] = "all"
        elif self.split == "rest":
            options |= self._rest(context)
        if self._reads_other_samples:
            data = load_for_calibration(self._file, self.path, options)
        elif self.factory is None:
            data = load_data(self.path, **options)
        else:
            data = load_factory(self.factory, **options)
        if self.model and self.model in context.values and not only_compares(context):
            data = with_cut(data, find_cut(context.values[self.model], data))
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


def _is_tensors(path: Any) -> bool:
    return str(path).lower().endswith(ARRAY_SUFFIXES)


def _target(options: Mapping[str, Any]) -> Any:
    factory = options.get("factory")
    return factory.get("_target_") if isinstance(factory, Mapping) else factory
