"""The key-value cache of a language model's file, and the inputs that follow from its tokens."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec

TOKENS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
PAD_RIGHT = "this attention needs each text at the start of its row: pad the data on the right."
_PAST = re.compile(r"past_key_values(\.\d+\.(?:key|value))")

# Maps each cache input's name to a tensor of shape (samples, heads, tokens, head size).
Past = Mapping[str, Tensor]


def cache_names(graph: ir.Graph) -> dict[str, str]:
    """For each input of the cache, the output that gives it back with the new tokens."""
    inputs, outputs = ([str(it.name) for it in side] for side in (graph.inputs, graph.outputs))
    found = filter(None, map(_PAST.fullmatch, inputs if TOKENS in inputs else ()))
    return {it[0]: f"present{it[1]}" for it in found if f"present{it[1]}" in outputs}


def has_grouped_attention(proto: onnx.ModelProto) -> bool:
    """Whether it uses GroupQueryAttention, which reads only each text's length from the mask."""
    return any(node.op_type == "GroupQueryAttention" for node in proto.graph.node)


def is_right_padded(mask: Tensor) -> bool:
    return bool((mask.bool().int().diff() <= 0).all())


def unmasked(batch: Batch) -> Batch:
    """Sets the mask to ones, since GroupQueryAttention gives arbitrary results at masked positions.

    That is safe, because no token attends to the padding after it.
    """
    given = dict(batch.named)
    if not is_right_padded(given[MASK]):
        raise InputError(PAD_RIGHT)
    given[MASK] = torch.ones_like(given[MASK])
    return replace(batch, inputs=tuple(given.values()))


def completed(batch: Batch, specs: Sequence[InputSpec], past: Past | None = None) -> Batch:
    """Adds the mask, positions and cache that a language model takes, if the batch has none.

    Without a `past`, the tokens are the first of their texts.
    """
    given = batch.named or ({TOKENS: batch.inputs[0]} if len(batch.inputs) == 1 else {})
    missing = [spec for spec in specs if spec.name not in given]
    if TOKENS not in given or given[TOKENS].ndim != 2 or not missing:
        return batch
    given, (samples, count) = given | dict(past or {}), given[TOKENS].shape
    before = next((it.shape[2] for name, it in given.items() if _PAST.fullmatch(name)), 0)
    mask = given.get(MASK, torch.ones(samples, before + count, dtype=torch.int64))
    known = {MASK: mask, POSITIONS: (mask.cumsum(1) - 1).relu()[:, -count:]}
    known["use_cache_branch"] = torch.tensor([before > 0])  # for optimum's merged decoders
    for spec in (spec for spec in missing if spec.name not in given):
        if _PAST.fullmatch(spec.name):
            given[spec.name] = _empty(spec, samples)
        elif spec.name in known:
            given[spec.name] = known[spec.name]
    taken = [spec.name for spec in specs if spec.name in given]
    return replace(batch, inputs=tuple(map(given.__getitem__, taken)), names=tuple(taken))


def _empty(spec: InputSpec, samples: int) -> Tensor:
    _, heads, tokens, width = spec.shape if len(spec.shape or ()) == 4 else (None,) * 4  # type: ignore[misc]
    if heads is None or width is None or tokens is not None:
        raise InputError(
            f"the cache '{spec.name}' must have the shape [batch, heads, any length, head size], "
            "with fixed numbers for the heads and their size. Export the model again, with a "
            "cache that grows."
        )
    return torch.zeros(samples, heads, 0, width, dtype=spec.dtype)
