"""Streams a model's outputs against the reference's, for `evaluate` and for `tune`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, ExtraMetrics, ExtraSums, shaped_like
from pipeline.metrics.intervals import Score, sample_groups
from pipeline.metrics.output_errors import OutputErrors, OutputFigures
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.tasks.base import Scored
from pipeline.tasks.choice import choose_task
from pipeline.tasks.options import own_metrics
from pipeline.tasks.user_metrics import user_score

Outputs = Mapping[str, Tensor]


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
        if not outputs:
            raise InputError("the reference returns no tensor to score")
        if output is not None and output not in outputs:
            hint = did_you_mean(output, outputs)
            raise InputError(f"the reference has no output '{output}'. {hint}")
        first = next((path for path, it in outputs.items() if it.ndim), next(iter(outputs)))
        batch, paths = data.first(), outputs if output is None else [output]
        graph = reference.layer_graph(batch)
        self.path = first if output is None else output
        self.channel_axes = {path: graph.output_channel_axis(path) for path in paths}
        # Only a batch of several samples shows an output's true rank.
        self.ranks = {path: outputs[path].ndim for path in paths if len(batch) > 1}
        self.task, self.user_metrics = choose_task(task), own_metrics(metrics)
        self.error_metrics = [it for it in ("cosine", "mse", "l1", "kl") if it in metrics]
        name, axis = reference.output_name(self.path), self.channel_axes[self.path]
        self.scored = Scored(name, axis, class_axis, data.source.assumed_classes)
        self.class_axis = self.scored.axis_of(outputs[self.path], batch.labels)
        self.groups = dict(zip(data.indices, sample_groups(data.samples), strict=True))
        self.is_random = data.source.is_random


class Scores:
    """Of one model. Read its figures once all the batches are in."""

    def __init__(self, name: str, scoring: Scoring, needs_all_outputs: bool = True) -> None:
        self.name, self.scoring, self.samples = name, scoring, 0
        self.scorer = scoring.task.scorer(scoring.scored)
        self.outputs = {path: OutputErrors(axis) for path, axis in scoring.channel_axes.items()}
        self._needs_all_outputs = needs_all_outputs
        self._kl = ExtraSums(ExtraMetrics("kl" in scoring.error_metrics, {}), scoring.class_axis)
        self._groups: set[int] = set()
        self._kept: list[tuple[Tensor, Tensor, Tensor | None, Tensor]] = []  # for user metrics

    @property
    def error(self) -> ErrorSums:
        """Of the scored output."""
        return self.outputs[self.scoring.path].pooled

    def add(self, expected: Outputs, found: Outputs, batch: Batch, indices: Sequence[int]) -> None:
        scored, padding = self.scoring.path, Padding(batch)
        if scored not in found and len(found) != 1:
            hint = did_you_mean(scored, found)
            raise InputError(f"{self.name} has no output '{scored}'. {hint}")
        found = found if scored in found else {scored: next(iter(found.values()))}
        pairs = {}
        for path in self.outputs.keys() & expected.keys():
            reference = expected[path]
            if path not in found:
                self.outputs[path].is_unmatched |= self._needs_all_outputs
                continue
            is_short = reference.ndim < self.scoring.ranks.get(path, reference.ndim + 1)
            if len(batch) == 1 and 1 not in reference.shape and is_short:
                reference = reference.unsqueeze(0)  # a bare squeeze() took the batch axis
            pairs[path] = reference, shaped_like(found[path], reference)
            self.outputs[path].add(*pairs[path], padding, indices)
        reference, value = pairs[scored]
        if value.shape != reference.shape:
            raise InputError(
                f"{self.name} gives shape {list(value.shape)}, but the reference gives "
                f"{list(reference.shape)}"
            )
        if value.is_floating_point() != reference.is_floating_point():
            raise InputError(
                f"{self.name} gives {value.dtype}, but the reference gives {reference.dtype}. "
                "Have it dequantize its output."
            )
        groups = torch.tensor([self.scoring.groups[index] for index in indices])
        self.samples += len(batch)
        self._groups.update(groups.tolist())
        self.scorer.add(value, reference, batch, groups)
        self._kl.add(reference, value, batch)
        if self.scoring.user_metrics:
            self._kept.append((value, reference, batch.labels, groups))

    @cached_property
    def of_task(self) -> list[Score]:
        return self.scorer.scores(sorted(self._groups))

    @cached_property
    def of_user(self) -> list[Score]:
        if not self._kept:
            return []
        values, expected, labels, groups = zip(*self._kept, strict=True)
        known = [it for it in labels if it is not None]
        metrics = self.scoring.user_metrics
        return [user_score(it, values, expected, known, torch.cat(groups)) for it in metrics]

    @cached_property
    def metrics(self) -> dict[str, Score]:
        """The user's first, since they were asked for. One that is named as ours replaces it."""
        figures = self._kl.figures()
        figures |= {it: getattr(self.error, it) for it in ("cosine", "mse", "l1", "sqnr_db")}
        errors = [
            Score(name, name in ("cosine", "sqnr_db"), value=figures[name])
            for name in (*self.scoring.error_metrics, "sqnr_db")
        ]
        state = f"the output's state is {self.error.state}"
        errors = [replace(it, reason=state) if it.value is None else it for it in errors]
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
    def task_score(self) -> Score | None:
        """The one that says how good the scored output is, so that its error need not."""
        first = next((it for it in self.of_task if it.uses_labels), None)
        return first if first and first.drop is not None else None
