"""Runs a user's module for inference without leaving a mark on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def is_quantizer(module: Any) -> bool:
    """An observer or a fake quantizer, from torch.ao or from torchao."""
    return isinstance(module, nn.Module) and hasattr(module, "calculate_qparams")


def fake_quantizer_scale(module: Any) -> Tensor | None:
    """The scale of a fake quantizer that is switched on. None for anything else."""
    enabled = getattr(module, "fake_quant_enabled", None) if is_quantizer(module) else None
    return module.scale.detach() if enabled is not None and bool(enabled) else None


def per_tensor(scale: Tensor | float | None) -> float | None:
    if isinstance(scale, Tensor):
        return float(scale) if scale.numel() == 1 else None
    return scale


@contextmanager
def frozen(root: nn.Module, fast_attention: bool = False) -> Iterator[None]:
    """Evaluation mode with observers off. Modes and buffers are put back afterwards.

    torch's fast path for transformers zeroes padded positions, and hooks and export both switch
    it off. So it is off for every figure, and only on for timing.
    """
    had_fast_attention = torch.backends.mha.get_fastpath_enabled()
    saved = [(module, module.training, dict(module._buffers)) for module in root.modules()]
    copies: dict[int, Tensor] = {}
    try:
        torch.backends.mha.set_fastpath_enabled(had_fast_attention and fast_attention)
        for module, _, buffers in saved:
            module.training = False  # not eval(): exported graphs refuse it
            for name, buffer in buffers.items():
                if buffer is not None:
                    if id(buffer) not in copies:
                        copies[id(buffer)] = buffer.detach().clone()
                    module._buffers[name] = copies[id(buffer)]
            # A fake quantizer's observer keeps updating in evaluation mode.
            switch = module._buffers.get("observer_enabled")
            if switch is not None:
                switch.zero_()
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_attention)
        for module, training, buffers in saved:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def to_cpu(tensor: Tensor) -> Tensor:
    """A dequantized copy, which later in-place operations cannot change."""
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to("cpu", copy=True)
