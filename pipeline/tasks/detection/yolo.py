"""Reads YOLO's raw output, which has each anchor's centre, size and class scores."""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.tasks.detection.boxes import Candidates, Detections, corners, nms
from pipeline.tasks.detection.layout import Layout, are_fractions, image_size, in_pixels
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError

_LAYOUTS = ("yolov5", "yolov8")
_LEAST_SCORE, _MOST_CANDIDATES, _MOST = 0.001, 3000, 300
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS_IN_A_CELL = 3  # of YOLOv3 to YOLOv7
_SLACK = 0.02  # a quantized sigmoid may lie a step outside its range


class Anchors(Layout):
    def __init__(
        self, evidence: Evidence, axis: int, layout: str, options: DetectionOptions
    ) -> None:
        self.paths, self._axis, self._overlap = [evidence.path], axis, options.nms_iou
        self._has_objectness, self._format = layout == "yolov5", options.box_format or "cxcywh"
        rows = evidence.output.movedim(axis, 2)
        self.class_count = rows.shape[2] - 4 - self._has_objectness
        self._are_fractions = are_fractions(rows[..., :4])
        parts = "a box, its objectness" if self._has_objectness else "a box"
        self.why = f"each of {rows.shape[1]} anchors has {parts} and class scores, as in {layout}"
        self.notes = [
            f"the model has no NMS, so it was done in float Python, by class at IoU {self._overlap}"
        ]

    @classmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        output, layout = evidence.output, options.layout
        if layout not in (None, *_LAYOUTS) or output.ndim != 3 or not output.is_floating_point():
            return None
        least = 6 if layout == "yolov5" else 5
        axes = [axis for axis in (1, 2) if _has_scores(output.movedim(axis, 2), least)]
        if layout and not axes:
            raise InputError(
                f"an output of shape {list(output.shape)} is not of the layout {layout}: neither "
                "axis has 4 box values followed only by scores from 0 to 1. A sigmoid may be "
                "missing, or the output may also hold masks, keypoints or angles, which are not "
                "supported."
            )
        if layout:
            return cls(evidence, min(axes, key=output.size), layout, options)
        size = image_size(evidence.batch)
        axes = [axis for axis in axes if _has_boxes(output.movedim(axis, 2))]
        if size is None or len(axes) != 1:
            return None
        rows = output.movedim(axes[0], 2)
        if not options.box_format and (rows[..., 2:4] > rows[..., :2]).all():
            raise UnclearError(
                "the output looks like a detector's, but its boxes look like corners. Give their "
                "format, as in 'task={name:detection,layout:yolov8,box_format:xyxy}'"
            )
        cells = [sum(-(-size[0] // it) * -(-size[1] // it) for it in own) for own in _STRIDES]
        if rows.shape[2] > 5 and rows.shape[1] / _ANCHORS_IN_A_CELL in cells:
            return cls(evidence, axes[0], "yolov5", options)
        if axes == [1]:
            return cls(evidence, 1, "yolov8", options)
        raise UnclearError(
            f"the output, of shape {list(output.shape)}, looks like a detector's. If each row has "
            "a box and class scores, set 'task={name:detection,layout:yolov8}'. With an objectness "
            "before those scores, the layout is yolov5"
        )

    def candidates(self, outputs: Outputs, batch: Batch) -> Candidates:
        rows = outputs[self.paths[0]].movedim(self._axis, 2).float()
        scores = rows[..., 5:] * rows[..., 4:5] if self._has_objectness else rows[..., 4:]
        return Candidates(corners(rows, self._format), scores)

    def detections(self, outputs: Outputs, batch: Batch) -> list[Detections]:
        found = self.candidates(outputs, batch)
        boxes = in_pixels(found.boxes, batch) if self._are_fractions else found.boxes
        return list(map(self._kept, boxes, found.scores))

    def is_by_product(self, path: str, output: Tensor) -> bool:
        """True for the heads' raw maps, which come in a list after the boxes or have five axes."""
        return "." in path or output.ndim == 5

    def _kept(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Runs NMS. An anchor may count for several classes, as in YOLO's published figures."""
        anchors, classes = torch.where(scores > _LEAST_SCORE)
        found = Detections(boxes[anchors], scores[anchors, classes], classes)
        return nms(found.best(_MOST_CANDIDATES), self._overlap, _MOST)


def _has_scores(rows: Tensor, least: int) -> bool:
    return rows.shape[2] >= least and bool(((rows[..., 4:] - 0.5).abs() <= 0.5 + _SLACK).all())


def _has_boxes(rows: Tensor) -> bool:
    """Whether the rows start with boxes in pixels. Fractions could be any probabilities."""
    return bool((rows[..., 2:4] >= 0).all()) and not any(
        map(are_fractions, rows[..., :4].unbind(2))
    )
