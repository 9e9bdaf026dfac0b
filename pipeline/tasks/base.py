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

ALLOWED_DROP = 0.01  # of the task's score, in a model that ships
FIND_THE_LAYERS = "In featuremap_similarity, start with the layers of lowest local SQNR."


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


@dataclass(frozen=True)
class Metric:
    """A figure that streams: each sample gives a row of numbers, and the rows add up.

    `sums(predictions, targets)` gives a batch's rows, and `of_sums` turns their total into the
    figure. By default that is the first sum over the second. The targets are the labels or,
    without `needs_labels`, the reference's predictions.
    """

    name: str
    sums: Callable[[Any, Any], Tensor]
    of_sums: Callable[[Tensor], Any] = _mean
    needs_labels: bool = True
    higher_is_better: bool = True
    is_share: bool = False  # so that it shows in percent and falls in points
    bounds: tuple[float, float] = (0.0, 1.0)  # of a share


@dataclass(frozen=True)
class Answer:
    """What one model makes of one batch. The reference's is decoded once for all the others."""

    task: Task
    model: Model
    batch: Batch
    indices: Sequence[int]  # of the samples, in their source
    outputs: Outputs

    @property
    def output(self) -> Tensor:
        """The scored one."""
        return self.outputs[self.task.paths[0]]

    @cached_property
    def predictions(self) -> Any:
        return self.task.predict(self)


class Task:
    """A subclass sets `metrics`. The first that needs labels is the task's score."""

    name = ""
    metrics: Sequence[Metric] = ()
    # The metric whose drop is the share of predictions that changed. `ship` allows 5%.
    agreement: str | None = "agreement"
    # True: its scorer's `doubts` and `ruins` replace the rules on the SQNR of the outputs it reads.
    has_own_rules = False
    loss_name: str | None = None  # in summaries. None: the task's name
    has_loss = True  # on labels
    needs_labels = True  # or else its score and its loss take their targets from the inputs
    has_large_outputs = False  # their error is only pooled: channels and samples would take copies
    reruns_model = False  # `predict` needs more of the model than a batch's outputs
    harm = "noise"  # what `probe` predicts: the error's share of the outputs' energy
    viewer = "pipeline.tasks.viewers.base.Viewer"  # finds its worst samples, and shows them

    # These are known once it is set up.
    evidence: Evidence
    paths: Sequence[str] = ()  # of the outputs that it reads, the scored one first
    unused: Collection[str] = ()  # by-products, whose error is shown and never held against it
    notes: Sequence[str] = ()  # what it assumed
    why = "it was asked for"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        """Why `auto` should choose this task, if it should. It may raise UnclearError."""
        return None

    def set_up(self, evidence: Evidence) -> None:
        """Learns the model's layout. Raises InputError where the outputs or labels do not fit."""

    def decode(self, output: Tensor, batch: Batch) -> Any:
        """The predictions in a batch's output, as the metrics take them."""
        return output

    def predict(self, answer: Answer) -> Any:
        """As `decode`, for a task that reads several outputs, or runs the model again."""
        return self.decode(answer.output, answer.batch)

    def targets(self, batch: Batch) -> Any:
        """The labels as the metrics take them, or None."""
        return batch.labels

    def metric_inputs(self, answer: Answer) -> tuple[Any, Any]:
        """A batch's part of what a user's metric gets: tensors or lists, and None for no labels."""
        return Padding(answer.batch).zeroed(answer.output), answer.batch.labels

    def loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """What training minimises on labelled data, and QAT with `loss: task`."""
        raise InputError(f"the task '{self.name}' has no loss. Set `loss`.")

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """As `loss`, for a task that reads several outputs, or more of the batch."""
        return self.loss(outputs[self.paths[0]], self.targets(batch))

    def ranked(self, output: Tensor, batch: Batch) -> Tensor:
        """What counts of an output: layers are ranked by the SQNR of this. It needs gradients."""
        return output

    def ranked_outputs(
        self, outputs: Outputs, expected: Outputs, batch: Batch
    ) -> dict[str, Tensor]:
        """As `ranked`, for a task that reads several outputs, or goes by the reference's.

        They have not been `paired`. Each keeps its path and its number of axes.
        QAT minimises their error.
        """
        return {
            path: self.ranked(it, batch) if path in self.paths[:1] else it
            for path, it in outputs.items()
        }

    def probe(self, outputs: Outputs, batch: Batch, draw: torch.Generator) -> tuple[Tensor, float]:
        """A random number to differentiate, and a total. With g its gradient at any value, an
        error e there is predicted to do the `harm` (g·e)² over the total, both summed over batches.
        """
        counted = {path: outputs[path] for path in self.counted if path in outputs} or outputs
        own = {path: it.detach() for path, it in counted.items()}
        found = map(Padding(batch).zeroed, self.ranked_outputs(counted, own, batch).values())
        values = torch.cat([it.flatten() for it in found]).float().nan_to_num(0, 0, 0)
        signs = torch.randint(2, values.shape, generator=draw) * 2 - 1
        return (values * signs).sum(), float(values.detach().square().sum())

    def harm_done(self, expected: Outputs, found: Outputs, batch: Batch) -> float:
        """What `probe` predicts, measured: a batch's part, before it is divided by the total."""
        paths = [path for path in self.counted if path in expected and path in found]
        sides = ({path: side[path] for path in paths} for side in (expected, found))
        one, other = (self.ranked_outputs(side, expected, batch) for side in sides)
        errors = ((other[it] - one[it]).where(one[it].isfinite(), 0) for it in paths)
        return sum(float(Padding(batch).zeroed(it).double().square().sum()) for it in errors)

    def channel_axis(self, graph: LayerGraph, path: str) -> int | None:
        """Each channel of an output is judged on its own scale. None: they count only together."""
        return graph.output_channel_axis(path)

    def ranked_axis(self, graph: LayerGraph, path: str) -> int | None:
        """As `channel_axis`, of what `ranked_outputs` gives."""
        return self.channel_axis(graph, path)

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        """Both sides with like in the place of like, so that their error can be measured."""
        return expected, found

    @property
    def pairs_outputs(self) -> bool:
        """Whether its outputs' error is that of what `paired` makes of them."""
        return type(self).paired is not Task.paired

    def scorer(self) -> Scorer:
        return Scorer(self)

    @property
    def counted(self) -> list[str]:
        """The outputs whose error ranks layers: all float ones or, without any, the others."""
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
        """`groups` has a number for each sample, by which intervals leave samples out."""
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
        """Once all batches are in. `groups` are those that hold samples."""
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
        """More for the model's row of `scores`."""
        return {}

    def doubts(self) -> Iterator[str]:
        """What speaks against the model, although its figures may be good."""
        return iter(())

    def ruins(self) -> Iterator[str]:
        """What rejects the model where no task score vouches for it."""
        return iter(())

    def unsettled(self) -> list[Objection] | None:
        """Why these samples are too few to tell. None leaves that to the usual rules."""
        return None

    def findings(self, model: str, reference: str) -> Iterator[Finding]:
        return iter(())


def score_of(score: Score, sums: Tensor, of_sums: Callable[[Tensor], Any], samples: int) -> Score:
    """Fills a score in, from sums of shape (groups, this model and the reference, ...)."""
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
