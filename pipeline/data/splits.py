"""Divides a source that has no splits of its own."""

from __future__ import annotations

import hashlib

from pipeline.data.batch import Source
from pipeline.errors import InputError

EVAL_SHARE = 0.25
CALIBRATION_SHARE = 0.15


def split_indices(source: Source, split: str, seed: int) -> list[int]:
    """The samples of one split, in an order drawn from the seed.

    Samples are ranked by a hash of their content, so the splits stay apart even if the source
    comes in another order each time, and copies of a sample never land on both sides.
    """
    salt = str(seed).encode()
    ranks = [hashlib.blake2b(salt + source.split_key(i)).digest() for i in range(len(source))]
    distinct = sorted(set(ranks))
    if len(distinct) < 3:
        raise InputError(
            f"train, calibration and eval splits need at least 3 different samples, "
            f"and there are {len(distinct)}"
        )
    eval_end = max(1, round(len(distinct) * EVAL_SHARE))
    calibration_end = eval_end + max(1, round(len(distinct) * CALIBRATION_SHARE))
    chosen = {
        "eval": set(distinct[:eval_end]),
        "calibration": set(distinct[eval_end:calibration_end]),
        "train": set(distinct[calibration_end:]),
    }[split]
    return sorted((i for i, rank in enumerate(ranks) if rank in chosen), key=ranks.__getitem__)
