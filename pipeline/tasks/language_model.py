"""Next-token prediction. A window's logits are reduced to a few numbers for each position."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.core.results import ALLOWED_KL, Finding, Objection, Row
from pipeline.data.batch import Batch
from pipeline.data.text.causal import are_next_tokens
from pipeline.metrics.intervals import Score, jackknifed
from pipeline.metrics.padding import Padding
from pipeline.models.layer_graph import LayerGraph
from pipeline.tasks.base import Answer, Scorer, Task
from pipeline.tasks.evidence import Evidence, Outputs

_CHUNK = 1 << 18  # this many logits are processed at once, so that they stay in the CPU's cache
_TAIL = 0.01  # the share of the tokens that lie above kl_p99
# These limits apply to the KL and to the relative rise in perplexity. On text that the model could
# have written, the two are about equal.
_ALLOWED, _DOUBTED, _RUINOUS = ALLOWED_KL, 0.1, 0.2
_LEAST_TOKENS, _LEAST_WINDOWS = 1000, 4
_MORE_TEXT = (
    "Score it on more held-out text, with a longer file or a higher `data.limit`. 16 windows "
    "of 512 tokens (35 KB) usually settle it."
)
_DRIFT = 0.1  # the relative difference in KL between two equally good quantizations


@dataclass
class Tokens:
    """A model's predictions, as tensors of (samples, positions)."""

    top: Tensor
    surprise: Tensor  # minus the log of the next token's probability
    is_real: Tensor  # false at padding
    has_next: Tensor
    kl: Tensor | None = None  # from the reference, once `divergences` has worked it out


class LanguageModel(Task):
    name = "language_model"
    error_name = "kl"
    agreement = None  # a tenth of the top tokens change in models that people ship
    has_own_rules = True
    has_large_outputs = True
    needs_labels = False
    viewer = "pipeline.tasks.viewers.tokens.WorstTokens"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        """Chosen only without labels. With labels, a classification task scores against them."""
        is_causal = evidence.facts.is_causal or getattr(evidence.model, "cache_names", None)
        if not is_causal or evidence.batch.labels is not None:
            return None
        fits = are_next_tokens(evidence.names[evidence.path], evidence.output, evidence.batch)
        return "it predicts the next token" if fits else None

    def set_up(self, evidence: Evidence) -> None:
        if not are_next_tokens(
            name := evidence.names[evidence.path], evidence.output, evidence.batch
        ):
            raise InputError(
                "the task language_model needs token ids, and logits of shape [samples, positions, "
                f"vocabulary]. The output {name and repr(name) + ' '}has the shape "
                f"{list(evidence.output.shape)}. Name the logits with `output`, or set `task`."
            )
        self.unused = [path for path in evidence.outputs if path != evidence.path]
        if evidence.batch.labels is not None:
            self.notes = ["the labels are not used: each position is scored on the next token"]

    def decode(self, output: Tensor, batch: Batch) -> Tokens:
        following, is_real, has_next = _following(output, batch)
        pairs = zip(_chunks(output), _chunks(following, output), strict=True)
        parts = [
            (it.max(-1).indices, functional.cross_entropy(it, wanted, reduction="none"))
            for it, wanted in pairs
        ]
        top, surprise = (
            torch.cat(it).reshape(is_real.shape).cpu() for it in zip(*parts, strict=True)
        )
        return Tokens(top, surprise, is_real.cpu(), has_next.cpu())

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        following, _, has_next = _following(logits := outputs[self.paths[0]], batch)
        wanted = following.masked_fill(~has_next, -1).flatten()
        return functional.cross_entropy(logits.flatten(0, 1), wanted, ignore_index=-1)

    def ranked(self, output: Tensor, batch: Batch) -> Tensor:
        """The square roots of the probabilities, scaled so that their mean squared error
        approximates the KL.
        """
        return output.log_softmax(-1).add(math.log(2 * output.shape[-1])).div_(2).exp_()

    def channel_axis(self, graph: LayerGraph, path: str) -> int | None:
        return None  # logits compete with each other, so they share one scale

    def scorer(self) -> Scorer:
        return TokenScorer(self)

    def probe(self, outputs: Outputs, batch: Batch, draw: torch.Generator) -> tuple[Tensor, float]:
        """Projects the logits so that the squared gradient predicts the KL of a small error.

        The gradient's covariance at the logits is half the softmax's Fisher information.
        """
        logits, padding = outputs[self.paths[0]], Padding(batch)
        noise = torch.empty(logits.shape)
        for part, own in zip(_chunks(logits), _chunks(noise), strict=True):
            chances = part.softmax(-1)
            signs = torch.randint(2, part.shape, generator=draw, dtype=torch.int8).mul_(2).sub_(1)
            torch.sqrt(chances, out=own).mul_(signs)
            own.sub_(chances.mul_(own.sum(-1, keepdim=True))).mul_(0.5**0.5)
        tokens = padding.dropped(logits[..., :1]).numel()
        return torch.dot(logits.float().flatten(), padding.zeroed(noise).flatten()), tokens

    def measure_error(self, expected: Outputs, found: Outputs, batch: Batch) -> float:
        kl = token_kl(expected[self.paths[0]], found[self.paths[0]])
        return float(Padding(batch).zeroed(kl[..., None]).sum())


