"""Shows a detection model's FrozenBatchNorm as the BatchNorm that it is, so that it can fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.state import replaced

_TENSORS = ("running_mean", "running_var", "weight", "bias")


@contextmanager
def as_batch_norms(root: nn.Module) -> Iterator[None]:
    """torchvision, timm and transformers write theirs as a multiplication and an addition."""
    with ExitStack() as stack:
        for module in root.modules():
            if "FrozenBatchNorm" in type(module).__name__ and _is_batch_norm(module):
                stack.enter_context(replaced(module, "forward", _batch_norm_of(module)))
        yield


def _batch_norm_of(module: Any) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        mean, var, weight, bias = (getattr(module, name) for name in _TENSORS)
        eps = getattr(module, "eps", 1e-5)
        return nn.functional.batch_norm(x, mean, var, weight, bias, eps=eps)

    return forward


def _is_batch_norm(module: Any) -> bool:
    """Some also apply an activation, or use another epsilon, so a probe decides."""
    if not all(isinstance(getattr(module, name, None), Tensor) for name in _TENSORS):
        return False
    steps = torch.tensor([-3.0, -1.0, 0.5, 3.0]).to(module.running_var).reshape(1, 1, 2, 2)
    probe = module.running_mean.reshape(1, -1, 1, 1) + steps
    with torch.no_grad():
        own, plain = module.forward(probe.clone()), _batch_norm_of(module)(probe)
    gap = (own - plain).abs().amax((0, 2, 3))
    return bool((gap <= 1e-4 * plain.abs().amax((0, 2, 3))).all())
