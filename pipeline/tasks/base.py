"""What every task gives: its predictions, its metrics, its loss and the error to rank layers by."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Objection, Row
from pipeline.data.batch import Batch
from pipeline.metrics.intervals import GROUPS, Score, jackknifed
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.models.layer_graph import LayerGraph
from pipeline.tasks.evidence import Evidence, Outputs

ALLOWED_DROP = 0.01  # the largest drop in the task's score that the decision `ship` allows
FIND_THE_LAYERS = (
    "To find the cause, look at the layers with the lowest local SQNR in `featuremap_similarity`."
)


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


@dataclass(frozen=True)
class Metric:
    """A metric that is computed from sums, so that memory does not grow with the data.

    `sums(predictions, targets)` returns a number or a row of numbers for each sample of a batch.
    `of_sums` turns the total of those rows into the metric. By default it divides the first sum by
    the second, and single numbers are averaged. The targets are the labels or, if `needs_labels` is
    false, the reference's predictions. Set `is_share` for a metric from 0 to 1.
    """

    name: str
    sums: Callable[[Any, Any], Tensor]
    of_sums: Callable[[Tensor], Any] = _mean
    needs_labels: bool = True
    higher_is_better: bool = True
    is_share: bool = False  # it is then shown in percent, and its drop in points
    bounds: tuple[float, float] = (0.0, 1.0)  # the range of a share


@dataclass(frozen=True)
class Answer:
    """One model's outputs and predictions for one batch. The predictions are decoded once."""

    task: Task
    model: Model
    batch: Batch
    indices: Sequence[int]  # of the samples, in their source
    outputs: Outputs

    @property
    def output(self) -> Tensor:
        """The output that is scored."""
        return self.outputs[self.task.paths[0]]

    @cached_property
    def predictions(self) -> Any:
        return self.task.predict(self)


class Task:
    """What a model's outputs mean: how to decode them, score them and train on them.

    A subclass sets `metrics`, and overrides `decode`, `loss` and `ranked` as it needs. The first
    metric that needs labels is the task's score, which decisions use. For a score that is not a
    share, one point is 1% of the reference's value.
    """

    name = ""
    metrics: Sequence[Metric] = ()
    # The metric whose drop is the share of predictions that changed. `ship` allows 5%.
    agreement: str | None = "agreement"
    # If true, the scorer's `doubts` and `ruins` judge the outputs in `paths`, in place of the
    # general rules on SQNR.
    has_own_rules = False
    loss_name: str | None = None  # the name of the loss in summaries. None: the task's name
    has_loss = True  # whether it has a loss on labels
    needs_labels = True  # if false, its score and its loss take their targets from the inputs
    has_large_outputs = False  # if true, error is not measured by channel or sample, to save memory
    reruns_model = False  # whether `predict` runs the model again
    error_name = "noise"  # what `probe` predicts: the error's share of the outputs' energy
    viewer = "pipeline.tasks.viewers.base.Viewer"  # finds its worst samples, and shows them

    # These are set by `choose_task` and `set_up`.
    evidence: Evidence
    paths: Sequence[str] = ()  # the paths of the outputs that it reads, the scored one first
    unused: Collection[str] = ()  # outputs whose error is shown, but does not count in decisions
    notes: Sequence[str] = ()  # what it assumed
    why = "it was asked for"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        """The reason why `auto` should choose this task, or None. It may raise UnclearError."""
        return None

    def set_up(self, evidence: Evidence) -> None:
        """Inspects the model's outputs. Raises InputError if they or the labels do not fit."""

    def decode(self, output: Tensor, batch: Batch) -> Any:
        """The predictions in a batch's output, as the metrics take them."""
        return output

    def predict(self, answer: Answer) -> Any:
        """Like `decode`, for a task that reads several outputs or runs the model again."""
        return self.decode(answer.output, answer.batch)

    def targets(self, batch: Batch) -> Any:
        """The labels as the metrics take them, or None."""
        return batch.labels

    def metric_inputs(self, answer: Answer) -> tuple[Any, Any]:
        """The outputs and labels that a user's metric gets for a batch. The labels may be None."""
        return Padding(answer.batch).zeroed(answer.output), answer.batch.labels

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """What training minimises on labelled data, and QAT with `loss: task`."""
        raise InputError(f"the task '{self.name}' has no loss. Set `loss`.")

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Like `loss`, for a task that reads several outputs or other parts of the batch."""
        return self.loss(outputs[self.paths[0]], self.targets(batch))

    def ranked(self, output: Tensor, batch: Batch) -> Tensor:
        """The part of an output whose SQNR ranks the layers. It must be differentiable."""
        return output

    def ranked_outputs(
        self, outputs: Outputs, expected: Outputs, batch: Batch
    ) -> dict[str, Tensor]:
        """Like `ranked`, for a task that reads several outputs or needs the reference's outputs.

        The outputs have not gone through `paired`. Each result must keep its path and its number of
        axes. QAT minimises the error of these results.
        """
        return {
            path: self.ranked(it, batch) if path in self.paths[:1] else it
            for path, it in outputs.items()
        }

    def probe(self, outputs: Outputs, batch: Batch, draw: torch.Generator) -> tuple[Tensor, float]:
        """A random projection of the outputs to backpropagate, and a normalising total.

        If g is the projection's gradient at a tensor, an error e in that tensor is predicted to
        cause the output error (g·e)² / total, with both parts summed over the batches.
        """
        counted = {path: outputs[path] for path in self.counted if path in outputs} or outputs
        own = {path: it.detach() for path, it in counted.items()}
        found = map(Padding(batch).zeroed, self.ranked_outputs(counted, own, batch).values())
        values = torch.cat([it.flatten() for it in found]).float().nan_to_num(0, 0, 0)
        signs = torch.randint(2, values.shape, generator=draw) * 2 - 1
        return (values * signs).sum(), float(values.detach().square().sum())

    def measure_error(self, expected: Outputs, found: Outputs, batch: Batch) -> float:
        """Measures the error that `probe` predicts for one batch, not divided by the total."""
        paths = [path for path in self.counted if path in expected and path in found]
        sides = ({path: side[path] for path in paths} for side in (expected, found))
        one, other = (self.ranked_outputs(side, expected, batch) for side in sides)
        errors = ((other[it] - one[it]).where(one[it].isfinite(), 0) for it in paths)
        return sum(float(Padding(batch).zeroed(it).double().square().sum()) for it in errors)

    def channel_axis(self, graph: LayerGraph, path: str) -> int | None:
        """The axis along which each channel is judged on its own scale. None pools the channels."""
        return graph.output_channel_axis(path)

    def ranked_axis(self, graph: LayerGraph, path: str) -> int | None:
        """Like `channel_axis`, for the results of `ranked_outputs`."""
        return self.channel_axis(graph, path)

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        """Both models' outputs, reordered so that matching items line up for comparison."""
        return expected, found

    @property
    def pairs_outputs(self) -> bool:
        """Whether this task reorders outputs in `paired`."""
        return type(self).paired is not Task.paired

    def scorer(self) -> Scorer:
        return Scorer(self)

    @property
    def counted(self) -> list[str]:
        """The outputs whose error ranks layers: the float outputs, or all if none is float."""
        outputs = self.evidence.outputs
        if self.evidence.asked is not None:
            return list(self.paths)
        paths = [it for it in dict.fromkeys([*self.paths, *outputs]) if it not in self.unused]
        return [path for path in paths if outputs[path].is_floating_point()] or paths


