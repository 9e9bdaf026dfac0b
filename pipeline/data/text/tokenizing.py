"""Turns one text, or a pair, into a model's inputs."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.embeddings.config import EmbeddingConfig
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import TOKENIZER_FILES, fetching, from_hub

_SHORTEST_BUCKET = 16
_LONGEST_UNSTATED = 512  # tokens, for a model and a tokenizer that state no limit
_NO_LIMIT = 10**6  # a tokenizer without a limit states a huge one
_USUAL_ORDER = ("input_ids", "attention_mask", "token_type_ids")
_OTHER_NAMES = {
    "attention_mask": ("mask", "input_mask", "attn_mask"),
    "token_type_ids": ("segment_ids", "type_ids"),
}


def other_name(output: str, inputs: Sequence[str]) -> str | None:
    """The model's input that takes this tokenizer output under another name, or None."""
    return next((name for name in _OTHER_NAMES.get(output, ()) if name in inputs), None)


class Tokenizing:
    """Tokenizes texts for one model. A text's inputs never depend on the rest of its batch.

    Padding goes on the right whatever the tokenizer's `padding_side`, so that tokens keep their
    positions. Outputs that the model does not take are dropped.
    """

    def __init__(self, facts: ModelFacts, max_length: int | None) -> None:
        self._facts = facts
        self._tokenizer, self.origin = _tokenizer(facts)
        self._is_hub = hasattr(self._tokenizer, "pad_token_id")
        shapes = (spec.shape for spec in facts.specs if spec.shape and len(spec.shape) == 2)
        own_length = next((shape[1] for shape in shapes), None)
        limit = self._models_limit()
        if max_length and limit and max_length > limit:
            raise InputError(f"max_length is {max_length}, but the model takes {limit} tokens")
        self.longest = max_length or own_length or limit or _LONGEST_UNSTATED
        self._is_length_given = bool(max_length)
        self._prompt, self._lower_case = "", False
        self.largest_batch = 1 if facts.lacks_pad_token else None
        # Left padding shifts the tokens' positions, and right padding occupies the last position.
        # So a model that may read the last position gets no padding, unless its length is fixed.
        self._reads_last = (
            facts.lacks_pad_token or getattr(facts.config, "summary_type", None) == "last"
        )
        asks_for_left = getattr(self._tokenizer, "padding_side", "right") == "left"
        may_read_last = self._reads_last or (asks_for_left and not facts.is_transformers)
        self._is_padded = bool(own_length) or not may_read_last
        self.fixed_length = (max_length or own_length) if self._is_padded else None
        self.notes = []
        if not self._is_padded:
            self.notes.append("the texts are not padded, as the model may read the last position")
        if self.largest_batch:
            self.notes.append("the model has no pad token, so it is given one text at a time")

    def follow(self, config: EmbeddingConfig) -> None:
        """Prepares texts as an embedding model's config says."""
        self._prompt, self._lower_case = config.prompt, config.lower_case
        if config.max_length and not self._is_length_given:
            most = self.fixed_length or self._facts.most_tokens or config.max_length
            self.longest = min(config.max_length, most)
        if config.prompt:
            self.notes.append(f"each text starts with the prompt {config.prompt!r}")

    @property
    def prompt_tokens(self) -> int:
        """How many tokens the prompt has, including the special tokens before it."""
        if not self._prompt:
            return 0
        ids = self._encoded([""])["input_ids"].tolist()
        return len(ids) - (ids[-1] in getattr(self._tokenizer, "all_special_ids", ()))

    def __call__(self, texts: Sequence[str]) -> dict[str, Tensor]:
        inputs = self._taken(self._encoded(texts))
        length = len(next(iter(inputs.values())))
        if length > self.longest or not length:
            raise InputError(
                f"a text of {len(texts[0])} characters gives {length} tokens, and there must "
                f"be from 1 to {self.longest}. Check `max_length` and the tokenizer."
            )
        # Without a mask the model would read the padding as text.
        is_bucketed = self._is_padded and "attention_mask" in inputs
        missing = (self.fixed_length or (self._bucket(length) if is_bucketed else length)) - length
        sides = (missing, 0) if self._reads_last else (0, missing)
        padded = {
            name: functional.pad(ids, sides, value=self._pad_token if name == "input_ids" else 0)
            for name, ids in inputs.items()
        }
        if any(spec.name == "position_ids" for spec in self._facts.specs):
            positions = (torch.arange(length + missing) - sides[0]).clamp(min=0)
            padded.setdefault("position_ids", positions + self._facts.first_position)
        elif sides[0] and self._facts.lacks_pad_token:
            raise InputError(
                f"the model takes exactly {self.fixed_length} tokens, and has no pad token to "
                "find where a shorter text ends. Set pad_token_id in its config and export again."
            )
        if self._facts.decoder_start is not None:
            padded["decoder_input_ids"] = torch.tensor([self._facts.decoder_start])
        return padded

    def first_tokens(self, texts: Sequence[str], ends: Sequence[int] = ()) -> Tensor | None:
        """For each position of the inputs, the number of the word that starts there, or -1.

        `ends` gives the character at which each word ends. By default the tokenizer splits the
        words.
        """
        if not getattr(self._tokenizer, "is_fast", False):
            return None
        encoded = self._tokenizer(*texts, truncation=True, max_length=self.longest)
        words = encoded.word_ids()
        if ends:
            spans = zip(words, encoded.encodings[0].offsets, strict=True)
            words = [word if word is None else bisect.bisect(ends, span[0]) for word, span in spans]
        firsts = [-1 if it in (None, before) else it for before, it in pairwise([None, *words])]
        missing = len(next(iter(self(texts).values()))) - len(firsts)
        sides = (missing, 0) if self._reads_last else (0, missing)
        return functional.pad(torch.tensor(firsts), sides, value=-1)

    def pieces(self, texts: Sequence[str]) -> list[str]:
        """The text of each token, with a leading space if it starts a word. Padding gives ""."""
        if not self._is_hub:
            return []
        own = self._tokenizer
        silent = set(own.all_special_tokens) - {own.unk_token}
        return [
            "" if it in silent else own.convert_tokens_to_string(["a", it]).removeprefix("a")
            for it in own.convert_ids_to_tokens(self(texts)["input_ids"].tolist())
        ]

    def plain(self, text: str) -> list[int]:
        """All the tokens of a text, without special tokens and without truncation."""
        options = {"add_special_tokens": False, "verbose": False} if self._is_hub else {}
        encoded = self._tokenizer(text, **options)
        ids = encoded["input_ids"] if isinstance(encoded, Mapping) else encoded
        return torch.as_tensor(ids).flatten().tolist()

    def decoded(self, ids: Sequence[int]) -> str:
        """A user's function cannot decode, so its tokens show as numbers."""
        if not self._is_hub:
            return "".join(f" {it}" for it in ids)
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def start(self) -> list[int]:
        """The token that the tokenizer puts before each text, if any."""
        first = self._tokenizer("a")["input_ids"][:1] if self._is_hub else []
        return first if first != self.plain("a")[:1] else []

    @property
    def end(self) -> list[int]:
        """The tokens that separate one document from the next."""
        token = getattr(self._tokenizer, "eos_token_id", None)
        return self.plain("\n\n") if token is None else [token]

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._tokenizer, "chat_template", None))

    def chat(self, turns: Sequence[Mapping[str, Any]], to_answer: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=to_answer
        )

    def _encoded(self, texts: Sequence[str]) -> dict[str, Tensor]:
        texts = [self._prompt + text for text in texts]
        texts = [text.lower() for text in texts] if self._lower_case else texts
        if self._is_hub:
            wants_types = any(spec.name == "token_type_ids" for spec in self._facts.specs)
            encoded = self._tokenizer(
                *texts,
                truncation=True,
                max_length=self.longest,
                return_attention_mask=True,
                return_token_type_ids=wants_types or None,
            )
            return {name: torch.tensor(ids, dtype=torch.long) for name, ids in encoded.items()}
        encoded = self._tokenizer(*texts)
        named = encoded if isinstance(encoded, Mapping) else {"input_ids": encoded}
        return {name: torch.as_tensor(ids).flatten()[: self.longest] for name, ids in named.items()}

    def _taken(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self._is_hub:
            return inputs
        # A model with other input names gets them by position, so the order must be the usual one.
        inputs = {name: inputs[name] for name in _USUAL_ORDER if name in inputs} | inputs
        names = self._facts.input_names
        if names is None:
            return inputs
        if "input_ids" not in names:
            return dict(list(inputs.items())[: len(names)])
        return {
            name: ids for name, ids in inputs.items() if name in names or other_name(name, names)
        }

    def _bucket(self, length: int) -> int:
        return min(max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length()), self.longest)

    @cached_property
    def _pad_token(self) -> int:
        """The pad token.

        The model's wins over the tokenizer's, as a classifier finds the end by it.
        """
        stated = (
            getattr(self._facts.config, "pad_token_id", None),
            getattr(self._tokenizer, "pad_token_id", None),
            getattr(self._tokenizer, "eos_token_id", None),
        )
        known = (token for token in stated if self._is_hub and token is not None and token >= 0)
        return next(known, 0)

    def _models_limit(self) -> int | None:
        stated = (getattr(self._tokenizer, "model_max_length", None), self._facts.most_tokens)
        return min(
            (int(limit) for limit in stated if limit and 0 < limit < _NO_LIMIT), default=None
        )


def _tokenizer(facts: ModelFacts) -> tuple[Any, str]:
    if callable(facts.own_preprocess):
        return facts.own_preprocess, plugins.name_of(facts.own_preprocess)
    if facts.own_preprocess is not None or facts.hub_name is None:
        raise InputError(
            "text needs a tokenizer, and the model names none. Give a Hugging Face model as the "
            "data's `model`, or set its `preprocess` to the name or folder of one, or to the "
            "dotted path of a function from a text to token ids."
        )
    return hub_tokenizer(facts), f"the tokenizer of {facts.hub_name}"


def hub_tokenizer(facts: ModelFacts) -> Any:
    assert facts.hub_name is not None
    with fetching(facts.hub_name, "the tokenizer of", "Or set the data's `preprocess`."):
        tokenizer = from_hub("AutoTokenizer", facts.hub_name, facts.hub_options, TOKENIZER_FILES)
    # If the tokenizer's files are missing, transformers builds one with an empty vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"{facts.hub_name} holds no tokenizer. Set the data's `preprocess` to the name or "
            "folder of the one that the model was trained with."
        )
    return tokenizer
