"""Reads final detections, which the model has filtered itself. Their number and order may vary."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.tasks.detection.agreement import matches
from pipeline.tasks.detection.boxes import Candidates, Detections, corners
from pipeline.tasks.detection.layout import Layout, are_fractions, image_size, in_pixels
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError

# In a list of dicts, the image's number comes first.
_NAME = r"(0\.)?((pred|det|detection|nmsed)_)?({})(:0)?"
_PARTS = {
    "scores": "scores?|conf|confs|confidences?",
    "boxes": "b?box(es)?",
    "classes": "labels?|class(es)?|class_ids?",
    "count": "num(_det(ection)?s)?",
}


class Final(Layout):
    is_ordered = False
    box_format = "xyxy"

    @abstractmethod
    def _rows(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        """For each image, rows of a box as the model gives it, its score and its class."""

    @abstractmethod
    def _as_outputs(self, rows: Tensor) -> dict[str, Tensor]: ...

    def detections(self, outputs: Outputs, batch: Batch) -> list[Detections]:
        found = [self._read(rows) for rows in self._real_rows(outputs, batch)]
        if image_size(batch) and are_fractions(torch.cat([it.boxes for it in found])):
            return [Detections(in_pixels(it.boxes, batch), it.scores, it.classes) for it in found]
        return found

    def candidates(self, outputs: Outputs, batch: Batch) -> Candidates:
        found = self._read(pad_sequence(self._real_rows(outputs, batch), batch_first=True))
        count = int(found.classes.max()) + 1 if found.classes.numel() else 1
        scores = functional.one_hot(found.classes, count) * found.scores[..., None]
        return Candidates(found.boxes, scores)

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        """Pairs the detections that both models have. `detection_agreement` counts the others."""
        sides: tuple[list[Tensor], ...] = [], []
        for rows in zip(*(self._real_rows(it, batch) for it in (expected, found)), strict=True):
            pairs = matches(self._read(rows[0]), self._read(rows[1]))
            for side, own, matched in zip(sides, rows, pairs, strict=True):
                side.append(own[matched])
            # NaN matches nothing, and must still show.
            broken = rows[1][~rows[1].isfinite().all(1) & rows[0].isfinite().all()]
            sides[0].append(torch.zeros_like(broken))
            sides[1].append(broken)
        one, other = (self._as_outputs(torch.cat(side)) for side in sides)
        return one, other

    def _real_rows(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        """Each image's rows, without the padding that fills the output to a fixed length."""
        return [it[~((it[:, 4] <= 0) | (it[:, 5] < 0))] for it in self._rows(outputs, batch)]

    def _read(self, rows: Tensor) -> Detections:
        classes = rows[..., 5].nan_to_num(0, 0, 0).round().long()
        return Detections(corners(rows, self.box_format), rows[..., 4], classes)

    def _with_format(self, evidence: Evidence, options: DetectionOptions) -> Layout:
        self.box_format = options.box_format or "xyxy"
        boxes = torch.cat([it.boxes for it in self.detections(evidence.outputs, evidence.batch)])
        if not options.box_format and (boxes[:, 2:] < boxes[:, :2]).any():
            raise UnclearError(
                "the outputs are detections, but their boxes are not left, top, right and bottom. "
                "Say what they are: 'task={name:detection,box_format:xywh}', or cxcywh"
            )
        self.notes = ["boxes are paired by their overlap, and the SQNR is that of the pairs"]
        return self


