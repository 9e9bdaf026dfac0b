"""The three sets of samples: one to calibrate on, one to search on, and one to report on."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace

from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.data.splits import fixed_share, without

_CALIBRATION_OF_THREE, _HALF = 0.4, 0.5
_FEWEST_WINDOWS = 8


@dataclass(frozen=True)
class Parts:
    calibration: Data
    search: Data
    holdout: Data
    share: float  # the `calibration_share` with which the recipe rebuilds the model


def divide(
    data: Data,
    calibration: Data | None,
    holdout: Data | None,
    share: float,
    most: int | None = None,
) -> Parts:
    """Splits the samples. Any set that is not given is taken from `data`.

    `share` is the recipe's `calibration_share`. With `most`, calibration and the holdout keep only
    that many samples, and the search half as many.
    """
    calibration = calibration and _head(calibration, most)
    given = [part for part in (calibration, holdout) if part is not None]
    if share == 1 and (calibration is None or _lies_within(data, calibration)):
        share = _HALF if holdout else _CALIBRATION_OF_THREE
        share = min(share, most / (calibration or data).samples) if most else share
    calibration = fixed_share(calibration or data, share)
    rest = without(data, calibration)
    rest = without(rest, holdout) if holdout else rest
    search = fixed_share(rest, _HALF) if rest.samples and not holdout else rest
    holdout = holdout or without(rest, search)
    if not (search.samples and holdout.samples):
        others = " that `calibration` and `holdout` do not hold" if given else ""
        raise InputError(
            "tuning calibrates, searches and reports on different samples, and `data` has too "
            f"few distinct ones{others}. Give it at least a few dozen."
        )
    return Parts(calibration, _head(search, most and -(-most // 2)), _head(holdout, most), share)


def samples_for(tokens: int, data: Data) -> int:
    """How many samples hold this many tokens, but always enough for a confidence interval."""
    lengths = [math.prod(data.source.shapes(index)[0]) for index in data.indices]
    return max(math.ceil(tokens / statistics.fmean(lengths)), _FEWEST_WINDOWS)


def _head(data: Data, most: int | None) -> Data:
    return replace(data, indices=data.indices[:most])


def _lies_within(data: Data, calibration: Data) -> bool:
    """Whether `calibration` has so many of the samples that few would be left to search on."""
    return without(data, calibration).samples < _HALF * min(data.samples, calibration.samples)
