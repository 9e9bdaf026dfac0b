"""The batches that timed calls rotate through."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch

from pipeline.data.batch import Batch, Data
from pipeline.profiling.timing.timed import pool_size_for

_MOST_BATCHES_SEARCHED = 64


def input_pool(data: Data, batch_size: int, wanted: int) -> list[Batch]:
    """Batches of one shape, the first batch's. Samples come round again where there are too few."""
    batches = iter(data.with_batch_size(batch_size))
    found = [next(batches)]
    sample_bytes = sum(tensor[0].nbytes for tensor in found[0].inputs)
    count = pool_size_for(wanted, batch_size * sample_bytes)
    alike = (
        batch
        for batch in itertools.islice(batches, max(_MOST_BATCHES_SEARCHED, count))
        if _sample_shapes(batch) == _sample_shapes(found[0])
    )
    while sum(map(len, found)) < count * batch_size and (batch := next(alike, None)):
        found.append(batch)
    columns = [torch.cat(column) for column in zip(*(b.inputs for b in found), strict=True)]
    samples = len(columns[0])
    # With too few, each batch starts one sample later, so that no two are alike.
    step = batch_size if samples >= count * batch_size else 1
    rows = ((torch.arange(batch_size) + number * step) % samples for number in range(count))
    return [replace(found[0], inputs=tuple(c[own] for c in columns), labels=None) for own in rows]


def _sample_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in batch.inputs]
