"""Greedy decoding in few runs, for a model that has no key-value cache.

A causal decoder's logits at a position depend only on the tokens up to it. So one run over a draft
checks all its tokens, and gives the model's own choice at the first wrong one. The draft changes
how many runs are needed, but never the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from torch import Tensor

from pipeline.data.audio.greedy import Greedy, Logits

_SPARE_TOKENS, _SPARE_RUNS = 16, 8
_LEAST_REPEAT = 3  # this many tokens must repeat for the text to count as a loop


def is_causal(logits: Logits, tokens: list[int]) -> bool:
    """Whether later tokens leave earlier logits unchanged. A clipped attention mask breaks that."""
    kept = (len(tokens) + 1) // 2
    changed = tokens[:kept] + tokens[: len(tokens) - kept]
    return logits(tokens)[:kept].nan_to_num().equal(logits(changed)[:kept].nan_to_num())


def decode(
    greedy: Greedy,
    logits: Logits,
    expected: Sequence[int],
    of_expected: Tensor,
    may_draft: bool = True,
) -> list[int]:
    """Decodes greedily. `expected` is the first draft, and `of_expected` the model's logits for it.

    A text that grows far longer than the draft is cut off, unless it is a loop and so needs few
    runs.
    """
    tokens, draft, found = greedy.prompted(), list(expected), of_expected
    usual = 2 * len(expected) + _SPARE_TOKENS if len(expected) > len(greedy.prompt) else None
    spare_runs = _SPARE_RUNS
    while True:
        if draft[: len(tokens)] == tokens and (may_draft or len(draft) == len(tokens)):
            while not greedy.is_done(tokens) and draft[: len(tokens)] == tokens:
                choice = greedy.choose(len(tokens), found[len(tokens) - 1])
                tokens = greedy.prompted([*tokens, choice])
        spare_runs -= usual is not None and len(tokens) > usual
        if greedy.is_done(tokens) or spare_runs < 0:
            return tokens
        draft = [*tokens, *(_likely_rest(tokens, expected) if may_draft else ())]
        draft = draft[: greedy.longest - 1]
        found = logits(draft)


def _likely_rest(tokens: list[int], expected: Sequence[int]) -> list[int]:
    for period in range(1, len(tokens) // 2):
        span = max(period, _LEAST_REPEAT)
        if tokens[-span:] == tokens[-span - period : -period]:
            return (tokens[-period:] * len(tokens))[: 2 * len(tokens)]
    # Continue from where the two last agreed, assuming that each later token replaced one.
    blocks = SequenceMatcher(None, tokens, expected, autojunk=False).get_matching_blocks()[:-1]
    shift = blocks[-1].b - blocks[-1].a if blocks else 0
    return list(expected[len(tokens) + shift :])
