"""The text that language models write after a few prompts, with greedy decoding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from pipeline.core import progress
from pipeline.core.errors import InputError, describe
from pipeline.core.results import Row
from pipeline.data.text.causal import tokenizing_of
from pipeline.data.text.windows import token_inputs
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.tasks.base import Task

# Each prompt has two forms: a text to continue, and a request to a chat model.
_PROMPTS = (
    ("The ferry left the island at dawn, and", "Begin a story about a ferry that leaves at dawn."),
    ("Question: Why does ice float on water?\nAnswer:", "Why does ice float on water?"),
    ("def count_vowels(word):\n", "Write a Python function that counts the vowels in a word."),
)
_FOUND = ("text", "reference_text", "common_text", "first_difference", "token", "reference_token")


def continuation_table(models: Mapping[str, Model], task: Task, count: int) -> dict[str, list[Row]]:
    """A row for each prompt and each model except the first, which is the reference."""
    writes = task.name == "language_model" and count and len(models) > 1
    return {"continuations": list(_rows(models, task, count))} if writes else {}


def _rows(models: Mapping[str, Model], task: Task, count: int) -> Iterator[Row]:
    reference, *others = models
    own = tokenizing_of(task.evidence.data.source)
    limits = [task.evidence.facts.most_tokens, *map(_fixed_length, models.values())]
    for opening, request in progress.track(_PROMPTS, "writing", len(_PROMPTS)):
        prompt, expected = request if own and own.has_chat_template else opening, None
        for name in others:
            row: Row = {"model": name, "reference": reference, "prompt": prompt}
            row |= dict.fromkeys((*_FOUND, "reason"))
            try:
                if own is None:
                    raise InputError("there is no tokenizer. Name one with data.preprocess")
                ids = own.start + own.plain(prompt)
                if own.has_chat_template:
                    ids = own.plain(own.chat([{"role": "user", "content": prompt}], to_answer=True))
                steps = min([count, *(it - len(ids) for it in limits if it)])
                if steps < 1:
                    raise InputError(
                        "the prompt is as long as the model's context, so there is no room to "
                        "continue it"
                    )
                expected = expected or _greedy(models[reference], task, ids, steps, own.end)
                found = _greedy(models[name], task, ids, steps, own.end)
            except Exception as error:  # the model's scores are still valid
                yield row | {"reason": describe(error)}
                continue
            same = _alike(found, expected)
            texts = [own.decoded(it) for it in (found, expected)]
            row |= {"text": texts[0], "reference_text": texts[1]}
            row["common_text"] = texts[0][: _alike(*texts, own.decoded(found[:same]))]
            if found != expected:
                row |= {"first_difference": same, "token": own.decoded(found[same : same + 1])}
                row["reference_token"] = own.decoded(expected[same : same + 1])
            yield row


def _alike(*sides: Sequence[object]) -> int:
    """The length of the sequences' common prefix."""
    columns = enumerate(zip(*sides, strict=False))
    return next((at for at, it in columns if len(set(it)) > 1), min(map(len, sides)))


def _fixed_length(model: Model) -> int | None:
    shapes = (list(it.shape or ()) for it in getattr(model, "inputs", ()))
    return next((it[1] for it in shapes if len(it) == 2), None)


def _greedy(model: Model, task: Task, prompt: list[int], steps: int, end: list[int]) -> list[int]:
    """The tokens that follow a prompt. A model without a cache reruns all the earlier tokens."""
    ids, past, like = list(prompt), None, task.evidence.batch
    names = like.names or ("input_ids", "attention_mask")[: len(like.inputs)]
    for _ in range(steps):
        if isinstance(model, OnnxModel) and model.cache_names:
            logits, past = model.step(torch.tensor([ids[-1:] if past else ids]), past)
        else:
            padded = ids + [0] * ((_fixed_length(model) or 0) - len(ids))  # no token looks ahead
            inputs = tuple(it[None] for it in token_inputs(torch.tensor(padded), names))
            outputs = model.run(replace(like, inputs=inputs, labels=None))
            logits = outputs.get(task.paths[0], next(iter(outputs.values())))[:, : len(ids)]
        ids.append(int(logits[0, -1].argmax()))
        if ids[-1:] == end:
            break
    return ids[len(prompt) :]
