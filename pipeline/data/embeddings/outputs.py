"""Tells embeddings from other outputs, for reading pairs of texts and for `task=auto`."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.batch import Batch
from pipeline.data.model_facts import ModelFacts

_POOLED = re.compile(r"(^|[\W_])(embed(s|dings?)?|pooler_output|pooled_output)[\W\d]*$", re.I)
_OF_TOKENS = re.compile(r"(hidden_states?|token_embeddings|sequence_output)[\W\d]*$", re.I)
_OF_A_HEAD = re.compile(r"logits|scores|probs|probabilities", re.I)
_BY_PRODUCTS = re.compile(r"attention|past_key_values|present|input_ids|extract_features")
_LEAST_WIDTH = 8  # a direction or a rotation has unit length too
_ROUNDING = 2e-3  # how far a unit length can be off in float16


def is_feature(name: str) -> bool:
    return bool(_POOLED.search(name) or _OF_TOKENS.search(name))


def is_bare(class_name: str) -> bool:
    """Whether a class of transformers has no head."""
    return class_name.endswith("Model") and not re.search("For[A-Z]|Head", class_name)


def is_by_product(name: str, output: Tensor, embedding: Tensor) -> bool:
    """Whether an output is a side result, and not that of a head which the model exists for."""
    is_alike = output.shape[-1:] == embedding.shape[-1:] and not _OF_A_HEAD.search(name)
    return is_alike or is_feature(name) or bool(_BY_PRODUCTS.search(name))


def could_be_embedding(outputs: Mapping[str, Tensor]) -> bool:
    """Whether the first of these outputs, which are keyed by name, could be an embedding."""
    first = next(iter(outputs.values()))
    is_alone = all(is_by_product(name, it, first) for name, it in outputs.items())
    return is_alone and first.is_floating_point() and first.ndim > 1


def why_embedding(name: str, output: Tensor, facts: ModelFacts) -> str | None:
    """The reason to take an output for an embedding, from its name or the model's config."""
    if is_feature(name):
        return f"its output is {name}"
    if facts.timm_config and facts.class_count == 0 and output.ndim == 2:
        return "it is a timm model with no classifier"
    return None


def why_like_embedding(output: Tensor, facts: ModelFacts) -> str | None:
    """The reason to take an output for an embedding, from its shape and values."""
    if output.shape[-1] < _LEAST_WIDTH:
        return None
    if output.ndim <= 3 and output.shape[-1] == getattr(facts.config, "hidden_size", None):
        return "its output has the width of its hidden states"
    values = output.float()
    is_unit = output.ndim == 2 and bool(((values.norm(dim=1) - 1).abs() < _ROUNDING).all())
    # A confident classifier's probabilities have unit length too, but they also add up to 1.
    if is_unit and bool((values.abs().sum(1) > 1.5).all()):
        return "its output rows have unit length"
    return None


def gives_embeddings(facts: ModelFacts, batch: Callable[[], Batch]) -> bool:
    """Whether the model gives embeddings. A user's model is run, as its config may omit a head."""
    if type(facts.module).__module__.startswith("transformers.models."):
        return is_bare(type(facts.module).__name__)
    if facts.model is None:
        named = getattr(facts.config, "architectures", None) or ()
        return any(map(is_bare, named)) or facts.embedding_config is not None
    try:
        outputs = named_outputs(facts.model, batch())
        name, first = next(iter(outputs.items()))
    except Exception:  # a later stage reports why the model does not run
        return False
    return could_be_embedding(outputs) and bool(
        why_embedding(name, first, facts) or why_like_embedding(first, facts)
    )


def named_outputs(model: Any, batch: Batch) -> dict[str, Tensor]:
    if not isinstance(model, nn.Module):
        outputs = model.run(batch)
        return {model.output_name(path): it for path, it in outputs.items()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        module = copy.deepcopy(model).to("cpu", torch.float32).eval()
        try:
            found = module(**dict(zip(batch.names or (), batch.inputs, strict=True)))
        except TypeError:  # the model has other names for its inputs
            found = module(*batch.inputs)
    if not isinstance(found, Mapping):
        found = dict(enumerate(found if isinstance(found, tuple | list) else [found]))
    return {str(name): it for name, it in found.items() if isinstance(it, Tensor)}
