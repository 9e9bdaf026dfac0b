"""Pools a model's output into one vector for each sample, as sentence-transformers does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.data.embeddings.config import Module
from pipeline.metrics.padding import Padding

Step = Callable[[Tensor], Tensor]

POOLINGS = {
    "mean": "the mean over real tokens",
    "cls": "the first token",
    "max": "the maximum over real tokens",
    "lasttoken": "the last real token",
    "weightedmean": "the mean over real tokens, weighted by position",
    "mean_sqrt_len_tokens": "the sum over real tokens, divided by the root of their number",
}


def real_tokens(states: Tensor, batch: Batch) -> Tensor | None:
    """A mask of the tokens that are not padding, or None if no input is an attention mask.

    A mask without a usual name is recognised by its values, which are ones and then zeros.
    """
    if (named := Padding(batch).real_positions(states)) is not None:
        return named
    for tensor in (it for it in batch.inputs if it.shape == states.shape[:2]):
        is_real = tensor == 1
        if is_real[:, 0].all() and is_real.cumprod(1).equal(tensor.long()):
            return is_real.to(states.device)
    return None


def pooled(states: Tensor, batch: Batch, modes: Sequence[str], skipped: int = 0) -> Tensor:
    """Pools states of shape (samples, tokens, features), without the first `skipped` tokens."""
    is_real = real_tokens(states, batch)
    if is_real is None:
        is_real = states.new_ones(states.shape[:2], dtype=torch.bool)
    positions = (is_real.cumsum(1) * is_real).unsqueeze(2)  # from 1, and 0 at padding
    counts = positions > skipped
    states = states.masked_fill(~counts, 0)

    def weighted(weights: Tensor) -> Tensor:
        return (states * weights).sum(1) / weights.sum(1).clamp_min(1)

    ways = {
        "mean": lambda: weighted(counts),
        "cls": lambda: weighted(positions == skipped + 1),
        "max": lambda: states.masked_fill(~counts, -torch.inf).amax(1),
        "lasttoken": lambda: weighted(positions == positions.amax(1, keepdim=True)),
        "weightedmean": lambda: weighted(positions * counts),
        "mean_sqrt_len_tokens": lambda: weighted(counts) * counts.sum(1).sqrt(),
    }
    return torch.cat([ways[mode]() for mode in modes], 1)


def steps_after_pooling(modules: Sequence[Module]) -> list[Step]:
    kinds = [it.kind for it in modules if it.kind != "Dropout"]
    for kind in (*kinds[: kinds.index("Pooling")], *{*kinds} - {"Pooling", "Dense", "Normalize"}):
        raise InputError(
            f"the model's sentence-transformers config has a {kind} module that is not supported. "
            "Make the model return its final vectors, or pool without that module: "
            "'task={name:embedding,pooling:mean}'"
        )
    steps = (it for it in modules if it.kind in ("Dense", "Normalize"))
    return [_dense(it) if it.kind == "Dense" else unit for it in steps]


def unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def _dense(module: Module) -> Step:
    path = module.config.get("activation_function", "torch.nn.Tanh")
    kind: Any = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"the activation {path} of the model's Dense module is not in torch.nn")
    activation = kind().requires_grad_(False)

    def step(vectors: Tensor) -> Tensor:
        own = {name: it.to(vectors) for name, it in module.weights.items()}
        if vectors.shape[1] != (width := own["linear.weight"].shape[1]):
            raise InputError(
                f"the Dense module in the sentence-transformers config takes {width} values, and "
                f"pooling gives {vectors.shape[1]}. Is that the config of this model?"
            )
        found = activation(functional.linear(vectors, own["linear.weight"], own.get("linear.bias")))
        if not module.config.get("use_residual"):
            return found
        return found + (vectors @ own["residual.weight"].T if "residual.weight" in own else vectors)

    return step
