"""Texts that come from Python: a list of strings, a dict of columns, or a loader of either."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.arrays.parts import fields, is_array, is_text
from pipeline.data.batch import Batch
from pipeline.data.reading import Reading
from pipeline.data.tables.table import Row, Table


def holds_text(item: Any, reading: Reading) -> bool:
    """Whether a batch is text. Strings beside tensors are not inputs, unless `text` names them."""
    if isinstance(item, Batch):
        return False
    values = list(fields(item, "the data")[0].values())
    texts = sum(isinstance(value, str) or is_text(value) for value in values)
    if reading.text is not None or not texts:
        return bool(texts)
    arrays = [value for value in values if is_array(value) and not is_text(value)]
    # If the model has a tokenizer, one number for each sample is a label or an id.
    if any(array.ndim > 1 for array in arrays):
        return False
    return not arrays or reading.preprocess is not None or reading.facts.hub_name is not None


def text_table(items: Iterable[Any]) -> Table:
    return Table("the data", _rows(items))


def _rows(items: Iterable[Any]) -> Iterator[Row]:
    for number, item in enumerate(items):
        place = f"entry {number}"
        cells = {
            key: value.tolist() if hasattr(value, "tolist") else value
            for key, value in fields(item, place)[0].items()
        }
        if not any(map(is_text, cells.values())):  # a single sample, not a batch
            yield place, cells
            continue
        columns = {key: value for key, value in cells.items() if isinstance(value, list | tuple)}
        lengths = {key: len(column) for key, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"the data, {place}: the columns differ in length: {lengths}")
        for row in zip(*columns.values(), strict=True):
            yield place, dict(zip(columns, row, strict=True))
