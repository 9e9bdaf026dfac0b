"""Greedy decoding of an encoder-decoder, by the rules of its generation config."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import from_hub

DECODER_INPUT = "decoder_input_ids"

Logits = Callable[[list[int]], Tensor]  # of shape (tokens, vocabulary)

_LONGEST_UNSTATED = 448
_UNSET_LENGTH = 20  # what transformers fills in
_OTHER_RULES = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "return_timestamps": False}


@dataclass(frozen=True)
class Greedy:
    prompt: Sequence[int | None]  # None stands for the language token, which the model detects
    ends: Sequence[int]
    longest: int  # the most tokens, including the prompt
    languages: Mapping[int, str] = field(default_factory=dict)
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()
    ignored: Sequence[str] = ()  # what the config asks for beyond greedy decoding

    def speaking(self, language: str) -> Greedy:
        tokens = {name: token for token, name in self.languages.items()}
        if language not in tokens:
            hint = did_you_mean(language, tokens) or ("It has no language tokens.")
            raise InputError(f"the model knows no language '{language}'. {hint}")
        return replace(self, prompt=[self.prompt[0], tokens[language], *self.prompt[2:]])

    def has_ended(self, tokens: Sequence[int]) -> bool:
        return len(tokens) > len(self.prompt) and tokens[-1] in self.ends

    def is_done(self, tokens: Sequence[int]) -> bool:
        return self.has_ended(tokens) or len(tokens) >= self.longest

    def choose(self, position: int, logits: Tensor) -> int:
        """The token at a position, from the logits at the position before it."""
        if position < len(self.prompt):
            forced = self.prompt[position]
            return max(self.languages, key=logits.__getitem__) if forced is None else forced
        barred = [
            *self.suppressed,
            *(self.suppressed_first if position == len(self.prompt) else ()),
        ]
        barred = [token for token in barred if token < len(logits)]
        return int(logits.index_fill(0, torch.tensor(barred).long(), -math.inf).argmax())

    def prompted(self, tokens: Sequence[int] = ()) -> list[int]:
        """The tokens, extended by the part of the prompt that needs no run of the model."""
        rest = [*self.prompt[len(tokens) :], None]
        return [*tokens, *(it for it in rest[: rest.index(None)] if it is not None)]

    def decode(self, logits: Logits) -> list[int]:
        """Decodes with one run of the model for each token."""
        tokens = self.prompted()
        while not self.is_done(tokens):
            tokens = self.prompted([*tokens, self.choose(len(tokens), logits(tokens)[-1])])
        return tokens


def generator_in(facts: ModelFacts) -> Any:
    """The transformers encoder-decoder that an eager model is or contains, or None."""
    parts = facts.module.modules() if facts.module is not None else ()
    return next((it for it in parts if getattr(it, "can_generate", bool)()), None)


def greedy_of(facts: ModelFacts) -> Greedy:
    """The decoding rules, read from the config as transformers' `generate` reads them."""
    config, own = facts.config, _generation_config(facts)

    def stated(name: str) -> Any:
        values = (getattr(owner, name, None) for owner in (own, config))
        return next((it for it in values if it is not None), None)

    if (start := stated("decoder_start_token_id")) is None:
        raise InputError("the model's config has no decoder_start_token_id to start decoding with")
    languages = {token: name.strip("<|>") for name, token in (stated("lang_to_id") or {}).items()}
    task, language = stated("task"), stated("language")
    prompt = [start, *(it for it in [stated("forced_bos_token_id")] if it is not None)]
    if languages and (task or language):
        prompt += [None, stated("task_to_id")[task or "transcribe"]]
    else:
        prompt += [token for _, token in stated("forced_decoder_ids") or ()]
        prompt = (prompt + [None] * (len(prompt) == 1)) if languages else prompt
    if (plain := stated("no_timestamps_token_id")) not in (None, prompt[-1]):
        prompt.append(plain)
    prompt = [it for it in prompt if languages or it is not None]
    length, ends = stated("max_length"), stated("eos_token_id")
    length = _LONGEST_UNSTATED if length in (None, _UNSET_LENGTH) else length
    # Whisper's length does not count its prompt.
    length += len(prompt) * (getattr(config, "model_type", None) == "whisper")
    length = len(prompt) + new if (new := stated("max_new_tokens")) else length
    greedy = Greedy(
        prompt,
        [ends] if isinstance(ends, int) else ends or (),
        min(length, stated("max_target_positions") or length),
        languages,
        getattr(own, "suppress_tokens", None) or (),
        getattr(own, "begin_suppress_tokens", None) or (),
        [name for name, off in _OTHER_RULES.items() if stated(name) not in (None, off)],
    )
    if not (languages and language):
        return greedy
    codes = plugins.locate("transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE")
    return greedy.speaking(codes.get(language.lower(), language.lower().strip("<|>")))


def _generation_config(facts: ModelFacts) -> Any:
    if (module := generator_in(facts)) is not None:
        return module.generation_config
    options = {k: it for k, it in facts.hub_options.items() if k != "trust_remote_code"}
    try:
        return from_hub("GenerationConfig", facts.hub_name or "", options)
    except OSError:  # older models keep it in their config
        return facts.config
