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
    """Reads samples from a file, a folder or a factory, and gives them in batches.

    [Your model and data](models-and-data.md) has the usual commands. Whatever the stage assumed or
    left out is listed in its `notes`.

    - **Arrays.** `.npy`, `.npz`, `.safetensors`, `.pt` and `.pth` files may be larger than memory.
      A `.pt` file may hold only tensors, in tuples, lists or dicts.
    - **Images.** JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF and PNM files are found at any depth. They
      are turned upright by their EXIF tag, and transparency is dropped. A run that scores nothing
      may guess the preprocessing, but then no model gets the decision `ship`.
    - **`preprocess` as numbers.** The shorter side is scaled to `resize` (by default `size`), and
      the centre is cropped to `size`. With `size: [height, width]` the image is stretched, and with
      `letterbox: true` it is fitted whole on grey. `mean` and `std` apply to values from 0 to
      `max_value` (1 or 255). The other keys are `interpolation` (`bilinear`, `bicubic`, `nearest`,
      `lanczos`), `channel_order` (`rgb`, `bgr`), `channels` (3, 1), `layout` (`nchw`, `nhwc`) and
      `dtype` (`float32`, `uint8`). The first choice is the default, unless an exported model states
      another.
    - **Class folders** go by `classes`, else by the model's class names, else by their numbers,
      else in sorted order. If none fits, as with 3 folders for 1,000 unnamed classes, accuracy is
      null. With `train/cat` and `dev/cat`, both are read.
    - **Masks** may add `_mask`, `_seg` or a similar ending to their image's name. An image without
      a mask is left out. Black and white are classes 0 and 1. List other greys or colours in
      `classes`, as in `["#000000","#800000"]`. JPEG masks are refused, and so is preprocessing that
      flips or is random.
    - **Boxes.** An image that a COCO file does not list is left out. An image without a YOLO label
      file has no objects. YOLO's class names come from `data.yaml`, `classes.txt` or a `.names`
      file.
    - **Tables.** The delimiter of a CSV file is detected, and a title above the table is skipped.
      Columns of numbers make one float32 vector for each row. In Parquet and JSONL, each column of
      lists is a separate input.
    - **Text** is cut at the model's limit and padded on the right to 16, 32, 64, ... tokens, so
      figures do not depend on `batch_size`. A model that may read the last position gets no
      padding. Words with tags come from lists, or from `.conll`, `.iob`, `.iob2` and `.bio` files.
    - **Text for a language model** is joined and cut into windows, and each window is a sample. It
      may be running text (`.txt`, `.md`, `.raw`), a column of documents, arrays of `input_ids`, or
      conversations (`messages`, `conversations`, `prompt` with `completion`, `instruction` with
      `output`), which go through the chat template. Only the first 2 MB are read. A short text gets
      shorter windows, which raises perplexity; 75 KB is enough. `prompt=''` keeps each line a
      separate sample.
    - **Audio.** WAV, FLAC, Ogg, Opus, MP3 and AIFF clips are mixed to mono and resampled.
      `preprocess` may be `{sampling_rate: 16000}` for the raw waveform, or a function of
      `(waveform, rate)`. Transcripts come from a table, a NeMo manifest, a Kaldi `text` file or
      LibriSpeech's `.trans.txt` files.
    - **A factory's** batches are read once into a temporary file, so every model sees the same
      samples. A factory with a `split` argument is asked for that split.
    - **`data=random`** takes `shape` and `dtype` (by default as the model states them), `high`
      (integers are drawn below it), `max_length` (128) and `samples` (256).
    - **Limits.** An archive may unpack to 64 GiB, and above 2 GiB to 200 times its size. A sample
      may have 1 GiB, an image 150 million pixels, a line 67 million characters, and a clip 0.05 to
      300 s (30 s for Whisper).
    """

    takes: ClassVar = {"model": Product.MODEL}
    gives: ClassVar = Product.DATA
    source_group: ClassVar = "data"

    factory: UserCode | None = Field(
        None,
        description="A function that returns a batch, an iterable of batches such as a "
        "`DataLoader`, or a path",
    )
    path: ExistingFile | None = Field(
        None, description="A file of arrays, a table, or a folder of images or audio"
    )
    calibration_path: ExistingFile | None = Field(
        None,
        description="Separate samples for the splits `train` and `calibration`, which need no "
        "labels. The split `eval` is then all of `path`",
    )
    default_limit: PositiveInt | None = Field(
        None, description="The limit to use when `limit` is null"
    )
    model: str | None = Field(
        None,
        description="The model whose preprocessing, class names and input shapes to use. Null: the "
        "first reference that runs on this data",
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
        """Whether the stage names no model, although its data must be prepared for one."""
        is_raw = options.get("path") is not None or _target(options) in _MADE_FOR_A_MODEL
        return is_raw and options.get("model") is None and not _is_tensors(options.get("path"))

    @property
    def _reads_other_samples(self) -> bool:
        return self.calibration_path is not None and self.split in ("train", "calibration")

    @property
    def _given_path(self) -> str | None:
        return self.calibration_path if self._reads_other_samples else self.path

    def _rest(self, context: Context) -> dict[str, Any]:
        """The options for the split `rest`, which is only `eval` if `train` was trained on."""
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
