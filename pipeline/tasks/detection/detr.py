"""Reads DETR's family: each query has class logits, and a box in fractions of the image's sides."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.tasks.detection.boxes import Candidates, Detections, corners
from pipeline.tasks.detection.layout import Layout, in_pixels
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError

_LAYOUTS = ("detr", "detr_sigmoid")
_MOST = 100  # how many (query, class) pairs the models with a sigmoid keep


class Queries(Layout):
    threshold = 0.5
    is_ordered = False

    def __init__(self, evidence: Evidence, paths: list[str], layout: str, processor: Any) -> None:
        self.paths, self._names, self._processor = paths, evidence.names, processor
        self._has_background = layout == "detr"
        self.class_count = evidence.outputs[paths[0]].shape[2] - self._has_background
        self.why = "it gives class logits and a box for each query"
        self.notes = ["queries may swap roles, so each is compared with the one most like it"]
        if not self._has_background:
            self.threshold = 0.3

    @classmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        outputs = evidence.outputs
        named = {name: path for path, name in evidence.names.items()}
        paths = [named.get("logits", named.get("pred_logits")), named.get("pred_boxes")]
        found = [path for path in paths if path is not None]
        if len(found) < 2 and options.layout in _LAYOUTS and len(outputs) == 2:
            found = sorted(outputs, key=lambda path: outputs[path].shape[-1:] == (4,))
        found = [path for path in found if outputs[path].ndim == 3]
        if options.layout not in (None, *_LAYOUTS) or len(found) < 2:
            return None
        logits, boxes = (outputs[path] for path in found)
        if boxes.shape != (*logits.shape[:2], 4):
            return None
        if options.layout:
            return cls(evidence, found, options.layout, None)
        config = evidence.facts.config
        if (surplus := logits.shape[2] - getattr(config, "num_labels", -1)) not in (0, 1):
            raise UnclearError(
                "the outputs look like DETR's, but no config says whether the last logit is 'no "
                "object'. If it is, as in DETR and YOLOS, set "
                "'task={name:detection,layout:detr}'. If each class has a sigmoid, as in RT-DETR, "
                "the layout is detr_sigmoid"
            )
        if not getattr(config, "use_focal_loss", True):  # its processor would have to be told
            return cls(evidence, found, "detr", None)
        processor = getattr(evidence.data.source, "processor", None)
        processor = processor if hasattr(processor, "post_process_object_detection") else None
        return cls(evidence, found, "detr" if surplus else "detr_sigmoid", processor)

    def candidates(self, outputs: Outputs, batch: Batch) -> Candidates:
        logits, boxes = (outputs[path].float() for path in self.paths)
        scores = logits.softmax(2)[..., :-1] if self._has_background else logits.sigmoid()
        return Candidates(corners(boxes, "cxcywh"), scores)

    def detections(self, outputs: Outputs, batch: Batch) -> list[Detections]:
        if self._processor is None:
            found = self.candidates(outputs, batch)
            each = list(map(self._kept, found.boxes, found.scores))
        else:
            named = {self._names[p]: it.float() for p, it in outputs.items() if p in self._names}
            results = self._processor.post_process_object_detection(
                SimpleNamespace(**named), threshold=0.0, target_sizes=[(1, 1)] * len(batch)
            )
            each = [Detections(it["boxes"], it["scores"], it["labels"]) for it in results]
        return [
            Detections(in_pixels(it.boxes * share, batch), it.scores, it.classes)
            for it, share in zip(each, _real_shares(batch), strict=True)
        ]

    def is_by_product(self, path: str, output: Tensor) -> bool:
        return "mask" not in self._names[path]

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        """Flattens the boxes into one list.

        Otherwise each query, mostly unused, would be a channel.
        """
        path = self.paths[1]
        one, other = super().paired(expected, found, batch)
        return {**one, path: one[path].flatten(0, -2)}, {**other, path: other[path].flatten(0, -2)}

    def _kept(self, boxes: Tensor, scores: Tensor) -> Detections:
        if self._has_background:
            return Detections(boxes, *scores.max(1))
        best, places = scores.flatten().topk(min(max(_MOST, len(boxes)), scores.numel()))
        return Detections(boxes[places // scores.shape[1]], best, places % scores.shape[1])


def _real_shares(batch: Batch) -> Tensor:
    """The fraction of each image's sides that is not padding, which the boxes are relative to."""
    mask = batch.named.get("pixel_mask")
    if mask is None or mask.ndim != 3:
        return torch.ones(len(batch), 4)
    return torch.stack([mask.any(axis).float().mean(1) for axis in (1, 2, 1, 2)], 1)
