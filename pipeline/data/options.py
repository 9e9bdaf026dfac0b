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
        description="Null: 32, 1 for audio and a language model's windows, or that of a factory's "
        "first batch",
    )
    limit: PositiveInt | None = Field(
        None, description="The most samples to keep, counted after splitting"
    )
    label: str | int | Annotated[list[str | int], Field(min_length=1)] | None = Field(
        None,
        description="The name or position of the [labels](data.md#labels): 1 for a loader of "
        "`(x, y)`. For a table it may list several columns",
    )
    ignore_label: int | str | None = Field(
        None, description="One more label to skip, beside the negative ones. Null: 255 in masks"
    )
    split: Literal["all", "train", "calibration", "eval", "rest"] = Field(
        "all",
        description="`train` is 60% of the samples, `calibration` 15% and `eval` 25%. `rest` is "
        "[all but `calibration`](data.md#batches-and-splits)",
    )
    calibration_size: PositiveInt | None = Field(
        None,
        description="The split `calibration` is cut to this many samples, or filled up from "
        "`train`. Null: its 15%",
    )
    preprocess: Annotated[Any, Called("text or mapping")] = Field(
        None,
        description="For [images](data.md#images), [text](data.md#text) and "
        "[audio](speech.md#audio-files). Null: the model's own",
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
    pairs: Literal["apart", "together"] | None = Field(
        None,
        description="Whether each text of a pair is encoded by itself, or both as one sequence. "
        "Null: apart for a model that gives [embeddings](embeddings.md#scored-pairs)",
    )
    prompt: str | None = Field(
        None,
        description="Put before each text. Null: the default prompt in an embedding model's config",
    )
    max_length: PositiveInt | None = Field(
        None,
        description="Every text is cut or padded to this many tokens. Null: the length that an "
        "exported model fixes, or else [each text's own](data.md#text). For a language model, the "
        "length of [a window](data.md#text-for-a-language-model)",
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
    items: Items | None = Field(
        None,
        description="What a list in a `.pt` file holds; `inputs` are those of one batch. Null: "
        "judged from the shapes, and refused where they leave doubt",
    )
    image_size: (
        PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None
    ) = Field(
        None,
        description="For a Hugging Face [image processor](data.md#preprocessing): the shorter "
        "side, or a height and width. Null: its own",
    )
    bit_depth: PositiveInt | None = Field(
        None,
        le=32,
        description="How many bits the values of [16- and 32-bit images](data.md#images) use. "
        "Null: judged from the values, and refused where they leave doubt",
    )
