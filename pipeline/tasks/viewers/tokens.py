"""Windows of text in which a language model's predictions moved most."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.core.results import Panel
from pipeline.data.text.causal import tokenizing_of
from pipeline.tasks.base import Answer
from pipeline.tasks.language_model import divergences
from pipeline.tasks.viewers.base import MOST_LINES, Harm, Viewer, line

_CONTEXT = 10  # tokens


class WorstTokens(Viewer):
    def harms(self, own: Answer, reference: Answer) -> Iterator[Harm]:
        for row, is_real in zip(divergences(own, reference), own.predictions.is_real, strict=True):
            kl, (worst, position) = float(row[is_real].mean()), row.where(is_real, 0).max(0)
            figures = {"kl": kl, "worst_kl": float(worst), "worst_position": int(position)}
            yield Harm((kl if kl == kl else float("inf"),), figures)

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        """At each of the worst positions: the text, and each model's likeliest token."""
        is_real, ids = own.predictions.is_real[row], own.batch.token_ids[row].tolist()
        kl = divergences(own, reference)[row].where(is_real, -1)
        places = kl.topk(min(MOST_LINES, int(is_real.sum()))).indices.tolist()
        tokenizing = tokenizing_of(self.task.evidence.data.source)

        def text(tokens: list[int]) -> str:
            return (tokenizing.decoded(tokens) if tokenizing else f"{tokens}").replace("\n", "↵")

        lines = [
            line(f"KL {kl[it]:.2f}: {text(ids[max(it - _CONTEXT, 0) : it + 1])}")
            + line(text(ids[it + 1 : it + 2]), marked=True)
            for it in places
        ]
        yield Panel(title="worst tokens", lines=lines)
        for title, answer in ((self.reference, reference), (self.model, own)):
            chances, tops = answer.output[row, places].float().softmax(-1).max(-1)
            changed = (own.predictions.top != reference.predictions.top)[row, places].tolist()
            found = zip(tops.tolist(), chances.tolist(), changed, strict=True)
            lines = [line(f"{text([top])!r} {chance:.0%}", is_new) for top, chance, is_new in found]
            yield Panel(title=title, lines=lines)
