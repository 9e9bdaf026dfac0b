"""Turns a file, a factory or live tensors into a stream of batches."""

from __future__ import annotations

import inspect
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from pipeline import plugins
from pipeline.data.batch import Batch, Data, Source
from pipeline.data.kinds import TEXT_SUFFIXES
from pipeline.data.reading import Classes, Columns, Reading
from pipeline.data.sources import ArraySource, Label, SpoolSource, to_batch
from pipeline.data.splits import split_indices
from pipeline.data.text import TextSource
from pipeline.data.text_files import read_table
from pipeline.errors import InputError, did_you_mean

Split = Literal["all", "train", "calibration", "eval"]

_SPLITS = ("all", "train", "calibration", "eval")


def load_data(
    source: Any,
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    label: Label = None,
    split: Split = "all",
    seed: int = 0,
    model: Any = None,
    preprocess: Any = None,
    classes: Classes = None,
    text: Columns = None,
    max_length: int | None = None,
    encoding: str | None = None,
) -> Data:
    """Read samples from a path, from one batch or from an iterable of batches.

    A batch is a tensor, a tuple of positional inputs or a dict of named inputs. `label` is the
    name or position of the part that holds labels. Images and text are prepared as `model` (a
    module, or what `load_model` returned) was trained, or else as `preprocess` says.
    """
    if split not in _SPLITS:
        raise InputError(f"unknown split '{split}'. {did_you_mean(split, _SPLITS)}")
    for option, value in (("batch_size", batch_size), ("limit", limit), ("max_length", max_length)):
        if value is not None and value < 1:
            raise InputError(f"{option} must be at least 1, not {value}")
    reading = Reading(
        label=label,
        limit=limit if split == "all" else None,
        seed=seed,
        model=model,
        preprocess=preprocess,
        classes=classes,
        text=text,
        max_length=max_length,
        encoding=encoding,
    )
    samples = _open(source, reading)
    if not len(samples):
        raise InputError("the data holds no samples")
    indices = samples.head(limit) if split == "all" else split_indices(samples, split, seed)
    return Data(samples, indices[:limit], batch_size or samples.natural_batch_size)


def load_factory(factory: plugins.Reference, *, split: Split = "all", **options: Any) -> Data:
    """Call a data factory. One that takes a `split` argument has splits of its own."""
    parameter = inspect.signature(plugins.function_of(factory)).parameters.get("split")
    fixed_by_user = isinstance(factory, Mapping) and "split" in factory
    if parameter is None or fixed_by_user:
        return load_data(plugins.build(factory), split=split, **options)
    use_default = split == "all" and parameter.default is not parameter.empty
    return load_data(plugins.build(factory, **({} if use_default else {"split": split})), **options)


def as_data(data: Any) -> Data:
    return data if isinstance(data, Data) else load_data(data)


def _open(source: Any, reading: Reading) -> Source:
    label, limit = reading.label, reading.limit
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.suffix.lower() in TEXT_SUFFIXES:
            return TextSource(read_table(path, reading), reading)
        return ArraySource(to_batch(_read_arrays(path), label, str(path)))
    one_tuple = isinstance(source, tuple) and all(
        isinstance(p, Tensor | np.ndarray) for p in source
    )
    if one_tuple or isinstance(source, Tensor | np.ndarray | Mapping | Batch):
        return ArraySource(to_batch(source, label, "the data"))
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        raise InputError("a Dataset yields single samples, not batches. Wrap it in a DataLoader.")
    if not isinstance(source, Iterable):
        raise InputError(f"data must be an iterable of batches, not a {type(source).__name__}")
    return SpoolSource(source, label, limit)


def _read_arrays(path: Path) -> Any:
    if not path.exists():
        raise InputError(f"no such file: {path}")
    if path.suffix.lower() not in (".npz", ".npy") or path.is_dir():
        raise InputError(f"{path} is not an .npz or .npy file. Read other data with a `factory`.")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: loaded[name] for name in loaded.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error) or "pickled" in str(error)
        cause = "it is not a numpy file, or it holds Python objects" if pickled else error
        raise InputError(f"cannot read {path}: {cause}") from error
