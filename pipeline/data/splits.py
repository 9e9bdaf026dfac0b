"""Splits samples by a hash of their content."""

from __future__ import annotations

import hashlib
from dataclasses import replace

from pipeline.core.errors import InputError
from pipeline.data.batch import Data, Source

EVAL_SHARE = 0.25
CALIBRATION_SHARE = 0.15


def split_indices(
    source: Source, split: str, seed: int, whole: bool = False, size: int | None = None
) -> list[int]:
    """The samples of one split, in an order drawn from the seed.

    Samples are ranked by a hash of their content. So the splits stay the same even if the source
    comes in another order, and copies of a sample always land in the same split. With `whole`,
    every split has all the samples, and `train` starts at the other end from `calibration`. With a
    `size`, `calibration` takes samples from `train` if it needs more.
    """
    salt = str(seed).encode()
    ranks = [hashlib.blake2b(salt + source.split_key(i)).digest() for i in range(len(source))]
    if whole:
        return sorted(range(len(source)), key=ranks.__getitem__, reverse=split == "train")
    distinct = sorted(set(ranks))
    if len(distinct) < 3:
        raise InputError(
            f"train, calibration and eval splits need at least 3 different samples, "
            f"and there are {len(distinct)}. Give a hundred or more."
        )
    eval_end = max(1, round(len(distinct) * EVAL_SHARE))
    calibration_end = eval_end + max(1, round(len(distinct) * CALIBRATION_SHARE))
    calibration = set(distinct[eval_end : eval_end + size if size else calibration_end])
    chosen = {
        "eval": set(distinct[:eval_end]),
        "calibration": calibration,
        "rest": set(distinct) - calibration,
        "train": set(distinct[calibration_end:]),
    }[split]
    return sorted((i for i, rank in enumerate(ranks) if rank in chosen), key=ranks.__getitem__)


def fixed_share(data: Data, share: float) -> Data:
    """A share of the distinct samples, at least one. The choice does not depend on their order."""
    if share == 1:
        return data
    ranks = [hashlib.blake2b(digest, person=b"share").digest() for digest in data.digests]
    distinct = sorted(set(ranks))
    last = distinct[max(1, round(len(distinct) * share)) - 1]
    kept = [index for index, rank in zip(data.indices, ranks, strict=True) if rank <= last]
    return replace(data, indices=kept)


def without(data: Data, other: Data) -> Data:
    """The samples that the other data does not hold."""
    taken, pairs = set(other.digests), zip(data.indices, data.digests, strict=True)
    return replace(data, indices=[index for index, digest in pairs if digest not in taken])
