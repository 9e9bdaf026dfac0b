"""Leaves a batch's padded positions out of error figures.

Nothing reads what a model computes there, yet those positions can hold most of an output's error.
Padding still counts in calibration and in tensor statistics, since it reaches the quantizers.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.data.batch import Batch

_MASK_NAMES = ("attention_mask", "input_mask")  # a plain "mask" may be 1 at the padding


class Padding:
    """Finds the padding in tensors of shape (samples, positions, features).

    The first two axes may also be merged. A (samples, n) tensor is left alone, because its n
    classes could equal the number of positions by chance.
    """

    def __init__(self, batch: Batch) -> None:
        self._is_real = _mask_of(batch)

    def real_positions(self, tensor: Tensor) -> Tensor | None:
        """A mask over all but the tensor's last axis, or None where it holds no padding."""
        mask = self._is_real
        if mask is None or tensor.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return None
        return mask.reshape(tensor.shape[:-1]).to(tensor.device)

    def dropped(self, tensor: Tensor) -> Tensor:
        """The tensor without its padding. All real positions are joined into one sample."""
        mask = self.real_positions(tensor)
        if mask is None:
            return tensor
        return tensor[mask].unsqueeze(0) if tensor.ndim == 3 else tensor[mask]

    def zeroed(self, tensor: Tensor) -> Tensor:
        """The tensor with zeros at its padding, which keeps its shape and its gradients."""
        mask = self.real_positions(tensor)
        return tensor if mask is None else tensor.masked_fill(~mask.unsqueeze(-1), 0)

    def by_sample(self, tensor: Tensor) -> list[Tensor]:
        """Each sample as a batch of one, at its own length."""
        mask, samples = self.real_positions(tensor), tensor.split(1)
        if mask is None or tensor.ndim != 3:
            return list(samples)
        return [sample[:, own] for sample, own in zip(samples, mask, strict=True)]


def _mask_of(batch: Batch) -> Tensor | None:
    named = batch.named
    mask = next((named[name] for name in _MASK_NAMES if name in named), None)
    if mask is None or mask.ndim != 2:
        return None
    is_real = mask == 1
    # Otherwise it is an additive mask.
    is_usual = torch.equal(is_real, mask != 0) and is_real.any(1).all()
    return is_real if is_usual and not is_real.all() else None