class NoTask(Task):
    """The outputs predict nothing that can be scored, so only their error is measured."""

    name = "none"


class Scorer:
    """Streams one model's metrics, and the reference's on the same samples."""

    def __init__(self, task: Task) -> None:
        self.task, self.samples = task, 0
        # By metric: the sums of this model and of the reference, for each group of samples.
        self._sums: dict[str, Tensor] = {}

    def add(self, own: Answer, reference: Answer, groups: Tensor) -> None:
        """Adds a batch. `groups` gives each sample's group for the jackknife."""
        batch = own.batch
        self.samples += len(batch)
        for metric in self.task.metrics:
            targets = self.task.targets(batch) if metric.needs_labels else reference.predictions
            if targets is not None:
                rows = [
                    metric_rows(metric, it.predictions, targets, len(batch))
                    for it in (own, reference)
                ]
                empty = torch.zeros(GROUPS, 2, rows[0].shape[1], dtype=torch.float64)
                self._sums.setdefault(metric.name, empty).index_add_(
                    0, groups, torch.stack(rows, 1)
                )

    def scores(self, groups: Sequence[int]) -> list[Score]:
        """The scores, after the last batch.

        `groups` lists the jackknife groups that are not empty.
        """
        scores = []
        for it in self.task.metrics:
            score = Score(it.name, it.higher_is_better, it.is_share, it.needs_labels, it.bounds)
            if it.name in self._sums:
                scores.append(
                    score_of(score, self._sums[it.name][list(groups)], it.of_sums, self.samples)
                )
            else:
                scores.append(replace(score, reason="the data has no labels"))
        return scores

    def columns(self) -> Row:
        """Extra columns for the model's row of the table `scores`."""
        return {}

    def doubts(self) -> Iterator[str]:
        """Reasons to give the model the decision `check`, even if its metrics are good."""
        return iter(())

    def ruins(self) -> Iterator[str]:
        """Reasons to reject the model. They apply only if there is no task score on labels."""
        return iter(())

    def unsettled(self) -> list[Objection] | None:
        """Objections that the samples are too few to decide. None applies the general rules."""
        return None

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        return iter(())


def score_of(score: Score, sums: Tensor, of_sums: Callable[[Tensor], Any], samples: int) -> Score:
    """Computes a score and its intervals from sums of shape (groups, 2, ...).

    Axis 1 has this model's sums and then the reference's.
    """
    total = sums.sum(0)

    def without(side: int, group: int | None) -> float:
        return float(of_sums(total[side] - (0 if group is None else sums[group, side])))

    return jackknifed(score, partial(without, 0), partial(without, 1), len(sums), samples)


def metric_rows(metric: Metric, predictions: Any, targets: Any, samples: int) -> Tensor:
    rows = torch.as_tensor(metric.sums(predictions, targets)).double().cpu()
    if rows.ndim == 1:  # one number for each sample: the figure is their mean
        rows = torch.stack([rows, torch.ones_like(rows)], 1)
    if rows.ndim != 2 or len(rows) != samples:
        raise InputError(
            f"the metric '{metric.name}' must give a number or a row for each of {samples} "
            f"samples, not shape {list(rows.shape)}"
        )
    return rows
