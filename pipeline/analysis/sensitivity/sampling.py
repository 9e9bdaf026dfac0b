"""Chooses a weighted subset of the samples that represents all of them.

Half of the subset is the samples with the largest error, so a layer that ruins one sample in a
thousand is still seen. The others are drawn in proportion to their error and signal, and each is
weighted by the inverse of its probability, as in Horvitz and Thompson's estimator (1952).
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

_HUGE = 1e100  # stands for an infinite error
_LEAST_SHARE = 1e-9


def representatives(energies: Mapping[int, tuple[float, float]], count: int) -> dict[int, float]:
    """Chooses `count` samples, each with its weight. `energies` has each sample's signal and
    error."""
    table = torch.tensor(list(energies.values()), dtype=torch.float64).clamp_max(_HUGE)
    shares = (table / table.sum(0)).nan_to_num(0).sum(1) + _LEAST_SHARE
    order = table[:, 1].argsort(stable=True)
    certain = torch.zeros(len(table), dtype=torch.bool)
    # Where the total error is large, one layer's error can be far larger still, if others cancel
    # it.
    certain[order[len(order) - count // 2 :]] = True
    while True:
        chances = shares * (count - certain.sum()) / shares[~certain].sum()
        if not (more := (chances >= 1) & ~certain).any():
            break
        certain |= more
    # Evenly spaced along the order of the errors, which is steadier than a random draw.
    marks = (chances.where(~certain, 0)[order].cumsum(0) + 0.5).floor()
    chosen = certain.clone()
    chosen[order] |= marks.diff(prepend=marks.new_zeros(1)) > 0
    rows = zip(energies, chosen.tolist(), chances.where(~certain, 1).tolist(), strict=True)
    return {index: 1 / chance for index, is_chosen, chance in rows if is_chosen}
