"""Scores a model's vectors against the labelled pairs and the reference's vectors."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from pipeline.core.results import RUINED_DB, Finding, Row
from pipeline.data.batch import Sample
from pipeline.metrics.intervals import GROUPS, Score, jackknifed
from pipeline.report.formats import counted
from pipeline.tasks.base import Answer, Scorer, Task, score_of
from pipeline.tasks.embedding.closeness import Closeness, cosines
from pipeline.tasks.embedding.neighbours import NEIGHBOURS, nearest, similarities

POOL = 5000  # samples among which neighbours are sought. Time grows with its square
_LEAST_POOL = 2 * NEIGHBOURS + 1  # among fewer, most neighbours are shared by chance
_GUESSING_SPEARMAN, _GUESSING_PAIRS = 0.05, 30
# Healthy int8 sentence encoders keep about 90% of the neighbours, at 17 dB or more.
_SHIP_OVERLAP, _RUINED_OVERLAP, _SHIP_DB = 0.8, 0.7, 12.0


class EmbeddingScorer(Scorer):
    """Scores one model's vectors. Stacked tensors hold this model first, then the reference."""

    def __init__(self, task: Task, similarity: str) -> None:
        super().__init__(task)
        self._similarity, data = similarity, task.evidence.data
        self._per_row = data.source.samples_per_row
        rows = sorted({index // self._per_row for index in data.indices})
        self._searched = set(np.random.default_rng(0).permutation(rows)[: POOL // self._per_row])
        self._cosines = torch.zeros(GROUPS, 2, 2, dtype=torch.float64)  # sums and counts
        self._closeness = Closeness()
        # The vectors of pairs whose second text is in a later batch.
        self._halves: dict[int, Tensor] = {}
        self._pairs: list[tuple[float, ...]] = []  # both similarities, the score and the group
        self._skipped = 0
        # Copies of a sample are one entry, or each would be the other's nearest neighbour.
        self._places: dict[bytes, int] = {}
        self._place_of: dict[int, int] = {}
        self._entries: list[tuple[int, int]] = []  # the first sample of each, and its group
        self._vectors: list[Tensor] = []

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        batch, sides = own.batch, torch.stack([own.predictions, reference.predictions], 1)
        self.samples += len(batch)
        found = cosines(sides, sides[:, 1:])
        self._cosines.index_add_(0, groups, torch.stack([found, torch.ones_like(found)], 2))
        self._closeness.add(own.predictions, reference.predictions, list(own.indices))
        for n, (index, group) in enumerate(zip(own.indices, groups.tolist(), strict=True)):
            row, vectors = index // self._per_row, sides[n].clone()
            if self._per_row == 2 and batch.annotations:
                self._add_half(row, vectors, batch.annotations[n].score, group)
            if row in self._searched:
                digest = Sample(tuple(it[n] for it in batch.inputs), None).digest()
                self._place_of[index] = self._places.setdefault(digest, len(self._places))
                if len(self._places) > len(self._entries):
                    self._entries.append((index, group))
                    self._vectors.append(vectors)

    def _add_half(self, row: int, vectors: Tensor, score: float | None, group: int) -> None:
        if (other := self._halves.pop(row, None)) is None:
            self._halves[row] = vectors
        elif score is None:
            self._skipped += 1
        else:
            both = similarities(
                vectors.double()[:, None], other.double()[:, None], self._similarity
            )
            self._pairs.append((*both.flatten().tolist(), score, group))

    def scores(self, groups: Sequence[int]) -> list[Score]:
        cosine = score_of(
            Score("cosine"), self._cosines[list(groups)], lambda it: it[0] / it[1], self.samples
        )
        return [self._spearman, self._overlap, _against_one(cosine, lowest=-1)]

    @cached_property
    def _spearman(self) -> Score:
        score = Score("spearman", is_share=True, uses_labels=True, bounds=(-1.0, 1.0))
        if self._per_row != 2 or not self._pairs:
            return replace(score, reason=self._why_no_pairs())
        *sides, labels, groups = np.array(self._pairs).T
        names = np.unique(groups)
        if len(np.unique(labels)) == 1:
            return replace(score, reason="all the pairs have the same score")

        def without(side: int, group: int | None) -> float:
            kept = groups != (-1 if group is None else names[group])
            with warnings.catch_warnings(action="ignore"):  # a constant side gives NaN
                return float(spearmanr(sides[side][kept], labels[kept]).statistic)

        score = jackknifed(score, partial(without, 0), partial(without, 1), len(names), len(labels))
        if self._is_guess(score):
            return score.without_drop("the reference is no better than a guess on these scores")
        return score

    def _is_guess(self, score: Score) -> bool:
        expected, is_enough = score.reference_value, len(self._pairs) >= _GUESSING_PAIRS
        return is_enough and expected is not None and expected < _GUESSING_SPEARMAN

    def _why_no_pairs(self) -> str:
        if not self.task.evidence.data.labelled:
            return "the data has no labels"
        if self._per_row == 2:
            return "none of these pairs has a score"
        return "the labels are not scores of pairs. For pairs, set data.text=[FIRST,SECOND]"

    @cached_property
    def _nearest(self) -> list[Tensor]:
        sides = torch.stack(self._vectors, 1)
        self._vectors = []
        return [nearest(side, self._similarity) for side in sides]

    @cached_property
    def _overlap(self) -> Score:
        score = Score("neighbour_overlap", is_share=True)
        if len(self._entries) < _LEAST_POOL:
            reason = f"it needs {_LEAST_POOL} different samples, and there are {len(self._entries)}"
            return replace(score, reason=reason)
        groups = torch.tensor([group for _, group in self._entries])
        own, expected = self._nearest
        names, is_found = groups.unique(), (expected.unsqueeze(2) == own.unsqueeze(1)).any(2)

        # A left-out sample is removed both as a query and as a neighbour. Searching again without
        # it would make the interval more than twice too wide.
        def without(group: int | None) -> float:
            kept = groups != (-1 if group is None else names[group])
            return float(is_found[kept.unsqueeze(1) & kept[expected]].double().mean())

        return _against_one(jackknifed(score, without, lambda _: 1.0, len(names), len(groups)))

    def neighbours(self, index: int) -> tuple[list[int], list[int]] | None:
        """A sample's neighbours by the reference and by this model, if it was searched."""
        if index not in self._place_of or len(self._entries) < 2:
            return None
        own, expected = (
            [self._entries[place][0] for place in side[self._place_of[index]].tolist()]
            for side in self._nearest
        )
        return expected, own

    def columns(self) -> Row:
        return {
            "vector_sqnr_db": self._closeness.sqnr_db,
            "neighbour_pool": len(self._entries),
            "skipped_labels": self._skipped,
        }

    def doubts(self) -> Iterator[str]:
        """Checks the neighbours even if pairs have scores, since `spearman` is slow to fall."""
        kept, sqnr_db = self._overlap, self._closeness.sqnr_db
        if self._closeness.is_exact:
            return
        if kept.value is None:
            yield f"its neighbours cannot be compared: {kept.reason}"
        elif kept.value < _SHIP_OVERLAP:
            yield (
                f"{1 - kept.value:.1%} of its nearest neighbours changed, and `ship` allows "
                f"{1 - _SHIP_OVERLAP:.0%}"
            )
        if sqnr_db is None:
            yield "the reference gives the same vector for every sample"
        elif sqnr_db < _SHIP_DB:
            yield (
                f"its vectors have an SQNR of {sqnr_db:z.1f} dB, under the {_SHIP_DB:g} dB needed"
            )
        elif ruined := self._closeness.ruined:
            yield (
                f"its vectors have an SQNR under {RUINED_DB:g} dB for "
                f"{counted(len(ruined), 'sample')}, of which the worst is sample {ruined[0]}"
            )

    def ruins(self) -> Iterator[str]:
        """Rejects only if the neighbours changed too. Vectors that moved together keep them."""
        kept, sqnr_db = self._overlap.value, self._closeness.sqnr_db
        if sqnr_db is not None and sqnr_db < RUINED_DB and (kept or 0) < _RUINED_OVERLAP:
            changed = "" if kept is None else f", and {1 - kept:.1%} of the neighbours changed"
            yield f"its vectors are ruined, at {sqnr_db:z.1f} dB{changed}"

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        score, sqnr_db = self._spearman, self._closeness.sqnr_db
        is_far = sqnr_db is not None and (sqnr_db < _SHIP_DB or self._closeness.ruined)
        if is_far or (self._overlap.high or 1) < _SHIP_OVERLAP:
            yield Finding(
                code="vectors_moved",
                severity="warning",
                model=model,
                message=f"its embeddings are far from those of {reference}: "
                + "; ".join(self.doubts()),
                advice="Searches with these vectors may return other results. Run `sensitivity` "
                "to rank the layers by their effect on the vectors.",
            )
        if model == reference and self._is_guess(score):
            yield Finding(
                code="labels_unfit",
                severity="warning",
                message=f"{reference} itself has a spearman of {score.reference_value:.1%}, which "
                "is no better than a guess, so a drop in it means nothing",
                advice="A higher score must mean more similar texts. Check `data.label`, or list "
                "the labels from the least similar to the most in `data.classes`.",
            )


def _against_one(score: Score, lowest: float = 0) -> Score:
    """The reference has exactly 1, so the drop's interval mirrors that of the value."""
    if score.drop_low is None or score.drop_high is None or score.low is None:
        return score
    low, high = max(score.low, lowest), min(score.high or 0, 1.0)
    return replace(score, low=low, high=high, drop_low=1 - high, drop_high=1 - low)