class Named(Final):
    """Boxes, scores and perhaps classes as outputs of their own, or in a dict for each image."""

    why = "it gives boxes and their scores"

    def __init__(self, parts: dict[str, str]) -> None:
        self._parts, self.paths = parts, list(parts.values())
        self.class_count = None if "classes" in parts else 1

    @classmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        parts = {
            part: path
            for part, names in _PARTS.items()
            for path, name in evidence.names.items()
            if re.fullmatch(_NAME.format(names), name, re.IGNORECASE)
        }
        if options.layout == "final" and not parts.keys() >= {"scores", "boxes"}:
            parts = _by_shape(evidence.outputs)
        if options.layout not in (None, "final") or not parts.keys() >= {"scores", "boxes"}:
            return None
        scores, boxes = (evidence.outputs[parts[it]] for it in ("scores", "boxes"))
        if boxes.shape != (*scores.shape, 4) or scores.ndim not in (1, 2):
            return None
        is_one_each = scores.shape == (len(evidence.batch),) and len(scores) > 1
        is_apart = not parts["scores"].startswith("0.") and is_one_each
        if not options.layout and (is_apart or ((scores < -1) | (scores > 1)).any()):
            return None
        return cls(parts)._with_format(evidence, options)

    def is_by_product(self, path: str, output: Tensor) -> bool:
        """The other images' dicts are read with the first."""
        return re.sub(r"^\d+\.", "0.", path) in self.paths

    def _rows(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        if self.paths[0].startswith("0.") and outputs[self.paths[0]].ndim == 1:
            return [self._joined(outputs, sample) for sample in range(len(batch))]
        each = _by_image(self._joined(outputs, 0), batch)
        if "count" not in self._parts or self._parts["count"] not in outputs:
            return each
        counts = outputs[self._parts["count"]].flatten().long().tolist()
        return [rows[:count] for rows, count in zip(each, counts, strict=True)]

    def _joined(self, outputs: Outputs, sample: int) -> Tensor:
        own = {
            part: outputs[f"{sample}{path[1:]}" if sample else path].float()
            for part, path in self._parts.items()
            if part != "count"
        }
        scores = own["scores"]
        classes = own.get("classes", torch.zeros_like(scores)).reshape(scores.shape)
        boxes = own["boxes"].reshape(*scores.shape, 4)
        return torch.cat([boxes, scores[..., None], classes[..., None]], -1)

    def _as_outputs(self, rows: Tensor) -> dict[str, Tensor]:
        columns = {"scores": rows[:, 4], "boxes": rows[:, :4], "classes": rows[:, 5].long()}
        return {self._parts[part]: it for part, it in columns.items() if part in self._parts}


class Joined(Final):
    """One output whose rows are a box, its score and its class, as YOLOv10 gives them."""

    why = "each row of its output is a box, a score and a class"

    def __init__(self, path: str) -> None:
        self.paths = [path]

    @classmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        output = evidence.output
        if options.layout not in (None, "final") or output.ndim not in (2, 3):
            return None
        if output.shape[-1] != 6 or not output.is_floating_point():
            return None
        boxes, scores, classes = output[..., :4], output[..., 4], output[..., 5]
        fits = bool(((scores.abs() <= 1) & (classes == classes.round())).all())
        # YOLOv5's anchors for one class also have six values, but come in no order.
        is_sorted = bool((scores.diff(dim=-1) <= 0).all())
        is_clear = is_sorted and image_size(evidence.batch) and not are_fractions(boxes)
        is_clear = is_clear and bool((boxes[..., 2:] >= boxes[..., :2]).all())
        if not (fits and (options.layout or is_clear)):
            return None
        return cls(evidence.path)._with_format(evidence, options)

    def _rows(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        return _by_image(outputs[self.paths[0]].float(), batch)

    def _as_outputs(self, rows: Tensor) -> dict[str, Tensor]:
        return {self.paths[0]: rows}


def _by_image(rows: Tensor, batch: Batch) -> list[Tensor]:
    each: Sequence[Tensor] = [rows] if rows.ndim == 2 else rows.unbind()
    if len(each) != len(batch):
        raise InputError(
            f"the detections of {len(batch)} images come as one list, which does not say which "
            "image each belongs to. Set data.batch_size=1."
        )
    return list(each)


def _by_shape(outputs: Outputs) -> dict[str, str]:
    """Finds the boxes, scores and classes by shape and type, among outputs with unusual names."""
    ranks = sorted(outputs, key=lambda path: -outputs[path].ndim)
    boxes = next((path for path in ranks if outputs[path].shape[-1:] == (4,)), None)
    if boxes is None:
        return {}
    beside = {p: it for p, it in outputs.items() if it.shape == outputs[boxes].shape[:-1]}
    whole = [p for p, it in beside.items() if not it.is_floating_point() or (it > 1).any()]
    scores = [path for path in beside if path not in whole]
    if len(scores) != 1 or len(whole) > 1:
        return {}
    return dict(zip(("scores", "boxes", "classes"), [*scores, boxes, *whole], strict=False))
