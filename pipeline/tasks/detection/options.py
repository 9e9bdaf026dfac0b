"""The settings of the task `detection`. Config checks use this, so it imports no torch."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from pipeline.core import configs


class DetectionOptions(configs.Options):
    """What is null is as the outputs show, or as is usual for their layout."""

    layout: Literal["detr", "detr_sigmoid", "yolov5", "yolov8", "final"] | None = None
    box_format: Literal["xyxy", "yxyx", "xywh", "cxcywh"] | None = None
    threshold: float | None = Field(None, gt=0, lt=1)
    nms_iou: float = Field(0.7, gt=0, le=1)
