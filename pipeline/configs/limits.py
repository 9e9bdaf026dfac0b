"""The limits on a config. Each is checked before the work that it bounds."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence, Sized

from pipeline.errors import InputError

MAX_STAGES = 1_000
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_FILE_BYTES = 5_000_000

TOO_DEEP = f"is nested over {MAX_DEPTH} deep, or refers to itself"
TOO_MANY = f"holds over {MAX_VALUES:,} keys and values, counting each use of an alias or reference"


def require_few_stages(stages: Sized) -> None:
    if len(stages) > MAX_STAGES:
        raise InputError(
            f"there are {len(stages):,} stages, and the limit is {MAX_STAGES:,}. "
            "Split the experiment, or use a sweep."
        )


def require_bounded(config: object) -> None:
    """For a composed config, in which `${references}` can multiply as aliases do in a file."""
    pending, count = [(config, 0)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | MutableSequence):
            is_mapping = isinstance(value, Mapping)
            count += len(value) * (2 if is_mapping else 1)
            if depth >= MAX_DEPTH or count > MAX_VALUES:
                raise InputError(f"the config {TOO_MANY if count > MAX_VALUES else TOO_DEEP}")
            items = value.values() if isinstance(value, Mapping) else value
            pending += [(item, depth + 1) for item in items]
