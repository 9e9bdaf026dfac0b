"""COCO's mean average precision, by pycocotools."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch

from pipeline.core import plugins
from pipeline.data.labels.boxes import BoxLabels
from pipeline.tasks.detection.boxes import Detections

_MOST = 100  # detections of one class in one image


class MeanAveragePrecision:
    """mAP of a set of images. Boxes are matched once, so that `without` only has to count them."""

    def __init__(
        self, found: Sequence[Detections], labels: Sequence[BoxLabels], groups: Sequence[int]
    ) -> None:
        self.value, self._groups = math.nan, np.array(groups)
        self._classes: list[tuple[np.ndarray, ...]] = []
        if all(it.is_crowd.all() for it in labels):
            return
        with redirect_stdout(io.StringIO()):
            sides = _dataset(labels, "is_crowd", "iscrowd"), _dataset(found, "scores", "score")
            coco = plugins.locate("pycocotools.cocoeval.COCOeval")(*sides, "bbox")
            coco.params.areaRng, coco.params.maxDets = [[-math.inf, math.inf]], [_MOST]
            coco.evaluate()
            coco.accumulate()
        precision, self._recalls = coco.eval["precision"], coco.params.recThrs
        self.value = float(precision[precision >= 0].mean())
        for start in range(0, len(coco.evalImgs), len(labels)):
            self._add_class([it for it in coco.evalImgs[start : start + len(labels)] if it])

    def without(self, group: int | None) -> float:
        """The mAP of all images except those of this group."""
        if group is None:
            return self.value
        precisions = []
        for groups, is_hit, counts, label_groups in self._classes:
            if labels := int((label_groups != group).sum()):
                is_kept = groups != group
                for hits, own in zip(is_hit[:, is_kept], counts[:, is_kept], strict=True):
                    precisions.append(self._average_precision(hits[own], labels))
        return float(np.mean(precisions)) if precisions else math.nan

    def _add_class(self, images: Sequence[dict[str, Any]]) -> None:
        def joined(key: str) -> np.ndarray:
            return np.concatenate([it[key] for it in images], -1)

        def groups_of(key: str) -> np.ndarray:
            own = self._groups[[it["image_id"] for it in images]]
            return own.repeat([len(it[key]) for it in images])

        order = np.argsort(-joined("dtScores"), kind="stable")
        is_hit, counts = joined("dtMatches")[:, order] > 0, joined("dtIgnore")[:, order] == 0
        label_groups = groups_of("gtIgnore")[joined("gtIgnore") == 0]
        self._classes.append((groups_of("dtScores")[order], is_hit, counts, label_groups))

    def _average_precision(self, is_hit: np.ndarray, labels: int) -> float:
        places = np.flatnonzero(is_hit) + 1
        hits = np.arange(1, len(places) + 1)
        best_to_come = np.maximum.accumulate(np.append(hits / places, 0)[::-1])[::-1]
        return float(best_to_come[np.searchsorted(hits / labels, self._recalls)].mean())


def _dataset(images: Sequence[Detections | BoxLabels], field: str, key: str) -> Any:
    rows: list[dict[str, Any]] = []
    for image, it in enumerate(images):
        boxes = torch.cat([it.boxes[:, :2], it.boxes[:, 2:].double() - it.boxes[:, :2]], 1)
        columns = boxes.tolist(), it.classes.tolist(), getattr(it, field).tolist()
        for box, category, value in zip(*columns, strict=True):
            row = {"id": len(rows) + 1, "image_id": image, "category_id": category, "bbox": box}
            rows.append(row | {"area": box[2] * box[3], key: value})
    coco = plugins.locate("pycocotools.coco.COCO")()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": it} for it in {row["category_id"] for row in rows}],
        "annotations": rows,
    }
    coco.createIndex()
    return coco
