"""Runs a user's module for inference without changing it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.batch import raw_bytes

_SUMMARY_DEPTH = 2  # a module's attributes, and what its lists and tables hold


def is_quantizer(module: Any) -> bool:
    """An observer or a fake quantizer, from torch.ao or from torchao."""
    if not isinstance(module, nn.Module):
        return False
    return hasattr(module, "calculate_qparams") or is_torchao_fake_quantizer(module)


def is_torchao_fake_quantizer(module: nn.Module) -> bool:
    """Whether it is one of the fake quantizers that torchao's `quantize_` inserts for QAT."""
    return type(module).__module__ == "torchao.quantization.qat.fake_quantizer"


def is_dynamic_quantizer(module: nn.Module) -> bool:
    if is_torchao_fake_quantizer(module):
        return bool(getattr(module.config, "is_dynamic", True))
    return bool(getattr(module, "is_dynamic", False))


def has_seen_data(quantizer: nn.Module) -> bool:
    """Whether the quantizer is calibrated. An observer with a fixed range always is."""
    observer: Any = getattr(quantizer, "activation_post_process", quantizer)
    low, high = getattr(observer, "min_val", None), getattr(observer, "max_val", None)
    if not (isinstance(low, Tensor) and isinstance(high, Tensor)):
        return True
    return bool(low.numel()) and not bool((low > high).any())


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
    """Evaluation mode with observers off. Modes and buffers are restored afterwards.

    torch's fast path for transformers zeroes padded positions, and both hooks and export switch it
    off. To keep figures consistent, it is off everywhere except in timings.
    """
    had_fast_attention = torch.backends.mha.get_fastpath_enabled()
    saved = [(module, module.training, dict(module._buffers)) for module in root.modules()]
    attributes = {m: dict(vars(m)) for m, _, _ in saved if is_torchao_fake_quantizer(m)}
    learners = _must_observe(root)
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
            if switch is not None and module not in learners:
                switch.zero_()
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_attention)
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
        for module, training, buffers in saved:
            module.training = training
            module._buffers.clear()
            module._buffers.update(buffers)


def state_summary(root: nn.Module) -> list[Any]:
    """A snapshot that changes whenever the module's tensors, attributes, children or hooks do."""

    def summary(value: Any, depth: int) -> Any:
        is_dense = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
        if is_dense and not (value.is_quantized or value.is_meta):
            return value.shape, value.dtype, zlib.crc32(raw_bytes(value))
        if isinstance(value, dict | list | tuple) and depth < _SUMMARY_DEPTH:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(repr(key), summary(item, depth + 1)) for key, item in items]
        return value if isinstance(value, int | float | str | None) else id(value)

    return [summary(vars(part), 0) for part in root.modules()]


def _must_observe(root: nn.Module) -> set[nn.Module]:
    """The fake quantizers that have no scale unless they observe: dynamic ones, and a weight's
    before its first call."""
    return {
        module
        for path, module in root.named_modules()
        if "observer_enabled" in module._buffers
        and (
            is_dynamic_quantizer(module)
            or (_rounds_weight(path, module) and not has_seen_data(module))
        )
    }


def _rounds_weight(path: str, quantizer: nn.Module) -> bool:
    return path.endswith("weight_fake_quant") or bool(getattr(quantizer, "is_per_channel", False))


@contextmanager
def replaced(module: nn.Module, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Temporarily replaces a method on one module instance."""
    attributes = vars(module)
    own = {method: attributes[method]} if method in attributes else {}
    attributes[method] = stand_in
    try:
        yield
    finally:
        del attributes[method]
        attributes.update(own)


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
    if tensor.is_quantized:  # it is channels-last, and bytes reorder faster than floats
        return tensor.contiguous().dequantize()
    return tensor.detach().to("cpu", copy=True)
