"""The options of `load_data`. Config checks use this, so it imports no torch."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, StrictBool

from pipeline.core.configs import Options
from pipeline.core.configs.wording import Called

ARRAY_SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")

Items = Literal["samples", "batches", "inputs"]


class DataOptions(Options):
    batch_size: PositiveInt | None = Field(
        None,
        description="Samples in a batch. Null: 32; 1 for audio and for language models; for a "
        "factory, the size of its first batch",
    )
    limit: PositiveInt | None = Field(
        None, description="The most samples to keep, counted after splitting"
    )
    label: str | int | Annotated[list[str | int], Field(min_length=1)] | None = Field(
        None,
        description="The array or column that holds the labels, by name or position (1 for batches "
        "of `(x, y)`), or a list of columns. For images, a folder of masks, a folder of YOLO "
        "labels or a COCO file. Labels may be class indices, class names, one-hot rows or any "
        "numbers",
    )
    ignore_label: int | str | None = Field(
        None,
        description="A label to skip. Negative and missing labels are always skipped and counted, "
        "except that labels of only −1 and +1 are two classes. Null: 255 in masks",
    )
    split: Literal["all", "train", "calibration", "eval", "rest"] = Field(
        "all",
        description="`train` is 60% of the samples, `calibration` 15% and `eval` 25%. `rest` is "
        "every sample outside `calibration`, or only `eval` if the model was trained on these "
        "samples or the factory makes its own splits",
    )
    calibration_size: PositiveInt | None = Field(
        None,
        description="The split `calibration` is cut to this many samples, or filled up from "
        "`train`. Null: its 15%",
    )
    preprocess: Annotated[Any, Called("text or mapping")] = Field(
        None,
        description="How to prepare images, text or audio: the name or folder of a timm or Hugging "
        "Face model, the dotted path of your function, or a mapping of numbers. Null: the "
        "preprocessing that comes with the model",
    )
    classes: list[str | int] | dict[str | int, NonNegativeInt] | None = Field(
        None,
        description="The labels in the order of the model's outputs, such as `[1,2,3]` for labels "
        "that count from 1, or a mapping from each label to its index. Null: the model's class "
        "names",
    )
    require_labels: bool = Field(
        True,
        description="If a text's label is not one of the model's classes, true stops the run and "
        "false goes on without labels",
    )
    text: str | int | list[str | int] | None = Field(
        None,
        description="The column that holds the text, or two columns for pairs. Null: a column with "
        "a usual name (`text`, `sentence`, `premise` with `hypothesis`), or the only column of "
        "words",
    )
    pairs: Literal["apart", "together"] | None = Field(
        None,
        description="`apart` encodes each text of a pair separately, and `together` encodes both "
        "as one sequence. Null: apart for an embedding model, and together for any other",
    )
    prompt: str | None = Field(
        None,
        description="Text to put before each text. Null: the default prompt in an embedding "
        "model's config",
    )
    max_length: PositiveInt | None = Field(
        None,
        description="Cuts or pads every text to this many tokens. Null: the length that an "
        "exported model fixes, if any. For a language model, the length of a window, by default "
        "512",
    )
    encoding: str | None = Field(
        None,
        description="The encoding of a text file. Null: it is detected, and the file is refused if "
        "several fit",
    )
    header: StrictBool | PositiveInt | None = Field(
        None,
        description="The line of a CSV file that names its columns. True: the first line. False: "
        "there is none. Null: the row that holds the columns which the other options name",
    )
    inputs: str | int | list[str | int] | None = Field(
        None,
        description="The arrays or columns that the model takes, in the order of its inputs. Null: "
        "they are matched by name, or by position if no other order could fit",
    )
    items: Items | None = Field(
        None,
        description="What a list in a `.pt` file holds: samples, batches, or the inputs of one "
        "batch. Null: inferred from the shapes, and refused if they are ambiguous",
    )
    image_size: (
        PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None
    ) = Field(
        None,
        description="The size that a Hugging Face image processor scales to: the shorter side, or "
        "a height and width. Null: the processor's default",
    )
    bit_depth: PositiveInt | None = Field(
        None,
        le=32,
        description="How many bits the values of 16- and 32-bit images use, such as 12. Null: "
        "inferred from the values, and refused if they are ambiguous",
    )
