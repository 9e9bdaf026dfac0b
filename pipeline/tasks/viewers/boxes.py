"""Images on which a detector lost boxes, or added some."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import Panel
from pipeline.tasks.base import Answer
from pipeline.tasks.detection.agreement import agreement_counts, answered
from pipeline.tasks.detection.task import Detection
from pipeline.tasks.viewers import pictures
from pipeline.tasks.viewers.base import LABEL, MOST_LINES, Degradation, Viewer, capped, line

_MOST_DRAWN = 40


class Boxes(Viewer):
    task: Detection

    def degradations(self, own: Answer, reference: Answer) -> Iterator[Degradation]:
        for pair in zip(own.predictions, reference.predictions, strict=True):
            found, expected, old, kept = agreement_counts(*pair, self.task.threshold)
            lost, added = expected - kept, found - old
            figures = {"lost_boxes": lost, "added_boxes": added, "reference_boxes": expected}
            yield Degradation((lost + added, lost), figures)

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        under, names = self._under(own, row), self.task.class_names

        def panel(
            title: str, boxes: Tensor, classes: Tensor, words: list[str], marks: Tensor
        ) -> Panel:
            order = (~marks).byte().argsort(stable=True).tolist()
            named = [names.get(it, f"class {it}") for it in classes.tolist()]
            colours = [pictures.colour_of(it) for it in classes.tolist()]
            lines = [
                line(named[at] + words[at], bool(marks[at]), colours[at])
                for at in order[:MOST_LINES]
            ]
            picture = None
            if under is not None:
                picture = under[0].copy()
                for at in order[:_MOST_DRAWN][::-1]:
                    _draw(picture, boxes[at] * under[1], named[at], colours[at], bool(marks[at]))
            return Panel(
                title=title,
                picture=pictures.encoded(picture),
                lines=capped(lines, len(order)) or [line("no box")],
            )

        if labels := self.task.targets(own.batch):
            it, words = labels[row], [" (crowd)" * crowd for crowd in labels[row].is_crowd.tolist()]
            yield panel(LABEL, it.boxes, it.classes, words, torch.zeros_like(it.is_crowd))
        now, before = answered(
            own.predictions[row], reference.predictions[row], self.task.threshold
        )
        for title, (found, has_match), word in (
            (self.reference, before, ", lost"),
            (self.model, now, ", added"),
        ):
            pairs = zip(found.scores.tolist(), has_match.tolist(), strict=True)
            words = [f" {score:.2f}" + word * (not is_kept) for score, is_kept in pairs]
            yield panel(title, found.boxes, found.classes, words, ~has_match)

    def _under(self, answer: Answer, row: int) -> tuple[Image.Image, float] | None:
        """The thumbnail to draw the boxes on, and the factor from box coordinates to its pixels."""
        source, index = self.task.evidence.data.source, answer.indices[row]
        try:
            placement = source.placement(index)
        except InputError:
            placement = None
        if placement is not None and (picture := self.picture(answer, row)):
            return picture, pictures.SIDE / max(placement.size)
        for pixels in (it[row] for it in answer.batch.inputs):
            if picture := pictures.of_tensor(pixels):
                return picture, pictures.SIDE / max(pixels.shape)
        return None


def _draw(picture: Image.Image, box: Tensor, name: str, colour: str, is_marked: bool) -> None:
    """A box that only one model has gets a thick line with a white edge."""
    corners = box.reshape(2, 2).clamp(-pictures.SIDE, 2 * pictures.SIDE).sort(0).values
    left, top, right, bottom = corners.flatten().tolist()
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(11)
    if is_marked:
        draw.rectangle((left - 3, top - 3, right + 3, bottom + 3), outline="white", width=6)
    grow = 2 * is_marked
    draw.rectangle(
        (left - grow, top - grow, right + grow, bottom + grow), outline=colour, width=2 + grow
    )
    if name.isascii():  # the font has no other letters, and the list below has the name
        place = max(left, 0) + 1, max(top - 13, 0)
        draw.text(place, name[:24], "white", font, stroke_width=1, stroke_fill="black")
