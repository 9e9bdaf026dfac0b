"""Limits far above real use. A file past one is refused from its header, before it is unpacked."""

from __future__ import annotations

from pathlib import Path

from pipeline.core.errors import InputError

_GIB = 2**30
MOST_UNPACKED_BYTES = 64 * _GIB  # of a compressed archive
MOST_PACKING = 200  # the largest compression ratio, once the content is over PACKING_COUNTS_FROM
PACKING_COUNTS_FROM = 2 * _GIB
MOST_SAMPLE_BYTES = _GIB
MOST_PIXELS = 150_000_000
MOST_ASPECT = 1000  # resizing by the shorter side multiplies the longer one
SHORTEST_CLIP_SECONDS, LONGEST_CLIP_SECONDS = 0.05, 300
LONGEST_LINE = 2**26  # characters
DEEPEST_BATCH = 16  # levels of tuples and dicts


def check_unpacked_size(path: Path, unpacked: int) -> None:
    packed = path.stat().st_size
    limit = min(MOST_UNPACKED_BYTES, max(PACKING_COUNTS_FROM, MOST_PACKING * packed))
    if unpacked > max(limit, packed):
        raise InputError(
            f"{path} unpacks to {unpacked / _GIB:,.1f} GiB, and the limit for a file of its size "
            f"is {limit / _GIB:,.1f} GiB. Save it without compression."
        )


def check_sample_size(where: str, size: int) -> None:
    if size > MOST_SAMPLE_BYTES:
        raise InputError(
            f"{where}: one sample is {size / _GIB:,.1f} GiB, and the limit is "
            f"{MOST_SAMPLE_BYTES // _GIB} GiB. Does the first axis count samples?"
        )


def check_image_size(path: Path, width: int, height: int) -> None:
    if width * height > MOST_PIXELS or max(width, height) > MOST_ASPECT * min(width, height):
        raise too_large_image(path, f"is {width:,}×{height:,} pixels")


def too_large_image(path: Path, fact: str) -> InputError:
    return InputError(
        f"{path} {fact}. The limit is {MOST_PIXELS:,} pixels, with one side at most "
        f"{MOST_ASPECT:,} times the other. Scale it down or remove it."
    )
