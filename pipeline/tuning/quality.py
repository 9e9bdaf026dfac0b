"""Scores models against the float one, on one set of samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from pipeline.analysis.evaluation import (
    Scores,
    add_batch,
    class_axis_of,
    rule_out_embedding,
    scored_path,
)
from pipeline.analysis.metrics import ErrorSums, decibels, shaped_like
from pipeline.analysis.padding import Padding
from pipeline.analysis.sample_errors import SampleErrors, scored_paths
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model

_MOST_MARGIN_DB = 3.0
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class Quality:
    noise: float  # of the worst output
    sqnr_db: float | None
    margin_db: float  # how much worse other samples of the kind may well be
    agreement: float | None
    accuracy: float | None
    accuracy_drop: float | None
    reasons: dict[str, str | None]  # why a figure is None


class Judge:
    """It holds the float model's outputs, so that they are computed once."""

    def __init__(self, reference: Model, data: Data, output: str | None) -> None:
        self.data = data
        self._expected = [_outputs(reference, batch) for batch in data.tracked("running float")]
        self._path = scored_path(self._expected[0], output, "the model")
        self._axis = reference.flow(data.first()).output_channel_axis(self._path)
        self.paths = scored_paths(self._expected[0]) if output is None else [output]
        self.unchanged = self._of(self._expected)

    @property
    def gains(self) -> dict[str, float]:
        """For each output, the factor that gives it an energy of 1."""
        energies = {
            path: sum(
                float(own[path].double().nan_to_num(0, 0, 0).square().sum())
                for own in self._expected
            )
            for path in self.paths
        }
        return {path: energy**-0.5 if energy else 1.0 for path, energy in energies.items()}

    def quality(self, model: Model) -> Quality:
        return self._of([_outputs(model, batch) for batch in self.data.tracked("scoring")])

    def _of(self, outputs: list[dict[str, torch.Tensor]]) -> Quality:
        scores = Scores()
        sums = {path: ErrorSums() for path in self.paths}
        by_sample = {path: SampleErrors() for path in self.paths}
        batches = zip(self.data.batches, self.data, self._expected, outputs, strict=True)
        for indices, batch, expected, found in batches:
            for path in self.paths:
                pair = expected[path], shaped_like(found[path], expected[path])
                sums[path].add(*pair)
                by_sample[path].add(indices, [pair])
            reference = expected[self._path]
            axis = class_axis_of(reference, batch.labels, None, self._axis)
            value = shaped_like(found[self._path], reference)
            add_batch(scores, value, reference, batch, axis, self.data.source.assumed_classes)
        rule_out_embedding(scores, self._path)
        worst = max(self.paths, key=lambda path: sums[path].noise)
        are_integers = sums[worst].mismatches is not None
        return Quality(
            noise=sums[worst].noise,
            sqnr_db=None if are_integers else decibels(sums[worst].noise),
            margin_db=_margin_db(by_sample[worst]),
            agreement=scores.agreement.value,
            accuracy=scores.accuracy.value,
            accuracy_drop=scores.accuracy_drop,
            reasons={
                "sqnr_db": "the outputs are integers" if are_integers else None,
                "agreement": scores.agreement.reason,
                "accuracy_drop": scores.accuracy.reason,
            },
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
