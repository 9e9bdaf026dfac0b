"""A class for each pixel or voxel: from a score for each class, or one channel of yes or no."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.metrics.intervals import Score
from pipeline.tasks.base import Answer, Scorer
from pipeline.tasks.class_scores import sign_of_classes
from pipeline.tasks.classification import Classification, likeliest
from pipeline.tasks.endings import Threshold
from pipeline.tasks.evidence import Evidence, Outputs
from pipeline.tasks.label_kinds import (
    are_distributions,
    are_levels,
    are_soft_labels,
    are_yes_or_no,
    as_indices,
    is_whole,
)
from pipeline.tasks.matches import macro_f1, mean_iou
from pipeline.tasks.predictions import Predictions

_UNLABELLED = 255
_AUXILIARY = ("aux", "auxiliary_logits")  # heads that are used only in training
_MOST_COORDINATES = 5  # labels with so short an axis are keypoints or boxes
_LEAST_STRIDE = 1.8  # an output that is only a little smaller was cropped, not downsampled
_COMMON_SHARE = 1e-3  # of all pixels. A class with fewer may be stray pixels at a border


class Segmentation(Classification):
    name = "segmentation"
    agreement = "foreground_agreement"
    threshold: Threshold | None = None  # where there is one channel
    _axis: int | None = None  # of the classes, if the output has one

    def __init__(
        self, threshold: float = 0.5, from_logits: bool | None = None, reduce_labels: bool = False
    ) -> None:
        self._given, self.reduce_labels = (from_logits, threshold), reduce_labels

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        output, labels = evidence.output, evidence.batch.labels
        if output.ndim < 3 or output.is_complex() or evidence.path in evidence.features:
            return None
        if sum(n > 1 for n in output.shape[1:]) < 2 or are_levels(output):
            return None
        if labels is None:
            return _sign_of_masks(evidence)
        if labels.ndim < 3 or evidence.labels is None:
            return None
        axis = _class_axis(evidence, output)
        if axis is not None and output.shape[axis] > 1:
            if labels.shape == output.shape:
                fits = are_soft_labels(evidence, axis)
            else:
                size = _masks(labels, output.ndim - 1).shape[1:]
                is_picture = (
                    min(size) > _MOST_COORDINATES or size == output.select(axis, 0).shape[1:]
                )
                fits = is_whole(evidence.labels) and len(size) < output.ndim - 1 and is_picture
        elif not output.is_floating_point():
            fits = labels.numel() == output.numel() and not labels.is_floating_point()
            fits = fits and output.ndim - (axis is not None) == 3
        else:
            # Three axes may as well be a sequence with several tags at each position.
            is_image = output.ndim > 3 or any(
                it.shape[-2:] == output.shape[-2:] or it.shape[1:3] == output.shape[1:]
                for it in evidence.batch.inputs
                if it.ndim > 3
            )
            fits = is_image and are_yes_or_no(evidence, cls.name)
        return "the labels are masks" if fits else None

    def set_up(self, evidence: Evidence) -> None:
        self.unused = [
            path
            for path, name in evidence.names.items()
            if name in _AUXILIARY and path not in self.paths
        ]
        output, batch = evidence.outputs[self.paths[0]], evidence.batch
        if output.ndim not in (3, 4, 5) or output.is_complex():
            raise InputError(
                "task=segmentation needs scores for each pixel, but the output has shape "
                f"{list(output.shape)}. Choose another output with `output`."
            )
        self._axis, notes = _class_axis(evidence, output), []
        scores = self._channels_first(output)
        if scores.shape[1] == 1 and output.is_floating_point():
            self.threshold = Threshold.of(evidence, self.paths[0], self.name, *self._given)
            self.loss_name, notes = "binary_cross_entropy", [self.threshold.note]
        if (masks := self.targets(batch)) is not None and masks.shape[1:] != scores.shape[2:]:
            self._scores(output[:1], masks)  # refuses what does not fit
            notes.append(f"the output of {_size(scores.shape[2:])} is resized to the masks")
        surveyed = evidence.labels
        if surveyed is not None and set(surveyed.unique().tolist()) == {0, _UNLABELLED}:
            raise InputError(
                "the masks hold only 0 and 255. If 255 is a class, set data.classes=[0,255]."
            )
        self.notes = notes

    def _channels_first(self, output: Tensor) -> Tensor:
        return output.unsqueeze(1) if self._axis is None else output.movedim(self._axis, 1)

    def _scores(self, output: Tensor, masks: Tensor | None) -> Tensor:
        """The scores with their classes on axis 1, resized to the masks if there are any."""
        scores = self._channels_first(output)
        if masks is None or masks.shape[1:] == scores.shape[2:]:
            return scores
        own, wanted = scores.shape[2:], masks.shape[1:]
        if not _is_resized(own, wanted):
            raise InputError(
                f"the masks are {_size(wanted)} and the output is {_size(own)}, which is not the "
                "same picture at another resolution. Crop and resize the masks as the images are."
            )
        if not output.is_floating_point():
            return functional.interpolate(scores.double(), wanted, mode="nearest-exact").long()
        mode = "bilinear" if len(own) == 2 else "trilinear"
        return functional.interpolate(scores.float(), wanted, mode=mode)

    def decode(self, output: Tensor, batch: Batch) -> Tensor:
        masks = self._masks(batch)
        # One at a time: a batch of scores at full size can take gigabytes.
        return torch.cat([self._classes(self._scores(it, masks)) for it in output.split(1)])

    def _classes(self, scores: Tensor) -> Tensor:
        if self.threshold is not None:
            return self.threshold.answers(scores[:, 0])
        return likeliest(scores, 1) if scores.is_floating_point() else scores[:, 0]

    def _masks(self, batch: Batch) -> Tensor | None:
        output, labels = self.evidence.outputs[self.paths[0]], batch.labels
        if labels is None:
            return None
        if (
            self._axis is not None
            and labels.ndim == output.ndim
            and labels.shape[self._axis] == output.shape[self._axis] > 1
        ):
            if not are_distributions(labels, labels, self._axis):
                raise InputError(
                    "the masks have a channel for each class, but a pixel may be in several or in "
                    "none. Use task=multilabel, or give each pixel's class index."
                )
            return labels.float().argmax(self._axis)
        return _masks(labels, output.ndim - (self._axis is not None))

    def targets(self, batch: Batch) -> Tensor | None:
        if (masks := self._masks(batch)) is None:
            return None
        masks = as_indices(masks.round() if masks.is_floating_point() else masks)
        count = self.class_count(self.evidence.outputs[self.paths[0]], batch)
        if (count or 0) <= _UNLABELLED:
            masks = masks.masked_fill(masks == _UNLABELLED, -1)
        return masks - 1 if self.reduce_labels else masks

    def metric_inputs(self, answer: Answer) -> tuple[Tensor, Tensor | None]:
        if (masks := self.targets(answer.batch)) is None:
            return answer.output, None
        scores = self._scores(answer.output, masks)
        return scores.squeeze(1) if self._axis is None else scores.movedim(1, self._axis), masks

    def class_count(self, output: Tensor, batch: Batch) -> int | None:
        return max(2, self._channels_first(output).shape[1]) if output.is_floating_point() else None

    def why_no_classes(self, output: Tensor, batch: Batch) -> str | None:
        return None

    def counted_places(self, answer: Answer) -> Tensor:
        return torch.ones_like(answer.predictions, dtype=torch.bool)

    def batch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        output, masks = outputs[self.paths[0]], self.targets(batch)
        assert masks is not None and batch.labels is not None
        scores, is_soft = self._scores(output, masks), not is_whole(batch.labels)
        if self.threshold is not None:
            return self.threshold.loss(
                scores[:, 0], batch.labels.reshape(masks.shape) if is_soft else masks
            )
        is_soft = is_soft and batch.labels.shape == output.shape
        return self.cross_entropy(scores, self._channels_first(batch.labels) if is_soft else masks)

    def scorer(self) -> Scorer:
        return _Pixels(self)


def _sign_of_masks(evidence: Evidence) -> str | None:
    output = evidence.output
    if output.ndim < 4 or not any(it.ndim == output.ndim for it in evidence.batch.inputs):
        return None
    if evidence.has_head("ForSemanticSegmentation"):
        return "the model's config says so"
    is_theirs = type(evidence.facts.module).__module__.startswith("torchvision.models.segmentation")
    if is_theirs or [*evidence.names.values()] == ["out", "aux"]:
        return "it is one of torchvision's segmentation models"
    if not output.is_floating_point() or output.shape[evidence.axis_of(output, None)] < 2:
        return None
    sign = sign_of_classes(evidence)
    return sign and f"there are scores for each pixel, and {sign}"


def _masks(labels: Tensor, ndim: int) -> Tensor:
    """The masks without their channel axis of length 1, which may be first or last."""
    if labels.ndim == ndim + 1 and 1 in (labels.shape[1], labels.shape[-1]):
        return labels.squeeze(1 if labels.shape[1] == 1 else -1)
    return labels


def _class_axis(evidence: Evidence, output: Tensor) -> int | None:
    if output.ndim == 3:
        return None
    usual, labels = evidence.axis_of(output, None), evidence.batch.labels
    if labels is None or evidence.class_axis is not None or labels.shape == output.shape:
        is_single = [it for it in (usual, 1, -1) if output.shape[it] == 1]
        return is_single[0] if is_single and evidence.class_axis is None else usual
    wanted = _masks(labels, output.ndim - 1).shape[1:]
    sizes = {axis: output.select(axis, 0).shape[1:] for axis in (usual, 1, -1)}
    same = (axis for axis, size in sizes.items() if size == wanted)
    resized = (axis for axis, size in sizes.items() if _is_resized(size, wanted))
    return next(same, next(resized, usual))


def _is_resized(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one size is the other divided by a single stride, allowing for rounding."""
    if len(one) != len(other):
        return False
    small, large = sorted((one, other), key=sum)
    stride = max(large) / max(max(small), 1)
    fits = (abs(b / stride - a) <= 1.5 for a, b in zip(small, large, strict=True))
    return stride >= _LEAST_STRIDE and all(fits)


def _size(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "one value"


class _Pixels(Predictions):
    task: Segmentation

    def _labelled(self, accuracy: Score, groups: Sequence[int]) -> list[Score]:
        return [
            self._by_class("miou", mean_iou, groups),
            accuracy,
            self._by_class("f1", macro_f1, groups),
        ]

    def _agreements(self, groups: Sequence[int]) -> list[Score]:
        common = [key for key, _ in self._agreement.by_class()[1].most_common(1)]
        rest = self._rare_agreement(
            "foreground_agreement", self._agreement, lambda key: key not in common, groups
        )
        return [*super()._agreements(groups), rest]

    def _lost_classes(self, least: float = 0) -> list[int]:
        return super()._lost_classes(_COMMON_SHARE * self._agreement.total)

    def _check_shift(self) -> None:
        hits = self._reference_hits
        if hits[-1] > max(self._accuracy.total / 4, 4 * hits[0]) and not self.task.reduce_labels:
            raise InputError(
                "the model's classes are one below those of the masks, as if 0 marked pixels "
                "without a label. Set 'task={name:segmentation,reduce_labels:true}'."
            )
        super()._check_shift()