class TokenScorer(Scorer):
    """Scores a language model.

    Its intervals leave out whole windows, whose tokens are correlated.
    """

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._groups: list[int] = []
        self._rows: list[Tensor] = []  # the sums of each window
        self._kl: list[np.ndarray] = []  # of each window's tokens

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        found, expected, kl = own.predictions, reference.predictions, divergences(own, reference)
        ones, real, has_next = torch.ones_like(kl), found.is_real, found.has_next
        parts = [it.where(has_next, 0) for it in (ones, found.surprise, expected.surprise)]
        parts += [it.where(real, 0) for it in (ones, kl, ones * (found.top == expected.top))]
        self._rows += torch.stack(parts, 1).double().sum(-1)
        self._kl += [row[mask].numpy() for row, mask in zip(kl, real, strict=True)]
        self._groups += groups.tolist()
        self.samples += len(groups)

    def columns(self) -> Row:
        return {"tokens": sum(map(len, self._kl))}

    def doubts(self) -> Iterator[str]:
        if (kl := self._found["kl"]).value is None:
            yield f"its KL was not measured: {kl.reason}"
        elif kl.value > _ALLOWED:
            rest = ", though more text may show less" * ((kl.low or 0) <= _ALLOWED)
            yield f"its KL is {kl.value:.3g}, and `ship` allows {_ALLOWED:g}{rest}"
        if self._least_rise > _ALLOWED:
            yield f"its perplexity rises by over {_ALLOWED:.0%}"

    def ruins(self) -> Iterator[str]:
        if ((kl := self._found["kl"]).low or 0) > _RUINOUS:
            yield f"its KL is {kl.value:.3g}, which is clearly over {_RUINOUS:g}"
        if self._least_rise > _RUINOUS:
            yield f"its perplexity rises by over {_RUINOUS:.0%}"

    def unsettled(self) -> list[Objection]:
        tokens, kl = self.columns()["tokens"], self._found["kl"]
        if tokens < _LEAST_TOKENS or self.samples < _LEAST_WINDOWS:
            why = f"it is short of {_LEAST_TOKENS:,} tokens in {_LEAST_WINDOWS} windows"
        elif (kl.high or 0) > _DOUBTED >= (kl.value or 0):
            why = f"a KL of {_DOUBTED:g} is not ruled out"
        else:
            return []
        reason = f"it was scored on only {tokens:,} tokens, so {why}"
        return [Objection(decision="check", reason=reason, advice=_MORE_TEXT)]

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        if self._least_rise > _ALLOWED:
            it = self._found["perplexity"]
            yield Finding(
                code="score_drop",
                severity="warning",
                model=model,
                message=f"perplexity is {it.value:.4g}, which is worse than the "
                f"{it.reference_value:.4g} of {reference}",
                advice="Give more bits to the layers that `sensitivity` ranks first.",
            )

    @cached_property
    def _found(self) -> dict[str, Score]:
        return {it.metric: it for it in self.scores(sorted(set(self._groups)))}

    @property
    def _least_rise(self) -> float:
        """The relative rise in perplexity at the low end of its interval.

        Perplexity is far noisier than the KL, so only a clear rise counts.
        """
        it = self._found["perplexity"]
        return (it.drop_low or 0) / (it.reference_value or 1)

    def scores(self, groups: Sequence[int]) -> list[Score]:
        scored, surprise, expected, tokens, kl, agreed = torch.stack(self._rows).numpy().T

        def mean(score: Score, own: np.ndarray, reference: np.ndarray, count: np.ndarray) -> Score:
            def figure(sums: np.ndarray, group: int | None) -> float:
                kept = np.not_equal(self._groups, -1 if group is None else groups[group])
                return float(sums[kept].sum()) / (float(count[kept].sum()) or math.nan)

            sides = (partial(figure, it) for it in (own, reference))
            return jackknifed(score, next(sides), next(sides), len(groups), int(count.sum()))

        every = np.concatenate(self._kl)
        top = float(np.quantile(every, 1 - _TAIL))
        above = np.array([(it > top).sum() for it in self._kl])
        share = mean(Score("", is_share=True), above, 0 * above, tokens)
        tail = Score("kl_p99", False, reason=share.reason)
        if not math.isfinite(top):
            tail = replace(tail, reason=f"it is {top:g}")
        else:
            tail = replace(tail, value=top, reference_value=0.0, drop=top)
            if share.low is not None and share.high is not None:
                # Woodruff's interval: the quantiles at both ends of the interval of the share above
                # it.
                margin = share.high - (share.value or 0)
                ends = np.quantile(every, np.clip(1 - _TAIL + np.array([-margin, margin]), 0, 1))
                tail = _of_divergence(tail, *ends.tolist())
        divergence = mean(Score("kl", False), kl, 0 * kl, tokens)
        return [
            _perplexity(
                mean(Score("perplexity", False, uses_labels=True), surprise, expected, scored)
            ),
            _of_divergence(divergence, divergence.low, divergence.high),
            tail,
            mean(Score("agreement", is_share=True), agreed, tokens, tokens),
        ]


