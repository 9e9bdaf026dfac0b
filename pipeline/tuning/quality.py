"""Scores models against the float one, on one set of samples."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch

from pipeline.analysis.comparison.sample_errors import SampleErrors
from pipeline.analysis.scores.result import measurements
from pipeline.analysis.scores.scoring import Scores, Scoring
from pipeline.core.results import Measurement, Row
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, decibels
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.tasks.base import Answer
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Outputs
from pipeline.tasks.options import given_limits
from pipeline.tuning.options import TuneOptions

FLOAT = "float"
_MOST_MARGIN_DB = 3.0
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class Quality:
    scores: Scores
    measurements: list[Measurement]
    figures: Row  # each metric's value. The SQNR is the worst output's, or a ruined channel's
    noise: float  # the error by which the task ranks models
    margin_db: float  # how much lower the SQNR could be on other samples


class Evaluator:
    """Scores trials. It caches the float model's outputs, except for a language model, whose logits
    take 100 MB for each window."""

    def __init__(self, reference: Model, data: Data, options: TuneOptions) -> None:
        self.data, output = data, options.output
        self._reference, first = reference, copy.copy(reference).run(data.first())
        self._outputs = {0: first}
        self._of_float: Quality | None = None
        self._predictions: dict[int, Any] = {}  # by batch, since decoding may take long
        goals = [goal.name for goal in options.each()]
        option = given_limits(options.task, goals)
        self.scoring = Scoring(reference, first, data, output, option, options.metrics)
        self.ranking = task = self.scoring.task  # the task whose error guides the search
        self.paths = task.counted
        # A goal in decibels applies to the raw outputs, unless the task must pair them first.
        if "sqnr_db" in goals and not task.pairs_outputs:
            self.ranking = choose_task("none", task.evidence)
        self.are_floats = all(first[path].is_floating_point() for path in self.paths)

    def quality(self, name: str, model: Model | None) -> Quality:
        """Scores a model, or the float model if `model` is None."""
        if model is not None:
            return self._measured(name, model)
        self._of_float = self._of_float or self._measured(name, None)
        scores = copy.copy(self._of_float.scores)
        scores.name = name
        return replace(self._of_float, scores=scores, measurements=[*measurements(scores, FLOAT)])

    def _measured(self, name: str, model: Model | None) -> Quality:
        # Each session holds all the weights, so use copies whose sessions are freed afterwards.
        model, reference = copy.copy(model), copy.copy(self._reference)
        scores, by_sample = Scores(name, self.scoring), {p: SampleErrors() for p in self.paths}
        task, ranked = self.scoring.task, defaultdict[str, ErrorSums](ErrorSums)
        for number, batch in enumerate(self.data.tracked("scoring")):
            expected = self._outputs.get(number) or reference.run(batch)
            answer, indices = self._answer(number, expected, batch), self.data.batches[number]
            found = model.run(batch) if model else expected
            scores.add(answer, model, found)
            if task.has_large_outputs:
                continue
            self._outputs[number] = expected
            zeroed, sides = Padding(batch).zeroed, task.paired(expected, found, batch)
            for path in by_sample.keys() & sides[0].keys():
                by_sample[path].add(indices, [(zeroed(sides[0][path]), zeroed(sides[1][path]))])
            one, other = (
                self.ranking.ranked_outputs(it, expected, batch) for it in (expected, found)
            )
            if any(one[path] is not expected[path] for path in self.paths):
                for path in self.paths:
                    ranked[path].add(zeroed(one[path]), zeroed(other[path]))
        noises = {path: scores.outputs[path].pooled.noise for path in self.paths}
        for path, it in scores.output_figures.items():
            if path in noises and it.ruined_channels and it.worst_channel_sqnr_db is not None:
                noises[path] = 10 ** (-it.worst_channel_sqnr_db / 10)
        worst = max(noises, key=noises.__getitem__)
        figures: Row = dict.fromkeys(("sqnr_db", "agreement", "accuracy"))
        figures |= {metric: it.value for metric, it in scores.metrics.items()}
        figures["sqnr_db"] = decibels(noises[worst]) if self.are_floats else None
        found_ones = list(measurements(scores, FLOAT))
        noise = max((it.noise for it in ranked.values()), default=noises[worst])
        if self.ranking.error_name == "kl":
            noise = math.inf if figures["kl"] is None else figures["kl"]
        return Quality(scores, found_ones, figures, noise, _margin_db(by_sample[worst]))

    def _answer(self, number: int, outputs: Outputs, batch: Batch) -> Answer:
        """The float model's answer for a batch. Only its predictions are cached, not the batch."""
        answer = self.scoring.expected(outputs, batch, self.data.batches[number])
        if number not in self._predictions:
            self._predictions[number] = answer.predictions
        vars(answer)["predictions"] = self._predictions[number]
        return answer


def _margin_db(errors: SampleErrors) -> float:
    """A safety margin for the SQNR, from the standard error of a ratio of two sums."""
    energies = torch.tensor(list(errors.energies.values()), dtype=torch.float64).reshape(-1, 2)
    shares = energies / energies.sum(0)
    spread = float((shares[:, 1] - shares[:, 0]).norm())
    margin = _STANDARD_ERRORS * spread * 10 / math.log(10)
    return min(margin, _MOST_MARGIN_DB) if math.isfinite(margin) else 0.0
