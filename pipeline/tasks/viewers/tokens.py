"""Windows of text in which a language model's predictions moved most."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.core.results import Panel
from pipeline.data.text.causal import tokenizing_of
from pipeline.tasks.base import Answer
from pipeline.tasks.language_model import divergences
from pipeline.tasks.viewers.base import Degradation, Viewer, line

_SHOWN, _CONTEXT = 3, 12  # tokens


class WorstTokens(Viewer):
    def degradations(self, own: Answer, reference: Answer) -> Iterator[Degradation]:
        for row, is_real in zip(divergences(own, reference), own.predictions.is_real, strict=True):
            kl, (worst, position) = float(row[is_real].mean()), row.where(is_real, 0).max(0)
            figures = {"kl": kl, "worst_kl": float(worst), "worst_position": int(position)}
            yield Degradation((kl if kl == kl else float("inf"),), figures)

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        """A panel for each of the worst positions: the text, and the next token by each model."""
        is_real, ids = own.predictions.is_real[row], own.batch.token_ids[row].tolist()
        kl = divergences(own, reference)[row].where(is_real, -1)
        places = kl.topk(min(_SHOWN, int(is_real.sum()))).indices.tolist()
        tokenizing = tokenizing_of(self.task.evidence.data.source)

        def text(tokens: list[int]) -> str:
            return (tokenizing.decoded(tokens) if tokenizing else f"{tokens}").replace("\n", "↵")

        for at in places:
            before, after = text(ids[max(at - _CONTEXT, 0) : at + 1]), text(ids[at + 1 : at + 2])
            lines = [line("…" * (at > _CONTEXT) + before) + line(after, marked=True)]
            for name, answer in ((self.reference, reference), (self.model, own)):
                chance, top = answer.output[row, at].float().softmax(-1).max(-1)
                lines.append(line(f"{name}: {text([int(top)])!r} at {chance:.0%}"))
            yield Panel(title=f"KL {kl[at]:.3g}", lines=lines)
