"""The user's `(outputs, targets) -> number`. It sees all samples at once, so outputs are kept."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.metrics.error_sums import as_number
from pipeline.metrics.intervals import Figure, Score, jackknifed
from pipeline.tasks.options import UserMetric


def user_score(
    metric: UserMetric,
    outputs: Sequence[Tensor],
    expected: Sequence[Tensor],
    labels: Sequence[Tensor],
    groups: Tensor,
) -> Score:
    """From each batch's tensors. Without labels, the targets are the reference's outputs."""
    own, reference, targets = _joined(outputs), _joined(expected), _joined(labels or expected)
    function, names = plugins.as_callable(metric.function), groups.unique().tolist()

    def figure_of(values: Tensor) -> Figure:
        @cache
        def figure(group: int | None) -> float:
            if group is None:
                return as_number(function(values.clone(), targets.clone()), metric.name)
            kept = groups != names[group]
            try:
                with warnings.catch_warnings(action="ignore"):
                    return float(function(values[kept], targets[kept]))
            except Exception:  # it may need every sample, or every class
                return math.nan

        return figure

    of_reference = figure_of(reference)
    of_own = of_reference if own.equal(reference) else figure_of(own)
    is_by_sample = len(own) == len(targets) == len(groups)
    blank = Score(metric.name, metric.higher_is_better is not False, uses_labels=bool(labels))
    return jackknifed(blank, of_own, of_reference, len(names) if is_by_sample else 0, len(groups))


def _joined(batches: Sequence[Tensor]) -> Tensor:
    if len({tensor.shape[1:] for tensor in batches}) > 1:
        raise InputError(
            "a metric of your own needs outputs of one shape. Pad the data to one length."
        )
    return torch.cat([torch.atleast_1d(tensor) for tensor in batches])
