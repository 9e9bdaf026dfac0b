"""Clips whose transcripts changed."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher

from pipeline.core.results import Panel, Span
from pipeline.tasks.base import Answer
from pipeline.tasks.speech.words import compared_words, word_errors
from pipeline.tasks.viewers.base import LABEL, Degradation, Viewer, line

_MOST_WORDS = 300


class Transcripts(Viewer):
    """Ranks clips by the word errors that the model adds, and then by the words that changed."""

    def degradations(self, own: Answer, reference: Answer) -> Iterator[Degradation]:
        changed = word_errors(own.predictions, reference.predictions).tolist()
        labels = self.task.targets(own.batch)
        errors = [word_errors(it.predictions, labels)[:, 0] for it in (own, reference) if labels]
        for row, (count, words) in enumerate(changed):
            rise = {"added_errors": int(errors[0][row] - errors[1][row])} if errors else {}
            figures = rise | {"changed_words": count, "reference_words": words}
            yield Degradation((max([0, *rise.values()]), count), figures)

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        """The transcripts, in the normalised form in which they are compared."""
        if (labels := self.task.targets(own.batch)) and labels[row]:
            yield Panel(
                title=LABEL, lines=[_marked(*compared_words(labels[row], own.predictions[row]))]
            )
        before, now = compared_words(reference.predictions[row], own.predictions[row])
        yield Panel(title=self.reference, lines=[_marked(before, now)])
        yield Panel(title=self.model, lines=[_marked(now, before)])


def _marked(words: list[str], other: list[str]) -> list[Span]:
    """The words as a line of text, in which those that are missing from `other` are marked."""
    spans: list[Span] = []
    for kind, start, end, *_ in SequenceMatcher(None, words, other, False).get_opcodes():
        if own := words[start : min(end, _MOST_WORDS)]:
            spans += line(" ") * bool(spans) + line(" ".join(own), kind != "equal")
    return spans + line(" …") * (len(words) > _MOST_WORDS) or line("(no words)")
