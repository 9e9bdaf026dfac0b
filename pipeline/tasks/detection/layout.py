"""The interface of the readers of a detector's outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.tasks.detection.boxes import Candidates, Detections
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.detection.ranking import matching_order, ranked_parts
from pipeline.tasks.evidence import Evidence, Outputs

_LARGEST_FRACTION = 2.0  # a box may reach out of the image


class Layout(ABC):
    """One way in which detectors lay out their outputs. The task lists them in `LAYOUTS`."""

    # The output that holds the scores, then the boxes if they are separate, then any others.
    paths: Sequence[str]
    why: str  # the evidence for this layout, as a clause that follows "since"
    notes: Sequence[str] = ()
    unread: Sequence[str] = ()  # what the model's post-processing gives beside boxes, such as masks
    threshold = 0.25  # the score from which such a model's boxes are usually shown
    class_count: int | None = None  # one more than the highest class that it can give
    is_weighed = True  # if false, `ranked` leaves the outputs as they are
    # Whether a row means the same in every model, as with anchors.
    is_ordered: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        """A reader for these outputs, or None for another layout. It may raise UnclearError."""

    @abstractmethod
    def detections(self, outputs: Outputs, batch: Batch) -> list[Detections]:
        """Each image's detections, in the pixels of the model's input, including low scores."""

    @abstractmethod
    def candidates(self, outputs: Outputs, batch: Batch) -> Candidates:
        """All boxes and scores before filtering. Layers are ranked by their error."""

    @property
    def counted(self) -> list[str]:
        """The outputs that `ranked` gives."""
        return list(self.paths[:2])

    def is_by_product(self, path: str, output: Tensor) -> bool:
        """Whether an output that is not read is one that nobody would use, unlike masks."""
        return False

    def ranked(self, outputs: Outputs, expected: Outputs, batch: Batch) -> dict[str, Tensor]:
        own, reference = (self.candidates(it, batch) for it in (outputs, expected))
        parts: Sequence[Tensor] = ranked_parts(own, reference, self.is_ordered)
        parts = parts if len(self.paths) > 1 else [torch.cat(list(parts), 2)]
        return {
            path: with_rank(part, expected[path].ndim)
            for path, part in zip(self.paths, parts, strict=False)
        }

    def paired(self, expected: Outputs, found: Outputs, batch: Batch) -> tuple[Outputs, Outputs]:
        """Reorders the model's rows along axis 1 to match the reference's, if they can swap."""
        if self.is_ordered or any(found[it].shape != expected[it].shape for it in self.paths):
            return expected, found
        order = matching_order(*(self.candidates(it, batch) for it in (found, expected)))
        samples = torch.arange(len(order))[:, None]
        return expected, {**found, **{it: found[it][samples, order] for it in self.paths}}


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    if rank <= tensor.ndim:
        return tensor.flatten(max(rank, 1) - 1)
    return tensor.reshape(*tensor.shape, *[1] * (rank - tensor.ndim))


def image_size(batch: Batch) -> tuple[int, int] | None:
    """The width and height of the input that holds images."""
    images = next((it for it in batch.inputs if it.ndim == 4), None)
    if images is None:
        return None
    is_last = images.shape[3] <= 4 < images.shape[1]
    height, width = images.shape[1:3] if is_last else images.shape[2:]
    return width, height


def are_fractions(boxes: Tensor) -> bool:
    """Whether the boxes are fractions of the image's sides, and not pixels."""
    return not bool((boxes.abs() > _LARGEST_FRACTION).any())


def in_pixels(fractions: Tensor, batch: Batch) -> Tensor:
    if (size := image_size(batch)) is None:
        raise InputError("the boxes are shares of an image's sides, but no input holds images")
    return fractions * fractions.new_tensor(size * 2)
