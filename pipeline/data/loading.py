"""Turns a file, a folder, a factory or live tensors into a stream of batches."""

from __future__ import annotations

import inspect
import itertools
import os
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import Dataset, IterableDataset

from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean, with_home
from pipeline.data.batch import Batch, Data, Source
from pipeline.data.features import FeatureSource, holds_features
from pipeline.data.image_folder import ImageSource
from pipeline.data.kinds import ARRAY_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES
from pipeline.data.labels import Labels
from pipeline.data.live_text import holds_text, text_table
from pipeline.data.parts import is_array, to_parts
from pipeline.data.random_input import RandomOptions, RandomSource, random_input
from pipeline.data.reading import Classes, Columns, Items, Label, Reading
from pipeline.data.saved_lists import array_source
from pipeline.data.sources import ArraySource, SpoolSource
from pipeline.data.splits import split_indices
from pipeline.data.table_files import read_table
from pipeline.data.text import TextSource

Split = Literal["all", "train", "calibration", "eval"]

# The options that only some sources use. Ignoring one would hide that it had no effect.
_TENSOR_OPTIONS = ("inputs", "ignore_label")
_TABLE_OPTIONS = (*_TENSOR_OPTIONS, "encoding", "header")
_USES: dict[type[Source], tuple[str, Sequence[str]]] = {
    ArraySource: ("tensors", (*_TENSOR_OPTIONS, "items")),
    SpoolSource: ("tensors", _TENSOR_OPTIONS),
    FeatureSource: ("a table of numbers", _TABLE_OPTIONS),
    ImageSource: ("images", ("preprocess", "bit_depth")),
    TextSource: ("text", (*_TABLE_OPTIONS, "preprocess", "text", "max_length")),
    RandomSource: ("random input", ("preprocess", "max_length")),
}


def load_data(
    source: Any = None,
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    label: Label = None,
    split: Split = "all",
    seed: int = 0,
    model: Any = None,
    preprocess: Any = None,
    classes: Classes = None,
    ignore_label: Label = None,
    require_labels: bool = True,
    text: Columns = None,
    max_length: int | None = None,
    encoding: str | None = None,
    header: bool | int | None = None,
    inputs: Columns = None,
    items: Items | None = None,
    bit_depth: int | None = None,
    structure_only: bool = False,
    random: bool | Mapping[str, Any] = False,
) -> Data:
    """Read samples from a path, from one batch, from an iterable of batches or from texts.

    A batch is a tensor, a tuple of positional inputs or a dict of named inputs. `label` is the
    name or position of the part that holds labels. Images and text are prepared as `model` (a
    module, or what `load_model` returned) was trained, or else as `preprocess` says. In place of
    a source, `random` is True or a mapping of `shape`, `dtype`, `samples` and `high`.
    """
    for option, word, kind in (("split", split, Split), ("items", items or "samples", Items)):
        if word not in typing.get_args(kind):
            hint = did_you_mean(str(word), typing.get_args(kind))
            raise InputError(f"unknown {option} '{word}'. {hint}")
    counts = {"batch_size": batch_size, "limit": limit, "max_length": max_length}
    for option, count in (counts | {"bit_depth": bit_depth}).items():
        if count is not None and count < 1:
            raise InputError(f"{option} must be at least 1, not {count}")
    if random is not False:
        if source is not None:
            raise InputError("give a source or `random`, not both")
        source = random_input(**({} if random is True else random))
    reading = Reading(
        label=label,
        limit=limit if split == "all" else None,
        seed=seed,
        model=model,
        preprocess=preprocess,
        classes=classes,
        ignore_label=ignore_label,
        require_labels=require_labels,
        text=_listed(text),
        max_length=max_length,
        encoding=encoding,
        header=header,
        inputs=_listed(inputs),
        items=items,
        bit_depth=bit_depth,
        structure_only=structure_only,
    )
    samples = _open(source, reading)
    if not len(samples):
        raise InputError("the data holds no samples")
    _refuse_unused(samples, reading)
    indices = samples.head(limit) if split == "all" else split_indices(samples, split, seed)
    size = batch_size or samples.natural_batch_size
    return Data(samples, indices[:limit], min(size, samples.largest_batch or size))


def load_factory(factory: plugins.Reference, *, split: Split = "all", **options: Any) -> Data:
    """Call a data factory. One that takes a `split` argument has splits of its own."""
    parameter = inspect.signature(plugins.function_of(factory)).parameters.get("split")
    fixed_by_user = isinstance(factory, Mapping) and "split" in factory
    if parameter is None or fixed_by_user:
        return load_data(plugins.build(factory), split=split, **options)
    use_default = split == "all" and parameter.default is not parameter.empty
    return load_data(plugins.build(factory, **({} if use_default else {"split": split})), **options)


def as_data(data: Any, model: Any = None, structure_only: bool = False) -> Data:
    """Images and text are prepared for `model`."""
    if isinstance(data, Data):
        return data
    return load_data(data, model=model, structure_only=structure_only)


def _listed(columns: Columns) -> list[str | int] | None:
    if columns is None:
        return None
    return [columns] if isinstance(columns, str | int) else list(columns)


def _open(source: Any, reading: Reading) -> Source:
    if isinstance(source, RandomOptions):
        return RandomSource(source, reading)
    if isinstance(source, str | os.PathLike):
        return _open_path(with_home(source), reading)
    one_tuple = isinstance(source, tuple) and all(map(is_array, source))
    if one_tuple or is_array(source) or isinstance(source, Mapping | Batch):
        if holds_text(source, reading):
            return TextSource(text_table([source]), reading)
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
        return TextSource(text_table(batches), reading)
    parts = (to_parts(batch, reading, f"batch {number}") for number, batch in enumerate(batches))
    return SpoolSource(parts, reading)


def _open_path(path: Path, reading: Reading) -> Source:
    if not path.exists():
        raise InputError(f"no such file: {path}")
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        return ImageSource(path, reading)
    if suffix in ARRAY_SUFFIXES:
        return array_source(path, reading)
    if suffix in TABLE_SUFFIXES:
        table = read_table(path, reading)
        return (FeatureSource if holds_features(table, reading) else TextSource)(table, reading)
    known = ", ".join(ARRAY_SUFFIXES + TABLE_SUFFIXES)
    raise InputError(
        f"{path} is no folder of images, nor one of {known}. Read other data with a `factory`."
    )


def _refuse_unused(samples: Source, reading: Reading) -> None:
    kind, used = _USES[type(samples)]
    for option in dict.fromkeys(option for _, options in _USES.values() for option in options):
        if getattr(reading, option) is not None and option not in used:
            raise InputError(
                f"`{option}` has no effect on this data, which is {kind}. Leave it out."
            )
