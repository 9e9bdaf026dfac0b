"""Reads a cut network's raw outputs by running the original model's post-processing on them."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.data.batch import Batch, Sample
from pipeline.models.cut.pairing import cut_of, with_cut
from pipeline.models.cut.parts import Cut
from pipeline.tasks.detection.boxes import Candidates, Detections
from pipeline.tasks.detection.final import Joined, Named
from pipeline.tasks.detection.layout import Layout
from pipeline.tasks.detection.options import DetectionOptions
from pipeline.tasks.detection.ranking import LEAST_SCORE
from pipeline.tasks.evidence import Evidence, Outputs, UnclearError

_OF_CLASSES = re.compile("cls|class|score|logit|conf")


class PostProcessed(Layout):
    why = "its own post-processing gives boxes and their scores"

    def __init__(self, cut: Cut, final: Layout, evidence: Evidence) -> None:
        self._cut, self._final = cut, final
        self.paths = sorted(cut.place.outputs, key=lambda path: not _OF_CLASSES.search(path))
        self.class_count = final.class_count
        is_torchvision = type(cut.whole.module).__module__.startswith("torchvision.")
        if is_torchvision and "head.cls_logits" in evidence.outputs:
            self.class_count = evidence.outputs["head.cls_logits"].shape[-1]
        self._slopes: dict[bytes, tuple[float, dict[str, Tensor]]] = {}
        self.is_weighed = self._is_differentiable(evidence)
        if not self.is_weighed:
            self.notes = ["layers are ranked by the raw outputs, since the boxes give no gradient"]

    @classmethod
    def of(cls, evidence: Evidence, options: DetectionOptions) -> Layout | None:
        if (cut := cut_of(evidence.data)) is None:
            if evidence.model.provenance.cut:
                raise UnclearError(
                    "its outputs need the post-processing of the module that it was cut from. "
                    "Compare it with that module, and list the module first"
                )
            return None
        results = cut.finished(evidence.outputs, evidence.batch)
        # The image with the most detections shows best which values are scores and which are
        # classes.
        row = max(range(len(results)), key=lambda n: sum(map(torch.numel, results[n].values())))
        if not results[row]:
            raise UnclearError("its post-processing returns no tensor for the first images")
        one = with_cut(evidence.data.only([evidence.data.batches[0][row]]), None)
        whole = Evidence(cut.whole, one, results[row])
        options = options.model_copy(update={"layout": "final"})
        if (final := Named.of(whole, options) or Joined.of(whole, options)) is None:
            shapes = ", ".join(f"{path} {list(it.shape)}" for path, it in results[row].items())
            raise UnclearError(
                f"its post-processing gives ({shapes.strip()}), which are not `boxes`, `scores` "
                "and `labels`, nor rows of a box, a score and a class"
            )
        layout = cls(cut, final, evidence)
        others = (p for p, it in results[row].items() if it.is_floating_point() and it.ndim > 1)
        layout.unread = [path.removeprefix("0.") for path in others if path not in final.paths]
        return layout

    @property
    def counted(self) -> list[str]:
        return list(self.paths)

    def detections(self, outputs: Outputs, batch: Batch) -> list[Detections]:
        nothing = Detections(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.long))
        return [
            self._final.detections(result, Batch(tuple(it[None] for it in inputs)))[0]
            if self._final.paths[0] in result and result[self._final.paths[0]].numel()
            else nothing
            for result, inputs in zip(
                self._cut.finished(outputs, batch), batch.originals, strict=True
            )
        ]

    def candidates(self, outputs: Outputs, batch: Batch) -> Candidates:
        raise NotImplementedError("only the post-processing knows which outputs make a box")

    def ranked(self, outputs: Outputs, expected: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Weights each raw value's error by its effect on the reference's scores and boxes.

        Most values belong to empty anchors, and have no effect. So that false boxes count too, the
        same total weight is also spread over all values. The signal is the norm of the scores.
        """
        if not self.is_weighed:
            return {}
        each = [self._slopes_of(expected, batch, row) for row in range(len(batch))]
        ranked = {}
        for path in self.paths:
            own = outputs[path]
            squares = torch.stack([it[path].to_dense() for _, it in each]).square().flatten(1)
            spread = _spread(expected[path]).to(squares)
            weights = (squares + squares.mean(1, keepdim=True) * spread).sqrt()
            signal = torch.tensor([size for size, _ in each])[:, None] / math.sqrt(weights.shape[1])
            error = (own - expected[path].to(own)).flatten(1)
            ranked[path] = (signal.to(own) + weights.to(own) * error).reshape(own.shape)
        return ranked

    def _slopes_of(
        self, expected: Outputs, batch: Batch, row: int
    ) -> tuple[float, dict[str, Tensor]]:
        """The norm of one image's scores, and the gradients.

        They are cached for a search's trials.
        """
        key = Sample(batch.originals[row], None).digest()
        if key not in self._slopes:
            with torch.enable_grad():
                leaves, found = self._traced(expected, batch, row)
                # An untrained model, or an empty image, has only low scores.
                best = float(found.scores.detach().max()) if len(found) else 0.0
                found = found.above(min(best / 2, LEAST_SCORE))
                scores, boxes = found.scores.detach(), found.boxes.detach()
                sides = (boxes[:, 2:] - boxes[:, :2]).abs().clamp_min(1)  # in pixels
                # Edges count relative to their box's size, as in IoU. Opposite edges would cancel.
                edges = 2**0.5 * scores[:, None] * found.boxes[:, :2] / sides
                total = found.scores.sum() + edges.sum()
                if total.requires_grad:
                    total.backward(inputs=list(leaves.values()))
            slopes = {
                path: (torch.zeros_like(it) if it.grad is None else it.grad)[0].nan_to_num(0, 0, 0)
                for path, it in leaves.items()
            }
            self._slopes[key] = (
                float(scores.norm()),
                {p: it.to_sparse() for p, it in slopes.items()},
            )
        return self._slopes[key]

    def _traced(self, outputs: Outputs, batch: Batch, row: int) -> tuple[Outputs, Detections]:
        leaves = {
            p: outputs[p][row, None].detach().float().cpu().requires_grad_() for p in self.paths
        }
        one = replace(batch, originals=batch.originals[row : row + 1])
        return leaves, self.detections(leaves, one)[0]

    def _is_differentiable(self, evidence: Evidence) -> bool:
        """False if the post-processing uses numpy or `no_grad`.

        Raw outputs then rank the layers.
        """
        try:
            slopes = (
                self._slopes_of(evidence.outputs, evidence.batch, row)[1]
                for row in range(len(evidence.batch))
            )
            return any(it.values().any() for own in slopes for it in own.values())
        except RuntimeError:
            return False


def _spread(output: Tensor) -> Tensor:
    """A weight for each value, with a mean of 1.

    Pixel coordinates beside probabilities are scaled down by their size.
    """
    output = output.detach().float()[..., None]
    anchors = max(range(1, output.ndim), key=output.size)
    if not ((output >= 0) & (output <= 1)).all(anchors).any():
        return torch.ones(())
    energies = output.nan_to_num(0).square().mean(anchors, keepdim=True).clamp(1, 1e30)
    weights = energies.reciprocal().expand_as(output).flatten(1)
    return weights / weights.mean(1, keepdim=True)
