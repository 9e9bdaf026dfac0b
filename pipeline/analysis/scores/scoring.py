"""Streams a model's outputs against the reference's, for `evaluate` and for `tune`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.scores.worst import WorstSamples
from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, ExtraMetrics, ExtraSums, shaped_like
from pipeline.metrics.intervals import Score, sample_groups
from pipeline.metrics.output_errors import OutputErrors, OutputFigures
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.tasks.base import Answer
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence, Outputs
from pipeline.tasks.options import own_metrics
from pipeline.tasks.user_metrics import user_score


class Scoring:
    """What is scored, and how. It is the same for all the models."""

    def __init__(
        self,
        reference: Model,
        outputs: Outputs,  # the reference's, for the first batch
        data: Data,
        output: str | None = None,
        task: Any = "auto",
        metrics: Sequence[plugins.Reference] = (),
        class_axis: int | None = None,
    ) -> None:
        evidence = Evidence(reference, data, outputs, output, class_axis)
        self.task, self.user_metrics = choose_task(task, evidence), own_metrics(metrics)
        batch, paths = evidence.batch, outputs if output is None else self.task.paths
        graph, self.path = reference.layer_graph(batch), self.task.paths[0]
        self.channel_axes = {path: self.task.channel_axis(graph, path) for path in paths}
        # Only a batch of several samples shows an output's true rank.
        self.ranks = {path: outputs[path].ndim for path in paths if len(batch) > 1}
        self.error_metrics = [it for it in ("cosine", "mse", "l1", "kl") if it in metrics]
        if self.task.error_name == "kl" and "kl" in metrics:  # it is the task's own
            self.error_metrics.remove("kl")
        self.class_axis = evidence.axis_of(outputs[self.path], batch.labels)
        rows = {index: index // data.source.samples_per_row for index in data.indices}
        distinct = dict.fromkeys(rows.values())
        groups = dict(zip(distinct, sample_groups(len(distinct)), strict=True))
        self.groups = {index: groups[row] for index, row in rows.items()}
        self.is_random = data.source.is_random

    def expected(self, outputs: Outputs, batch: Batch, indices: Sequence[int]) -> Answer:
        """The reference's answer for a batch, which every other model is compared with."""
        outputs = dict(outputs)
        for path in outputs.keys() & self.channel_axes.keys():
            is_short = outputs[path].ndim < self.ranks.get(path, outputs[path].ndim + 1)
            if len(batch) == 1 and 1 not in outputs[path].shape and is_short:
                outputs[path] = outputs[path].unsqueeze(0)  # a bare squeeze() took the batch axis
        return Answer(self.task, self.task.evidence.model, batch, indices, outputs)


