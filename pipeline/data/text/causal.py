"""Tells a language model from others that read text."""

from __future__ import annotations

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Source
from pipeline.data.embeddings.outputs import is_feature, named_outputs
from pipeline.data.reading import Reading
from pipeline.data.text.tokenizing import Tokenizing


def are_next_tokens(name: str, output: Tensor, batch: Batch) -> bool:
    """Whether an output can be logits, with a row for each position."""
    ids = batch.token_ids
    fits = output.ndim == 3 and output.shape[:2] == ids.shape and not ids.is_floating_point()
    return fits and output.is_floating_point() and not is_feature(name)


def tokenizing_of(source: Source) -> Tokenizing | None:
    """The source's tokenizer, or None. Arrays of token ids may come without one."""
    try:
        return source.reading.tokenizing if source.reading else None
    except InputError:
        return None


def reads_windows(reading: Reading) -> bool:
    """Whether text is cut into windows.

    With labels, pairs or a prompt, each text stays a sample.
    """
    if any(it is not None for it in (reading.label, reading.pairs, reading.prompt)):
        return False
    if not (facts := reading.facts).is_causal or facts.is_transformers:
        return facts.is_causal
    if facts.model is None:
        return facts.embedding_config is None
    # The config may describe the same network with another head, so run the model to check.
    inputs = reading.tokenizing(["a text"])
    batch = Batch(tuple(it.unsqueeze(0) for it in inputs.values()), tuple(inputs))
    try:
        return are_next_tokens(*next(iter(named_outputs(facts.model, batch).items())), batch)
    except Exception:  # a later stage reports why the model does not run
        return True
