"""The attention, rotary and norm operators of language models as torch functions.

As in `onnx_functions`, a function is used only if it gives the same result as the runtime.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is (samples, heads, tokens, values), and the angles are (..., tokens, pairs)."""
    cos, sin, width = cos.unsqueeze(-3), sin.unsqueeze(-3), 2 * cos.shape[-1]
    part = x[..., :width]
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


def _rotary(x: Tensor, *given: Any, interleaved: int = 0, num_heads: int = 0, **_: Any) -> Tensor:
    """Rotary embedding. ONNX's operator takes the positions last, and onnxruntime's takes them
    first."""
    cos, sin = (it for it in given if it is not None and it.is_floating_point())
    for positions in (it for it in given if it is not None and not it.is_floating_point()):
        cos, sin = cos[positions], sin[positions]
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    found = _rotated(heads, cos, sin, interleaved)
    return found if x.ndim == 4 else found.transpose(1, 2).flatten(2)


def _attended(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, window: int, given: dict[str, Any]
) -> Tensor:
    """A `window` of 0 lets a token see all others, and one of -1 all that came before it."""
    scale, cap = given.get("scale") or query.shape[-1] ** -0.5, given.get("softcap")
    is_plain = mask is None and window < 0 and not cap and key.shape[2] == query.shape[2]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.finfo(query.dtype).min)
    if window and not is_plain:
        places = torch.arange(key.shape[2])
        back = places[-query.shape[2] :, None] - places
        is_hidden = (back < 0) | (back >= (window if window > 0 else len(places)))
        mask = torch.where(is_hidden, -torch.inf, 0.0 if mask is None else mask)
    if not cap:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_plain, scale=scale, enable_gqa=True
        )
    key, value = (it.repeat_interleave(query.shape[1] // it.shape[1], 1) for it in (key, value))
    scores = (query @ key.mT * (scale / cap)).tanh() * cap
    return (scores if mask is None else scores + mask).softmax(-1) @ value


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def _group_query_attention(query: Tensor, *others: Any, **given: Any) -> tuple[Tensor, ...]:
    key, value, past_key, past_value, _, _, cos, sin, *_ = (*others, None, None)
    counts = given["num_heads"], *[given["kv_num_heads"]] * 2
    if key is None:
        query, key, value = _heads(query, sum(counts)).split(counts, 1)
    query, key, value = map(_heads, (query, key, value), counts)
    if given.get("do_rotary"):
        start = 0 if past_key is None else past_key.shape[2]
        angles = [it[start : start + query.shape[2]] for it in (cos, sin) if it is not None]
        interleaved = given.get("rotary_interleaved", 0)
        query, key = (_rotated(it, angles[0], angles[1], interleaved) for it in (query, key))
    key, value = _after(past_key, key), _after(past_value, value)
    found = _attended(query, key, value, None, given.get("local_window_size", -1), given)
    return found.transpose(1, 2).flatten(2), key, value


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **given: Any) -> Any:
    mask, past_key, past_value, *_ = (*others, None, None, None)
    key, value = (_heads(it, given.get("kv_num_heads", 0)) for it in (key, value))
    key, value = _after(past_key, key), _after(past_value, value)
    heads = _heads(query, given.get("q_num_heads", 0))
    found = _attended(heads, key, value, mask, -given.get("is_causal", 0), given)
    return found if query.ndim == 4 else found.transpose(1, 2).flatten(2), key, value


def _rms_norm(x: Tensor, weight: Tensor, *, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, epsilon)


def _skip_rms_norm(x: Tensor, skip: Tensor, weight: Tensor, bias: Any = None, **given: Any) -> Any:
    total = x + skip if bias is None else x + skip + bias
    return _rms_norm(total, weight, **given), None, None, total


def _skip_layer_norm(x: Tensor, skip: Tensor, weight: Tensor, *others: Any, **given: Any) -> Any:
    shift, bias, *_ = (*others, None, None)
    total = x + skip if bias is None else x + skip + bias
    found = functional.layer_norm(total, weight.shape, weight, shift, given.get("epsilon", 1e-12))
    return found, None, None, total


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query_attention,
    "RMSNormalization": _rms_norm,
    "RotaryEmbedding": _rotary,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
