"""Token classification, such as named entities. A word's first token carries its tag."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.labels.classes import UNSCORED, names_by_index
from pipeline.data.text.tokenizing import hub_tokenizer
from pipeline.data.text.words import WordSource
from pipeline.metrics.intervals import Score
from pipeline.tasks.base import Answer, Scorer
from pipeline.tasks.classification import Classification
from pipeline.tasks.evidence import Evidence
from pipeline.tasks.matches import Matches, micro_f1
from pipeline.tasks.predictions import Predictions

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_OUTSIDE = "O"
_MOST_TAGS = 8192  # a limit on the size of the confusion matrix
_LEAST_MOVED_HITS = 10  # fewer may fit another order by chance

Entity = tuple[int, int, str]  # its first word, its last, and its type


class Tagging(Classification):
    name = "tagging"
    tags: dict[int, str]  # the tags' names, or empty if they do not mark entities

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, batch = evidence.output, evidence.batch
        if not _is_for_each_token(output, evidence) or evidence.path in evidence.features:
            return None
        if batch.labels is not None and isinstance(evidence.data.source, WordSource):
            return "the labels are a tag for each word"
        config, is_tagger = evidence.facts.config, evidence.has_head("ForTokenClassification")
        fits = batch.labels is None or batch.labels.shape == output.shape[:2]
        if is_tagger and fits and output.shape[2] == getattr(config, "num_labels", None):
            return "the model's config says that it tags tokens"
        return None

    def set_up(self, evidence: Evidence) -> None:
        output, reading = evidence.outputs[self.paths[0]], evidence.data.source.reading
        if not _is_for_each_token(output, evidence):
            raise InputError(
                "task=tagging needs a score for each token and tag, but the output has shape "
                f"{list(output.shape)}"
            )
        if output.shape[2] > _MOST_TAGS:
            raise InputError(
                f"the output has {output.shape[2]:,} scores for each token, which looks like a "
                "vocabulary, not tags. Use task=classification."
            )
        given = reading.classes if reading else None
        named = (names_by_index(it, evidence.facts, {}, output.shape[2]) for it in (given, None))
        self.tags = next((it for it in named if _mark_entities(it)), {})
        if self.tags:
            self.agreement = "entity_agreement"
        else:
            self.notes = [
                "no entities are scored, since no tag is named O or has a prefix as in B-PER"
            ]

    def axis(self, output: Tensor, batch: object) -> int:
        return -1

    def counted_places(self, answer: Answer) -> Tensor:
        """The first token of each word, as far as the data shows which that is."""
        counted, source = super().counted_places(answer), self.evidence.data.source
        starts = [it for index in answer.indices if (it := source.word_starts(index)) is not None]
        if starts:
            return counted & torch.stack(starts)
        if (labels := self.targets(answer.batch)) is not None and labels.shape == counted.shape:
            return counted & (labels >= 0)
        tokens = answer.batch.named.get("input_ids", answer.batch.inputs[0])
        return counted & ~torch.isin(tokens, self._special_tokens)

    @cached_property
    def _special_tokens(self) -> Tensor:
        try:
            tokenizer = hub_tokenizer(self.evidence.facts) if self.evidence.facts.hub_name else None
        except InputError:  # the model came without one
            tokenizer = None
        return torch.tensor(
            [*set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}] if tokenizer else []
        )

    def metric_inputs(self, answer: Answer) -> tuple[Tensor, Tensor | None]:
        counted, labels = self.counted_places(answer), self.targets(answer.batch)
        output = answer.output.masked_fill(~counted[..., None], 0)
        return output, None if labels is None else labels.masked_fill(
            ~counted | (labels < 0), UNSCORED
        )

    def scorer(self) -> Scorer:
        return _Words(self)


def _is_for_each_token(output: Tensor, evidence: Evidence) -> bool:
    is_scores = output.ndim == 3 and output.is_floating_point() and output.shape[2] > 1
    return is_scores and output.shape[:2] == evidence.batch.inputs[0].shape


def _mark_entities(tags: dict[int, str]) -> bool:
    return any(it == _OUTSIDE or _PREFIXED.fullmatch(it) for it in tags.values())


def entities(tags: Sequence[str]) -> Iterator[Entity]:
    """The entities in a list of tags. As in CoNLL's script, a stray I- tag also begins one."""
    first, open_type = 0, None
    for place, tag in enumerate([*tags, _OUTSIDE]):
        prefix, kind = found.groups() if (found := _PREFIXED.fullmatch(tag)) else ("I", tag)
        if open_type is not None and (kind != open_type or prefix in "BSU"):
            yield first, place - 1, open_type
            open_type = None
        if open_type is None and tag != _OUTSIDE:
            first, open_type = place, kind
        if open_type is not None and prefix in "ESLU":
            yield first, place, open_type
            open_type = None


