"""Samples whose predictions changed: a class, tags, or a class for each token or pixel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.core.results import Panel, Span
from pipeline.tasks.base import Answer
from pipeline.tasks.classification import Classification
from pipeline.tasks.viewers import pictures
from pipeline.tasks.viewers.base import LABEL, MOST_LINES, Degradation, Viewer, capped, line

_RUNNERS_UP = 2
_MOST_TOKENS = 200


class Side(NamedTuple):
    """What the labels or a model say of one sample."""

    title: str
    classes: Tensor
    other: Tensor  # the classes to compare with
    answer: Answer | None

    @property
    def differs(self) -> Tensor:
        return self.classes != self.other


class Classes(Viewer):
    """Ranks samples by the right predictions that became wrong, and then by any that changed."""

    task: Classification

    def degradations(self, own: Answer, reference: Answer) -> Iterator[Degradation]:
        if (found := self._places(own, reference)) is None:
            yield from [Degradation()] * len(own.batch)
            return
        now, before, labels, counted = found
        changed = (now != before) & counted
        counts = {"changed_predictions": changed.flatten(1).sum(1).tolist()}
        if labels is not None:
            lost = changed & (before == labels) & (labels >= 0)
            counts = {"lost_predictions": lost.flatten(1).sum(1).tolist(), **counts}
        for own_counts in zip(*counts.values(), strict=True):
            yield Degradation(own_counts, dict(zip(counts, own_counts, strict=True)))

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        if (found := self._places(own, reference)) is None:
            yield from super().panels(own, reference, row)
            return
        now, before, labels, counted = found[0][row], found[1][row], found[2], found[3][row]
        sides = [] if labels is None else [Side(LABEL, labels[row], now, None)]
        sides += [Side(self.reference, before, now, reference), Side(self.model, now, before, own)]
        yield from self._of_sides(sides, counted, own, row)

    def _places(
        self, own: Answer, reference: Answer
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor] | None:
        """The model's classes, the reference's, the labels, and a mask of the predictions that
        count.

        None if the output's first axis does not count samples.
        """
        count, task = len(own.batch), self.task
        if task.why_no_classes(own.output, own.batch) or own.predictions.shape[:1] != (count,):
            return None
        shape = (count, *(own.predictions.shape[1:] or [1]))
        labels = task.targets(own.batch)
        fits = labels is not None and labels.numel() == own.predictions.numel()
        return (
            own.predictions.reshape(shape).long().cpu(),
            reference.predictions.reshape(shape).long().cpu(),
            labels.reshape(shape).long() if fits and labels is not None else None,
            task.counted_places(reference).reshape(shape).cpu(),
        )

    def _name(self, index: int | Tensor, answer: Answer) -> str:
        if index < 0:
            return "none"
        return self.class_name(int(index), self.task.class_count(answer.output, answer.batch) or 0)

    def _of_sides(
        self, sides: list[Side], counted: Tensor, own: Answer, row: int
    ) -> Iterator[Panel]:
        tokens = self.task.evidence.data.source.tokens_of(own.indices[row])
        if counted.ndim > 1 and min(counted.shape[-2:]) >= pictures.LEAST_SIDE:
            yield from self._masks(sides, own, row)
        elif counted.shape == (len(tokens),) != (1,):
            usual = int(sides[-2].classes[counted].mode().values)
            for side in sides:
                yield Panel(
                    title=side.title, lines=[self._tagged(side, tokens, counted, usual, own)]
                )
        else:
            yield from self.inputs(own, row)
            for side in sides:
                lines = (
                    self._one(side, own, row)
                    if counted.numel() == 1
                    else self._some(side, sides[-1], counted, own)
                )
                yield Panel(title=side.title, lines=lines)

    def _one(self, side: Side, own: Answer, row: int) -> list[list[Span]]:
        """The lines for a single prediction: its class and score, and the runners-up."""
        name, is_marked = self._name(side.classes, own), bool(side.differs) and bool(side.answer)
        scores = side.answer.output[row].flatten() if side.answer else None
        if scores is None or not scores.is_floating_point():
            return [line(name, is_marked)]
        best = scores.topk(min(1 + _RUNNERS_UP, len(scores))).indices.tolist()
        others = (it for it in best if it != side.classes and len(scores) > 1)
        first = [*line(name, is_marked), *line(f" ({scores.max():.4g})")]
        return [first, *(line(f"{self._name(it, own)} ({scores[it]:.4g})") for it in others)]

    def _some(self, side: Side, last: Side, counted: Tensor, own: Answer) -> list[list[Span]]:
        """The lines for several predictions: the first positions at which the models differ."""
        places = (last.differs & counted).nonzero()[:MOST_LINES].tolist()
        return [line(f"{it} {self._name(side.classes[*it], own)}") for it in places]

    def _tagged(
        self, side: Side, tokens: Sequence[str], counted: Tensor, usual: int, own: Answer
    ) -> list[Span]:
        """The text with its tags, except the commonest.

        An unscored token joins the token before.
        """
        places = [it for it in counted.nonzero()[:, 0].tolist() if tokens[it] or side.differs[it]]
        spans = []
        for place, end in zip(places[:_MOST_TOKENS], [*places[1:], len(tokens)], strict=False):
            tag, text = side.classes[place], "".join(tokens[place:end])
            is_marked = bool(side.differs[place] and tag >= 0)
            said = f" [{self._name(tag, own)}]" * bool(is_marked or 0 <= tag != usual)
            spans += line(" ") * text.startswith(" ") + line(text.lstrip() + said, is_marked)
        return spans + line(" …") * (len(places) > _MOST_TOKENS)

    def _masks(self, sides: list[Side], own: Answer, row: int) -> Iterator[Panel]:
        """The masks, drawn over the model's input. For a volume, the slice that changed most."""
        changed = (
            sides[-1].differs.flatten(0, -3)
            if sides[-1].classes.ndim > 2
            else sides[-1].differs[None]
        )
        place = int(changed.sum((1, 2)).argmax())
        under = self.input_picture(own, row) if len(changed) == 1 else None
        is_plain = self._name(0, own).lower().strip("_") in ("class 0", "background", "no")
        for side in sides:
            mask = side.classes.reshape(changed.shape)[place]
            classes, counts = mask[mask >= is_plain].unique(return_counts=True)
            colours = {it: pictures.colour_of(it) for it in classes.tolist()}
            lines = [
                line(
                    f"{self._name(classes[at], own)}: {counts[at] / mask.numel():.1%}",
                    False,
                    colours[int(classes[at])],
                )
                for at in counts.argsort(descending=True)[:MOST_LINES]
            ]
            picture = pictures.with_mask(under, mask, colours)
            yield Panel(title=side.title, picture=pictures.encoded(picture), lines=lines)
        share = f"{changed[place].float().mean():.1%} of the pixels"
        share += f", in slice {place}" * (len(changed) > 1)
        picture = pictures.with_mask(under, changed[place].long(), {1: pictures.CHANGED}, 1.0)
        lines = [line(share, False, pictures.CHANGED)]
        yield Panel(title="changed", picture=pictures.encoded(picture), lines=lines)


class YesOrNo(Classes):
    def class_name(self, index: int, classes: int) -> str:
        name = super().class_name(index, classes)
        return ("no", "yes")[index] if name == f"class {index}" and index < 2 else name


class Tags(Classes):
    def _of_sides(
        self, sides: list[Side], counted: Tensor, own: Answer, row: int
    ) -> Iterator[Panel]:
        """Lists the predicted tags, starting with those on which the two models differ."""
        yield from self.inputs(own, row)
        for side in sides:
            differs = side.differs & counted & (side.answer is not None)
            order = torch.cat(
                [differs.nonzero(), ((side.classes > 0) & counted & ~differs).nonzero()]
            )
            lines = []
            for place in order[:MOST_LINES].tolist():
                name = self.class_name(place[0], len(counted)) if len(place) == 1 else str(place)
                lines.append(
                    line("not " * bool(side.classes[*place] < 1) + name, bool(differs[*place]))
                )
                if side.answer:
                    lines[-1] += line(f" ({float(side.answer.output[row][*place]):.4g})")
            yield Panel(title=side.title, lines=capped(lines, len(order)) or [line("no tag")])
