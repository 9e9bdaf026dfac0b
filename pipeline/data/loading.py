"""Turns a file, a folder, a factory or live tensors into a stream of batches."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from pipeline.core import configs, plugins
from pipeline.core.errors import InputError, with_home
from pipeline.data.arrays.lists import array_source
from pipeline.data.arrays.parts import is_array, to_parts
from pipeline.data.arrays.sources import ArraySource, SpoolSource
from pipeline.data.audio.files import is_audio
from pipeline.data.audio.listing import is_audio_folder, lists_audio
from pipeline.data.audio.source import AudioSource
from pipeline.data.batch import Batch, Data, Source
from pipeline.data.images.files import find_files
from pipeline.data.images.label_readers import refuse_borrowed_labels
from pipeline.data.images.source import ImageSource
from pipeline.data.labels.coding import Labels
from pipeline.data.options import ARRAY_SUFFIXES, CONLL_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES
from pipeline.data.random_input import RandomOptions, RandomSource, random_input
from pipeline.data.reading import Reading
from pipeline.data.splits import split_indices
from pipeline.data.tables.features import FeatureSource, holds_features
from pipeline.data.tables.files import read_table
from pipeline.data.tables.label_columns import with_joined_labels
from pipeline.data.tables.table import Table
from pipeline.data.text.causal import reads_windows
from pipeline.data.text.live import holds_text, text_table
from pipeline.data.text.source import TextSource
from pipeline.data.text.windows import RUNNING_TEXT, WindowSource
from pipeline.data.text.words import WordSource, column_of_words

# The options that only some sources use. Ignoring one would hide that it had no effect.
_TENSOR_OPTIONS = ("inputs", "ignore_label")
_TABLE_OPTIONS = (*_TENSOR_OPTIONS, "encoding", "header")
_LABEL_OPTIONS = ("label", "classes", "ignore_label")
_LAYOUT_OPTIONS = ("text", "pairs", "header", "encoding", "items")
_USES: dict[type[Source], tuple[str, Sequence[str]]] = {
    ArraySource: ("tensors", (*_TENSOR_OPTIONS, "items")),
    SpoolSource: ("tensors", _TENSOR_OPTIONS),
    FeatureSource: ("a table of numbers", _TABLE_OPTIONS),
    ImageSource: ("images", ("preprocess", "image_size", "bit_depth", "ignore_label")),
    AudioSource: ("audio", (*_TABLE_OPTIONS, "preprocess", "text")),
    TextSource: ("text", (*_TABLE_OPTIONS, "preprocess", "text", "max_length", "pairs", "prompt")),
    WindowSource: ("text", ("inputs", "encoding", "header", "preprocess", "text", "max_length")),
    WordSource: ("lists of words", (*_TABLE_OPTIONS, "preprocess", "text", "max_length")),
    RandomSource: ("random input", ("preprocess", "max_length")),
}


def load_data(
    source: Any = None, *, random: bool | Mapping[str, Any] = False, **options: Any
) -> Data:
    """Read samples from a path, from one batch, from an iterable of batches or from texts.

    A batch is a tensor, a tuple of positional inputs or a dict of named inputs. `label` is the
    name or position of the part that holds labels. Images and text are prepared as `model` (a
    module, or what `load_model` returned) was trained, or else as `preprocess` says. In place of
    a source, `random` is True or a mapping of `shape`, `dtype`, `samples` and `high`.
    With `structure_only=True`, images that are only timed or traced need no `preprocess`.
    The other options are `seed` and those of the stage `load_data`.
    """
    reading = configs.parse(Reading, options, "load_data", strict=False)
    if random is not False:
        if source is not None:
            raise InputError("give a source or `random`, not both")
        source = random_input(**({} if random is True else random))
    if reading.label_columns and not _is_table(source):
        raise InputError("only a table's `label` may list columns. Stack these into one array.")
    samples = _open(source, reading)
    samples.reading = reading
    if not len(samples):
        raise InputError("the data holds no samples")
    _refuse_unused(samples, reading)
    split, wanted = reading.split, reading.calibration_size
    most = min(filter(None, [reading.limit, split != "rest" and wanted]), default=None)
    limit = most and most * samples.samples_per_row
    indices = (
        samples.head(limit)
        if split == "all"
        else split_indices(samples, split, reading.seed, reading.whole, wanted)
    )
    if isinstance(samples, ArraySource) and "input_ids" in (samples.names or ()):
        samples.natural_batch_size = 1 if reading.facts.is_causal else samples.natural_batch_size
    size = reading.batch_size or samples.natural_batch_size
    return Data(samples, indices[:limit], min(size, samples.largest_batch or size))


def load_factory(factory: plugins.Reference, *, split: str = "all", **options: Any) -> Data:
    """Call a data factory. If it takes a `split` argument, it makes the splits itself."""
    function, parameter = plugins.function_of(factory), None
    with suppress(ValueError):  # a built-in function, such as torch.ones, has no signature
        parameter = inspect.signature(function).parameters.get("split")
    fixed_by_user = isinstance(factory, Mapping) and "split" in factory
    if parameter is None or fixed_by_user:
        return load_data(plugins.build(factory), split=split, **options)
    if split == "rest":
        split, options["calibration_size"] = "eval", None
    use_default = split == "all" and parameter.default is not parameter.empty
    return load_data(plugins.build(factory, **({} if use_default else {"split": split})), **options)


def load_for_calibration(path: Any, beside: str | None, options: Mapping[str, Any]) -> Data:
    """Loads `calibration_path` with the options of the evaluation data, which is at `beside`.

    If the labels cannot be read, or may be those of the evaluation data, it is read without labels.
    """
    is_alike = beside is not None and Path(beside).suffix.lower() == Path(path).suffix.lower()
    own = {key: it for key, it in options.items() if is_alike or key not in _LAYOUT_OPTIONS}
    own["whole"] = True
    try:
        data = load_data(path, **own)
        has_files = isinstance(data.source, ImageSource | AudioSource)
        if has_files and beside and own.get("label") is not None:
            refuse_borrowed_labels(own["label"], with_home(path), with_home(beside))
    except InputError as error:
        own = {key: it for key, it in own.items() if key not in _LABEL_OPTIONS}
        data = load_data(path, **own, unlabelled=True)
        data.source.notes = [*data.notes, f"read without labels (calibration needs none): {error}"]
    if isinstance(data.source, ImageSource) and beside and with_home(beside).is_dir():
        data.source.beside = find_files(with_home(beside))[0]
    return data


def as_data(data: Any, model: Any = None, structure_only: bool = False) -> Data:
    """Returns `data` as a `Data`. Images and text are prepared for `model`."""
    if isinstance(data, Data):
        return data
    return load_data(data, model=model, structure_only=structure_only)


def _is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in TABLE_SUFFIXES


def _open(source: Any, reading: Reading) -> Source:
    if isinstance(source, RandomOptions):
        return RandomSource(source, reading)
    if isinstance(source, str | os.PathLike):
        return _open_path(with_home(source), reading)
    one_tuple = isinstance(source, tuple) and all(map(is_array, source))
    if one_tuple or is_array(source) or isinstance(source, Mapping | Batch):
        if holds_text(source, reading):
            return _texts(text_table([source]), reading)
        return ArraySource([to_parts(source, reading, "the data")], Labels(reading), "the data")
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        raise InputError("a Dataset yields single samples, not batches. Wrap it in a DataLoader.")
    if not isinstance(source, Iterable):
        raise InputError(f"data must be an iterable of batches, not a {type(source).__name__}")
    return _open_stream(iter(source), reading)


def _open_stream(stream: Iterator[Any], reading: Reading) -> Source:
    start = list(itertools.islice(stream, 1))
    batches = itertools.chain(start, stream)
    if start and holds_text(start[0], reading):
        return _texts(text_table(batches), reading)
    parts = (to_parts(batch, reading, f"batch {number}") for number, batch in enumerate(batches))
    return SpoolSource(parts, reading)


def _texts(table: Table, reading: Reading) -> Source:
    return (WindowSource if reads_windows(reading) else TextSource)(table, reading)


def _open_path(path: Path, reading: Reading) -> Source:
    if not path.exists():
        raise InputError(f"no such file: {path}")
    suffix = path.suffix.lower()
    if is_audio_folder(path, reading) if path.is_dir() else is_audio(path):
        return AudioSource(path, reading)
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        return ImageSource(path, reading)
    if suffix in ARRAY_SUFFIXES:
        return array_source(path, reading)
    if suffix in (*TABLE_SUFFIXES, ".json") and lists_audio(path, reading):  # NeMo's are .json
        return AudioSource(path, reading)
    if suffix in (*TABLE_SUFFIXES, *RUNNING_TEXT) and reads_windows(reading):
        return WindowSource(path, reading)
    if suffix in TABLE_SUFFIXES + CONLL_SUFFIXES:
        table = read_table(path, reading)
        if reading.label_columns:
            table, reading = with_joined_labels(table, reading)
        if column := column_of_words(table, reading):
            return WordSource(table, column, reading)
        return (FeatureSource if holds_features(table, reading) else TextSource)(table, reading)
    known = ", ".join(ARRAY_SUFFIXES + TABLE_SUFFIXES + CONLL_SUFFIXES)
    raise InputError(
        f"{path} is not a folder of images or audio, and its suffix is not one of {known}. Read "
        "other data with a `factory`."
    )


def _refuse_unused(samples: Source, reading: Reading) -> None:
    kind, used = _USES[type(samples)]
    for option in dict.fromkeys(option for _, options in _USES.values() for option in options):
        if getattr(reading, option) is not None and option not in used:
            raise InputError(
                f"`{option}` has no effect on this data, which is {kind}. Leave it out."
            )
