"""The default viewer. It ranks samples by the task's first metric, and shows outputs as numbers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from pipeline.core.results import Panel, Row, Span
from pipeline.data.labels.classes import names_by_index
from pipeline.metrics.padding import Padding
from pipeline.tasks.base import Answer, Metric, Scorer, Task, metric_rows
from pipeline.tasks.viewers import pictures

LABEL = "label"
MOST_LINES = 8  # of a panel
_WITH_SYNONYMS = 1000  # from this many classes on, names list synonyms, as ImageNet's do
_MOST_CHARS = 1200  # of one text


class Degradation(NamedTuple):
    """How much worse a model does on one sample than the reference."""

    order: tuple[float, ...] = ()  # the sort key. Greater is worse, and the SQNR breaks ties
    # These go in the table, so they must not reveal the sample's content.
    figures: Row | None = None


@dataclass
class Viewer:
    """Ranks and shows samples. A task names its subclass in `Task.viewer`.

    Without `show_samples`, only `degradations` is called.
    """

    task: Task
    reference: str
    model: str
    _names: dict[int, dict[int, str]] = field(default_factory=dict)

    def degradations(self, own: Answer, reference: Answer) -> Iterable[Degradation]:
        """A `Degradation` for each sample of the batch."""
        count = len(own.batch)
        for metric in self.task.metrics:
            targets = self.task.targets(own.batch) if metric.needs_labels else reference.predictions
            if targets is not None:
                sides = (
                    metric_rows(metric, it.predictions, targets, count) for it in (own, reference)
                )
                values, before = ([_of_one_sample(metric, row) for row in it] for it in sides)
                sign = 1 if metric.higher_is_better else -1
                drops = (sign * (old - new) for old, new in zip(before, values, strict=True))
                return [
                    Degradation(
                        (0.0 if math.isnan(drop) else drop,), {metric.name: value, "drop": drop}
                    )
                    for drop, value in zip(drops, values, strict=True)
                ]
        return [Degradation()] * count

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        """Shows one sample of the batch, with its label and both models' answers."""
        yield from self.inputs(own, row)
        expected, found = self.task.paired(reference.outputs, own.outputs, own.batch)
        pair = [it[self.task.paths[0]] for it in (expected, found)]
        if pair[0].shape[:1] == (len(own.batch),):
            one, other = (Padding(own.batch).zeroed(it)[row].detach().cpu() for it in pair)
            if isinstance(labels := self.task.targets(own.batch), Tensor):
                yield _of_values(LABEL, labels[row], one, other)
            yield _of_values(self.reference, one, one, other)
            yield _of_values(self.model, other, one, other)

    def completed(self, panels: list[Panel], index: int, scorer: Scorer) -> list[Panel]:
        """Called after the last batch, to add panels that depend on the other samples."""
        return panels

    def inputs(self, answer: Answer, row: int) -> Iterator[Panel]:
        """Shows a sample's input. An audio clip gets no panel, and is known by its file name."""
        index, first = answer.indices[row], answer.batch.inputs[0][row]
        if texts := self.task.evidence.data.source.texts_of(index):
            yield Panel(title="text", lines=[line(text) for text in texts])
        elif picture := self.picture(answer, row):
            yield Panel(title="input", picture=pictures.encoded(picture))
        elif self.task.evidence.data.source.file_of(index) is None:
            yield Panel(title="input", lines=[line(_numbers(first))])

    def picture(self, answer: Answer, row: int) -> Image.Image | None:
        """A thumbnail of the sample's image file, or else of its input tensor."""
        if image := self.task.evidence.data.source.picture_of(answer.indices[row]):
            return pictures.thumbnail(image)
        return self.input_picture(answer, row)

    def input_picture(self, answer: Answer, row: int) -> Image.Image | None:
        return next(filter(None, (pictures.of_tensor(it[row]) for it in answer.batch.inputs)), None)

    def class_name(self, index: int, classes: int) -> str:
        if classes not in self._names:
            evidence = self.task.evidence
            source = evidence.data.source
            given = source.reading.classes if source.reading else None
            self._names[classes] = names_by_index(
                given, evidence.facts, source.class_folders, classes
            )
        name = self._names[classes].get(index, f"class {index}")
        return name.partition(", ")[0] if classes >= _WITH_SYNONYMS else name


def _of_one_sample(metric: Metric, sums: Tensor) -> float:
    """The metric on one sample, or NaN. A metric such as precision may be undefined there."""
    try:
        return float(metric.of_sums(sums))
    except Exception:  # a real bug still raises when the metric runs on all samples
        return math.nan


def line(text: str, marked: bool = False, colour: str | None = None) -> list[Span]:
    cut = text if len(text) <= _MOST_CHARS else f"{text[:_MOST_CHARS]}…"
    return [Span(text=cut, marked=marked, colour=colour)]


def capped(lines: list[list[Span]], total: int) -> list[list[Span]]:
    return lines + [line(f"and {total - len(lines)} more")] * (total > len(lines))


def _numbers(values: Tensor, most: int = 24) -> str:
    listed = ", ".join(map(_number, values.flatten()[:most].tolist()))
    return listed + f", … of shape {list(values.shape)}" * (values.numel() > most)


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _of_values(title: str, values: Tensor, expected: Tensor, found: Tensor) -> Panel:
    """A panel with the values as a picture, or else those on which the models differ most."""
    if values.numel() <= 1 or values.numel() != expected.numel():
        return Panel(title=title, lines=[line(_numbers(values))])
    values = values.reshape(expected.shape)
    if picture := pictures.of_tensor(values, expected):
        return Panel(title=title, picture=pictures.encoded(picture))
    kind = torch.complex128 if expected.is_complex() else torch.float64
    errors = (expected.to(kind) - found.to(kind)).abs().flatten().nan_to_num(math.inf)
    places = errors.topk(min(MOST_LINES, len(errors))).indices.sort().values
    axes = torch.stack(torch.unravel_index(places, values.shape), 1).tolist()
    worst = errors.argmax() if errors.any() and title != LABEL else None
    lines = [
        line(f"{where} {_number(values.flatten()[place].item())}", bool(place == worst))
        for place, where in zip(places, axes, strict=True)
    ]
    return Panel(title=title, lines=lines)
