"""Transcripts as words, and the word error rate of one model."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.core.results import Finding, Row
from pipeline.metrics.intervals import Score
from pipeline.report.formats import counted
from pipeline.tasks.base import Answer, Scorer, Task

# Thai, Lao, Burmese, kana and Han are written without spaces.
_UNSPACED = re.compile("([\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff])")
_APOSTROPHES = re.compile("[\u2018\u2019\u02bc]")  # Whisper's normaliser splits words at these
_UNFIT_WER = 0.9
_RUINED_WER = 0.25  # reject a model that clearly changes more of the reference's words than this


def plain(text: str) -> str:
    """The text in lower case, with no punctuation except apostrophes inside words."""
    text = _APOSTROPHES.sub("'", unicodedata.normalize("NFKC", text).lower())
    kept = (it if it == "'" or unicodedata.category(it)[0] in "LMN" else " " for it in text)
    return " ".join(filter(None, (word.strip("'") for word in "".join(kept).split())))


class Transcript(str):
    """What a model wrote for a clip."""

    has_ended = True  # false where decoding was cut off
    normalise: Callable[[str], str] = staticmethod(plain)  # depends on the transcript's language


def compared_words(wanted: str, found: Transcript) -> list[list[str]]:
    normalise = getattr(wanted, "normalise", found.normalise)
    texts = (normalise(_APOSTROPHES.sub("'", it)) for it in (wanted, found))
    return [_UNSPACED.sub(r" \1 ", it).split() for it in texts]


def word_errors(found: Sequence[Transcript], wanted: Sequence[str]) -> Tensor:
    """For each clip, the number of word errors and of expected words. Empty labels are skipped."""
    process_words, rows = plugins.locate("jiwer.process_words"), []
    for own, target in zip(found, wanted, strict=True):
        is_label = not isinstance(target, Transcript)
        expected, written = compared_words(target, own)
        counts = process_words(" ".join(expected), " ".join(written))
        errors = counts.substitutions + counts.deletions + counts.insertions
        rows.append([0, 0] if is_label and not target else [errors, len(expected)])
    return torch.tensor(rows)


class WordErrors(Scorer):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._skipped = self._endless = 0
        self._scores: dict[str, Score] = {}

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        for it, other in zip(own.predictions, reference.predictions, strict=True):
            it.normalise = other.normalise  # so that a label is normalised alike for both models
            self._endless += other.has_ended and not it.has_ended
        super().add(own, reference, groups)
        self._skipped += (self.task.targets(own.batch) or []).count("")

    def scores(self, groups: Sequence[int]) -> list[Score]:
        wer, changed = super().scores(groups)
        if changed.reference_value is None:
            changed = replace(changed, reason="the reference transcribes no word")
        if "wer" in self._sums and wer.reference_value is None:
            wer = replace(wer, reason="the transcripts hold no word")
        if (wer.reference_value or 0) >= _UNFIT_WER:
            wer = wer.without_drop("the reference gets nearly every word of these labels wrong")
        self._scores = {it.metric: it for it in (wer, changed)}
        return [wer, changed]

    def columns(self) -> Row:
        return {"skipped_labels": self._skipped, "endless_transcripts": self._endless}

    def doubts(self) -> Iterator[str]:
        if self._endless:
            yield f"it never ends its transcript of {counted(self._endless, 'clip')}"

    def ruins(self) -> Iterator[str]:
        if ((changed := self._scores["transcript_wer"]).low or 0) > _RUINED_WER:
            yield f"its transcripts differ from the reference's in {changed.value:.1%} of the words"

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        wer = self._scores["wer"]
        if model == reference and (wer.reference_value or 0) >= _UNFIT_WER:
            yield Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{reference} itself has a word error rate of {wer.reference_value:.1%}, "
                "so a rise in it means nothing",
                advice="Check that `data.label` names the transcripts of these clips, in a "
                "language that the model knows.",
            )
        if self._endless:
            yield Finding(
                code="endless_transcripts",
                severity="warning",
                model=model,
                message="decoding did not end and was cut off on "
                f"{counted(self._endless, 'clip')} where {reference} ends normally, so the true "
                "word error rate may be higher",
                advice="Run `sensitivity` to see which layers change the choice of token most.",
            )
