"""The task `detection`. It picks a reader for the outputs, and maps the labels' classes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core import configs
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.data.labels.boxes import BoxLabels
from pipeline.data.labels.classes import ClassNames, class_names, with_synonyms
from pipeline.models.layer_graph import LayerGraph
from pipeline.tasks.base import Answer, Scorer, Task
from pipeline.tasks.detection.boxes import Detections
from pipeline.tasks.detection.categories import (
    Classes,
    Pairs,
    class_pairs,
    classes_of,
    stated_names,
)
from pipeline.tasks.detection.detr import Queries
from pipeline.tasks.detection.final import Joined, Named
from pipeline.tasks.detection.layout import Layout
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.detection.post_processed import PostProcessed
from pipeline.tasks.detection.scorer import BoxScorer
from pipeline.tasks.detection.yolo import Anchors
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError

# The first layout that recognises the outputs reads them.
LAYOUTS: list[type[Layout]] = [PostProcessed, Queries, Named, Joined, Anchors]
_IMAGES_TO_SEE = 16


class Detection(Task):
    name = "detection"
    agreement = "detection_agreement"
    has_loss = False
    viewer = "pipeline.tasks.viewers.boxes.Boxes"

    layout: Layout
    threshold: float  # the score from which a box counts as a detection

    def __init__(self, **settings: Any) -> None:
        self._options = configs.parse(DetectionOptions, settings, "the task detection")
        self._classes: Classes | None = None

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        if _labels(evidence.batch):  # `set_up` refuses outputs that it cannot read
            return "the labels are boxes"
        layout = _layout(evidence, DetectionOptions())
        return layout.why if layout else None

    def set_up(self, evidence: Evidence) -> None:
        try:
            layout = _layout(evidence, self._options)
        except UnclearError as doubt:
            raise InputError(f"{doubt}.") from None
        if layout is None:
            shapes = (f"{evidence.names[p]} {list(it.shape)}" for p, it in evidence.outputs.items())
            raise InputError(
                f"the outputs ({', '.join(map(str.strip, shapes))}) are not a detector's in "
                f"{f'the layout {own}' if (own := self._options.layout) else 'a known layout'}. "
                "Name the layout, as in 'task={name:detection,layout:yolov8}', or make the model "
                "return `boxes`, `scores` and `labels`."
            )
        self.layout, self.paths = layout, layout.paths
        others = [path for path in evidence.outputs if path not in layout.paths]
        self._extra = [
            path
            for path in others
            if not (path in evidence.features or layout.is_by_product(path, evidence.outputs[path]))
        ]
        # An extra output is judged by its error, unless its rows follow boxes that can swap places.
        self.unused = [path for path in others if path not in self._extra or not layout.is_ordered]
        self.threshold = self._options.threshold or layout.threshold
        self.notes = [*layout.notes, f"a box is a detection from a score of {self.threshold:g}"]
        if labels := _labels(evidence.batch):
            categories = labels[0].categories
            known = self._class_names(has_names=bool(categories.names))
            self._classes, note = classes_of(categories, known, layout.class_count, self._seen)
            self.notes.append(note)

    def predict(self, answer: Answer) -> list[Detections]:
        """Each image's detections, in the pixels of its file if it has one."""
        placement = self.evidence.data.source.placement
        each = self.layout.detections(answer.outputs, answer.batch)
        each = [it[it.boxes.isfinite().all(1) & it.scores.isfinite()] for it in each]
        if not answer.batch.annotations:  # overlap needs no placement, which may be unknown
            try:
                placement(answer.indices[0])
            except InputError:
                return each
        for number, own in enumerate(map(placement, answer.indices)):
            if own is not None:
                boxes = own.to_original(each[number].boxes).clamp_min(0)
                boxes = boxes.minimum(torch.tensor(own.size * 2))
                each[number] = replace(each[number], boxes=boxes)
        return each

    def metric_inputs(self, answer: Answer) -> tuple[Any, Any]:
        return answer.predictions, self.targets(answer.batch)

    def targets(self, batch: Batch) -> list[BoxLabels] | None:
        """The labelled boxes, with their classes numbered as the model numbers them."""
        classes = self._classes
        return None if classes is None else [it.numbered(classes) for it in _labels(batch)]

    def ranked_outputs(
        self, outputs: Outputs, expected: Outputs, batch: Batch
    ) -> dict[str, Tensor]:
        return {**outputs, **self.layout.ranked(outputs, expected, batch)}

    def ranked_axis(self, graph: LayerGraph, path: str) -> int | None:
        """Anchors are not treated as channels, since a quiet anchor should not be scaled up."""
        is_weighed = self.layout.is_weighed and path in self.layout.counted
        return None if is_weighed else super().ranked_axis(graph, path)

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        return self.layout.paired(expected, found, batch)

    def scorer(self) -> Scorer:
        return BoxScorer(self)

    @property
    def counted(self) -> list[str]:
        judged = (it for it in self._extra if it not in self.unused)
        floats = (it for it in judged if self.evidence.outputs[it].is_floating_point())
        return [*self.layout.counted, *floats]

    @property
    def unjudged(self) -> list[str]:
        """The names of outputs that may matter, such as masks, but are not scored."""
        own = [self.evidence.names[path] for path in self._extra if path in self.unused]
        return [*own, *self.layout.unread]

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each class, from the model or else from the labels."""
        labels, classes = _labels(self.evidence.batch), self._classes or {}
        names = labels[0].categories.names if labels else {}
        return {classes[it]: names[it] for it in names if it in classes} | self._own_names

    @property
    def _own_names(self) -> dict[int, str]:
        names = stated_names(self.evidence)
        return dict(names) if self.layout.class_count in (None, len(names)) else {}

    def _class_names(self, has_names: bool) -> ClassNames | None:
        """The class names to match the labels with, or None if only numbers can be matched."""
        reading = self.evidence.data.source.reading
        if reading is not None and reading.classes is not None:
            return class_names(reading.classes, reading.facts, ())
        own = with_synonyms(self._own_names.items())
        return own if has_names and not own.are_placeholders else None

    def _seen(self) -> Pairs:
        data, model = self.evidence.data, self.evidence.model
        pairs: Pairs = Counter()
        batches = zip(data.batches, data, strict=True)
        for indices, batch in itertools.islice(batches, -(-_IMAGES_TO_SEE // data.batch_size)):
            found = self.predict(Answer(self, model, batch, indices, model.run(batch)))
            pairs += class_pairs(found, _labels(batch), self.threshold)
        return pairs


def _layout(evidence: Evidence, options: DetectionOptions) -> Layout | None:
    return next(filter(None, (kind.of(evidence, options) for kind in LAYOUTS)), None)


def _labels(batch: Batch) -> Sequence[BoxLabels]:
    return [it for it in batch.annotations if isinstance(it, BoxLabels)]