class Scores:
    """The scores of one model. Read its figures after all the batches have been added."""

    def __init__(self, name: str, scoring: Scoring, needs_all_outputs: bool = True) -> None:
        self.name, self.scoring, self.samples = name, scoring, 0
        self.scorer = scoring.task.scorer()
        is_large = scoring.task.has_large_outputs
        self.outputs = {
            path: OutputErrors(axis, is_large) for path, axis in scoring.channel_axes.items()
        }
        self.worst: WorstSamples | None = None  # set by the caller, to collect the worst samples
        self._needs_all_outputs = needs_all_outputs
        self._kl = ExtraSums(ExtraMetrics("kl" in scoring.error_metrics, {}), scoring.class_axis)
        self._groups: set[int] = set()
        self._is_reference = False
        self._kept: list[tuple[Any, Any, Any, Tensor]] = []  # for user metrics

    @property
    def error(self) -> ErrorSums:
        """The error of the scored output."""
        return self.outputs[self.scoring.path].pooled

    def add(
        self, expected: Answer, model: Model | None = None, found: Outputs | None = None
    ) -> None:
        """Adds a batch. Without `model` and `found`, the reference is compared with itself."""
        batch, indices, scored = expected.batch, expected.indices, self.scoring.path
        own = expected
        if model is not None and found is not None:
            own = replace(expected, model=model, outputs=self._alike(found, expected.outputs))
        self._is_reference = own is expected
        wanted, found = self.scoring.task.paired(expected.outputs, own.outputs, batch)
        padding = Padding(batch)
        for path in self.outputs.keys() & wanted.keys():
            if path in found:
                self.outputs[path].add(wanted[path], found[path], padding, indices)
            else:
                self.outputs[path].is_unmatched |= self._needs_all_outputs
        reference, value = wanted[scored], found[scored]
        if value.shape != reference.shape:
            raise InputError(
                f"the output of {self.name} has shape {list(value.shape)}, but the reference "
                f"gives {list(reference.shape)}. The two cannot be compared"
            )
        if value.is_floating_point() != reference.is_floating_point():
            raise InputError(
                f"{self.name} gives {value.dtype}, but the reference gives {reference.dtype}. "
                "Make the model dequantize its output."
            )
        groups = torch.tensor([self.scoring.groups[index] for index in indices])
        self.samples += len(batch)
        self._groups.update(groups.tolist())
        self.scorer.add(own, expected, groups)
        if self.worst:
            self.worst.add(own, expected, wanted, found)
        self._kl.add(reference, value, batch)
        if self.scoring.user_metrics:
            inputs = self.scoring.task.metric_inputs
            reference, labels = inputs(expected)
            self._kept.append(
                (reference if own is expected else inputs(own)[0], reference, labels, groups)
            )

    def _alike(self, found: Outputs, expected: Outputs) -> Outputs:
        """The model's outputs, renamed to the reference's paths and reshaped to its shapes."""
        paths = self.scoring.task.paths
        if len(found) == len(paths) == 1:
            found = {paths[0]: next(iter(found.values()))}
        for path in (path for path in paths if path not in found):
            raise InputError(f"{self.name} has no output '{path}'. {did_you_mean(path, found)}")
        return {p: shaped_like(it, expected[p]) if p in expected else it for p, it in found.items()}

    @cached_property
    def of_task(self) -> list[Score]:
        return self._exact(self.scorer.scores(sorted(self._groups)))

    @cached_property
    def of_user(self) -> list[Score]:
        if not self._kept:
            return []
        values, expected, labels, groups = zip(*self._kept, strict=True)
        known = [it for it in labels if it is not None]
        metrics = self.scoring.user_metrics
        return self._exact(
            [user_score(it, values, expected, known, torch.cat(groups)) for it in metrics]
        )

    def _exact(self, scores: list[Score]) -> list[Score]:
        """Gives the reference's own drop an interval of no width, since that drop is always 0."""
        return [
            replace(it, drop_low=0.0, drop_high=0.0) if self._is_reference and it.drop == 0 else it
            for it in scores
        ]

    @cached_property
    def metrics(self) -> dict[str, Score]:
        """All scores by name. The user's metrics come first, and replace ours of the same name."""
        figures = self._kl.figures()
        figures |= {it: getattr(self.error, it) for it in ("cosine", "mse", "l1", "sqnr_db")}
        errors = [
            Score(name, name in ("cosine", "sqnr_db"), value=figures[name])
            for name in (*self.scoring.error_metrics, "sqnr_db")
        ]
        state = f"the output's state is {self.error.state}"
        errors = [replace(it, reason=state) if it.value is None else it for it in errors]
        taken = {it.metric for it in self.of_task}  # such as an embedding's `cosine`
        errors = [
            replace(it, metric=f"output_{it.metric}") if it.metric in taken else it for it in errors
        ]
        found: dict[str, Score] = {}
        for score in (*self.of_user, *self.of_task, *errors):
            found.setdefault(score.metric, score)
        return found

    @cached_property
    def output_figures(self) -> dict[str, OutputFigures]:
        return {
            path: errors.figures()
            for path, errors in self.outputs.items()
            if errors.pooled.count or errors.pooled.nonfinite or errors.is_unmatched
        }

    @property
    def judged(self) -> dict[str, OutputFigures]:
        """The figures of the outputs that count in the decision."""
        unused = self.scoring.task.unused
        return {path: it for path, it in self.output_figures.items() if path not in unused}

    @property
    def task_score(self) -> Score | None:
        """The task's main score on labels, if measured. It replaces the checks on output SQNR."""
        first = next((it for it in self.of_task if it.uses_labels), None)
        return (
            first if first and first.drop is not None and self.scoring.task.needs_labels else None
        )
