"""Scores models against the float one, on one set of samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from pipeline.analysis.comparison.sample_errors import SampleErrors, scored_paths
from pipeline.analysis.scores.objections import could_ship
from pipeline.analysis.scores.scoring import Scores, Scoring
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import decibels
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model

_MOST_MARGIN_DB = 3.0
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class Quality:
    noise: float  # of the worst output, or of a ruined channel
    sqnr_db: float | None
    margin_db: float  # how much worse other samples of the kind may well be
    agreement: float | None
    accuracy: float | None
    accuracy_drop: float | None
    reasons: dict[str, str | None]  # why a figure is None
    scores: Scores

    @property
    def could_ship(self) -> bool:
        """By its figures, however few the samples are."""
        return could_ship(self.scores)


class Judge:
    """It holds the float model's outputs, so that they are computed once."""

    def __init__(self, reference: Model, data: Data, output: str | None) -> None:
        self.data = data
        self._expected = [_outputs(reference, batch) for batch in data.tracked("running float")]
        self._scoring = Scoring(reference, self._expected[0], data, output)
        self.paths = scored_paths(self._expected[0]) if output is None else [output]
        self.unchanged = self._of(self._expected)

    def quality(self, model: Model) -> Quality:
        return self._of([_outputs(model, batch) for batch in self.data.tracked("scoring")])

    def _of(self, outputs: list[dict[str, torch.Tensor]]) -> Quality:
        scores = Scores("the model", self._scoring)
        by_sample = {path: SampleErrors() for path in self.paths}
        batches = zip(self.data.batches, self.data, self._expected, outputs, strict=True)
        for indices, batch, expected, found in batches:
            scores.add(expected, found, batch, indices)
            for path in self.paths:
                by_sample[path].add(indices, [(expected[path], found[path])])
        noises = {path: scores.outputs[path].pooled.noise for path in self.paths}
        for path, it in scores.output_figures.items():
            if it.ruined_channels and it.worst_channel_sqnr_db is not None:
                noises[path] = 10 ** (-it.worst_channel_sqnr_db / 10)
        worst, own = max(noises, key=noises.__getitem__), scores.metrics
        are_integers = scores.outputs[worst].pooled.mismatches is not None
        return Quality(
            noise=noises[worst],
            sqnr_db=None if are_integers else decibels(noises[worst]),
            margin_db=_margin_db(by_sample[worst]),
            agreement=own["agreement"].value,
            accuracy=own["accuracy"].value,
            accuracy_drop=own["accuracy"].drop,
            reasons={
                "sqnr_db": "the outputs are integers" if are_integers else None,
                "agreement": own["agreement"].reason,
                "accuracy_drop": own["accuracy"].reason,
            },
            scores=scores,
        )


def _outputs(model: Model, batch: Batch) -> dict[str, torch.Tensor]:
    padding = Padding(batch)
    return {path: padding.zeroed(tensor) for path, tensor in model.run(batch).items()}


def _margin_db(errors: SampleErrors) -> float:
    """From the standard error of a ratio of two sums."""
    energies = torch.tensor(list(errors.energies.values()), dtype=torch.float64).reshape(-1, 2)
    shares = energies / energies.sum(0)
    spread = float((shares[:, 1] - shares[:, 0]).norm())
    margin = _STANDARD_ERRORS * spread * 10 / math.log(10)
    return min(margin, _MOST_MARGIN_DB) if math.isfinite(margin) else 0.0