class _Words(Predictions):
    """Scores words and entities. An entity matches only if its type and both of its ends do."""

    task: Tagging
    unit = "tag"

    def __init__(self, task: Tagging) -> None:
        super().__init__(task)
        self._entities, self._entities_of_reference, self._same_entities = (
            Matches() for _ in range(3)
        )
        count = task.evidence.outputs[task.paths[0]].shape[2]
        # Rows are the reference's tags, and columns are the labels.
        self._confusion = torch.zeros(count, count, dtype=torch.long)

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        super().add(own, reference, groups)
        counted, labels = self.task.counted_places(reference), self.task.targets(own.batch)
        self._match(self._same_entities, own.predictions, reference.predictions, counted, groups)
        if labels is not None and labels.shape == counted.shape:
            if isinstance(source := self.task.evidence.data.source, WordSource):
                # Words past the model's limit have no token.
                self._skipped += sum(map(source.word_count, own.indices)) - int(counted.sum())
            counted = counted & (labels >= 0)
            self._match(self._entities, own.predictions, labels, counted, groups)
            self._match(self._entities_of_reference, reference.predictions, labels, counted, groups)
            counted = counted & (labels < len(self._confusion)) & (reference.predictions >= 0)
            pairs = reference.predictions[counted], labels[counted]
            self._confusion.index_put_(pairs, torch.tensor(1), accumulate=True)

    def _match(
        self, matches: Matches, one: Tensor, other: Tensor, counted: Tensor, groups: Tensor
    ) -> None:
        rows = []
        for row, group in enumerate(groups.tolist() if self.task.tags else ()):
            sides = (it[row][counted[row]].tolist() for it in (one, other))
            found, wanted = (
                set(entities([self.task.tags.get(n, _OUTSIDE) for n in it])) for it in sides
            )
            rows += [(it in found, it in wanted, group) for it in found | wanted]
        matches.add(*torch.tensor(rows, dtype=torch.long).reshape(-1, 3).T)

    def _labelled(self, accuracy: Score, groups: Sequence[int]) -> list[Score]:
        of_words = super()._labelled(accuracy, groups)
        sides = self._entities, self._entities_of_reference
        if not self.task.tags:
            return of_words
        return [
            self._by_class("entity_f1", lambda it: micro_f1(it[:, -1:]), groups, sides),
            *of_words,
        ]

    def _agreements(self, groups: Sequence[int]) -> list[Score]:
        of_entities = self._rare_agreement("entity_agreement", self._same_entities, bool, groups)
        return [*[of_entities] * bool(self.task.tags), *super()._agreements(groups)]

    def _check_shift(self) -> None:
        """Refuses labels that number the tags in another order than the model, as data sets often
        do.
        """
        counts = self._confusion.numpy()
        staying = 0.5 * torch.eye(len(counts)).numpy()  # settles ties
        _, order = linear_sum_assignment(counts + staying, maximize=True)
        moved = [tag for tag, label in enumerate(order) if tag != label]
        hits, before = counts[moved, order[moved]].sum(), counts[moved, moved].sum()
        # A model that gives one answer to everything would seem to have moved the commonest tag.
        is_most = 2 * hits > counts[moved].sum() and counts.sum(0).argmax() not in moved
        if is_most and hits >= max(_LEAST_MOVED_HITS, 4 * before) and not self._has_stray_label:
            coding, listed = self.task.evidence.data.source.label_coding, torch.from_numpy(order)
            listed = coding.as_numbers(listed).long() if coding else listed
            raise InputError(
                "the labels seem to number the tags in another order than the model's outputs. "
                "Give the tags by name, or list their numbers in the model's order. The "
                f"reference suggests 'data.classes=[{','.join(map(str, listed.tolist()))}]'."
            )
