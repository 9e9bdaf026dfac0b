"""The settings of the task `detection`. Config checks use this, so it imports no torch."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from pipeline.core import configs


class DetectionOptions(configs.Options):
    """Scores a detector's boxes. Masks, keypoints and rotated boxes are not scored.

    - The layouts `detr` and `detr_sigmoid` have `logits` and `pred_boxes`, and in `detr` the last
      logit means no object. `yolov8` has a box and class scores for each anchor, and `yolov5` an
      objectness too. `final` is `boxes`, `scores` and `labels`, or rows of a box, a score and a
      class.
    - In `detection_agreement`, a box up to 0.05 below the threshold can still be a match. Unless
      `map` holds, an agreement that is clearly under 50% rejects a model.
    - The labels' classes are matched with the model's by `data.classes`, else by name, else by
      number.
    - `sensitivity`, `tune` and QAT use the error of the boxes that score over 0.1.
    """

    layout: Literal["detr", "detr_sigmoid", "yolov5", "yolov8", "final"] | None = Field(
        None, description="How the outputs are arranged. Null: inferred from them"
    )
    box_format: Literal["xyxy", "yxyx", "xywh", "cxcywh"] | None = Field(
        None, description="What a box's four values are. Null: `cxcywh` for YOLO, else `xyxy`"
    )
    threshold: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The score from which a box is a detection. `map` ignores it. Null: 0.5 for "
        "`detr`, 0.3 for `detr_sigmoid`, else 0.25",
    )
    nms_iou: float = Field(
        0.7, gt=0, le=1, description="The IoU threshold of the NMS that is run on YOLO outputs"
    )
