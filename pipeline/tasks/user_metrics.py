"""Runs a user's metric `(outputs, targets) -> number`, on the outputs of all samples at once."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.data.labels.classes import UNSCORED
from pipeline.metrics.error_sums import as_number
from pipeline.metrics.intervals import Figure, Score, jackknifed
from pipeline.tasks.options import UserMetric

Values = Tensor | list[Any]  # of a batch, as `Task.metric_inputs` gives them


def user_score(
    metric: UserMetric,
    outputs: Sequence[Values],
    expected: Sequence[Values],
    labels: Sequence[Values],
    groups: Tensor,
) -> Score:
    """Scores the values of all batches. Without labels, the targets are the reference's outputs."""
    own, reference = _joined(outputs), _joined(expected)
    targets = _joined(labels, are_labels=True) if labels else reference
    function, names = plugins.as_callable(metric.function), groups.unique().tolist()

    def figure_of(values: Values) -> Figure:
        @cache
        def figure(group: int | None) -> float:
            if group is None:
                return as_number(function(_copy(values), _copy(targets)), metric.name)
            kept = groups != names[group]
            try:
                with warnings.catch_warnings(action="ignore"):
                    return float(function(_only(values, kept), _only(targets, kept)))
            except Exception:  # it may need every sample, or every class
                return math.nan

        return figure

    of_reference = figure_of(reference)
    is_same = all(map(_is_same, outputs, expected))
    of_own = of_reference if is_same else figure_of(own)
    is_by_sample = len(own) == len(targets) == len(groups)
    blank = Score(metric.name, metric.higher_is_better is not False, uses_labels=bool(labels))
    return jackknifed(blank, of_own, of_reference, len(names) if is_by_sample else 0, len(groups))


def _joined(batches: Sequence[Any], are_labels: bool = False) -> Values:
    """Joins the batches. Shorter outputs are padded with 0, and labels with a value to skip."""
    if not isinstance(batches[0], Tensor):
        return list(itertools.chain(*batches))
    tensors = [torch.atleast_1d(it) for it in batches]
    if len(shapes := {it.shape[1:] for it in tensors}) == 1:
        return torch.cat(tensors)
    fill, dtype = 0.0, tensors[0].dtype
    if are_labels:
        fill, dtype = (math.nan, dtype) if dtype.is_floating_point else (UNSCORED, torch.long)
    shape = [sum(map(len, tensors)), *map(max, zip(*shapes, strict=True))]
    joined = torch.full(shape, fill, dtype=dtype)
    for part, it in zip(joined.split(list(map(len, tensors))), tensors, strict=True):
        part[tuple(map(slice, it.shape))] = it
    return joined


def _copy(values: Values) -> Values:
    return values.clone() if isinstance(values, Tensor) else copy.copy(values)


def _only(values: Values, kept: Tensor) -> Values:
    if isinstance(values, Tensor):
        return values[kept]
    return list(itertools.compress(values, kept.tolist()))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, Tensor) and one.equal(other))