def token_kl(expected: Tensor, found: Tensor) -> Tensor:
    """KL(expected ‖ found) at each position of two tensors of logits, in nats."""
    parts = []
    for one, other in zip(_chunks(expected), _chunks(found), strict=True):
        logs = one.log_softmax(-1)
        chances = logs.exp()
        terms = logs.sub_(other.to(one.device).log_softmax(-1)).mul_(chances)
        parts.append(terms.masked_fill_(chances == 0, 0).sum(-1))
    return torch.cat(parts).reshape(expected.shape[:2]).clamp_min(0).cpu()


def divergences(own: Answer, reference: Answer) -> Tensor:
    """`token_kl` for a batch, cached so that the scores and the worst samples share it."""
    tokens: Tokens = own.predictions
    if own is reference:
        return torch.zeros_like(tokens.surprise)
    if tokens.kl is None:
        tokens.kl = token_kl(reference.output, own.output)
    return tokens.kl


def _chunks(values: Tensor, logits: Tensor | None = None) -> Iterator[Tensor]:
    """Splits the values into chunks of a few positions."""
    rows = -(-_CHUNK // (values if logits is None else logits).shape[-1])
    for part in values.detach().flatten(0, 1).split(rows):
        yield part.float() if part.is_floating_point() else part


def _following(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """For each position: the next token, whether it is not padding, and whether a token follows."""
    ids = batch.token_ids.to(logits.device, torch.long)
    is_real = Padding(batch).real_positions(logits)
    is_real = torch.ones_like(ids, dtype=torch.bool) if is_real is None else is_real
    has_next = is_real & functional.pad(is_real[:, 1:], (0, 1))
    return ids.roll(-1, 1).where(has_next, 0), is_real, has_next


def _of_divergence(score: Score, low: float | None, high: float | None) -> Score:
    """Sets a KL's intervals. A KL is never negative, and the reference's is 0."""
    low = low and max(low, 0.0)
    # The constant allows for float32's rounding error.
    tolerance = _DRIFT * (score.value or 0) + 1e-6
    return replace(score, low=low, high=high, drop_low=low, drop_high=high, tolerance=tolerance)


def _perplexity(logs: Score) -> Score:
    """Converts a score of log-perplexity to perplexity.

    The drop's interval comes from the ratio to the reference.
    """
    found = {key: _exp(getattr(logs, key)) for key in ("value", "low", "high", "reference_value")}
    for key in ("drop", "drop_low", "drop_high"):
        ratio, before = _exp(getattr(logs, key)), found["reference_value"]
        found[key] = None if ratio is None or before is None else (ratio - 1) * before
    return replace(logs, **found)  # type: ignore[arg-type]


def _exp(power: float | None) -> float | None:
    return None if power is None else math.exp(min(power, 300))  # so that a product stays finite
