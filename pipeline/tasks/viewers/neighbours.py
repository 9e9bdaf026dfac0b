"""Samples whose vectors moved most, with their nearest neighbours by both models."""

from __future__ import annotations

from collections.abc import Iterator

from PIL import Image, ImageOps

from pipeline.core.results import Panel
from pipeline.tasks.base import Answer, Scorer
from pipeline.tasks.embedding.closeness import cosines
from pipeline.tasks.embedding.scorer import EmbeddingScorer
from pipeline.tasks.viewers import pictures
from pipeline.tasks.viewers.base import Degradation, Viewer, line

_TILE, _TILES_IN_A_ROW = 120, 3
_MOST_CHARS = 200


class Neighbours(Viewer):
    def degradations(self, own: Answer, reference: Answer) -> Iterator[Degradation]:
        for cosine in cosines(own.predictions, reference.predictions).tolist():
            yield Degradation((1 - cosine,), {"cosine": cosine})

    def panels(self, own: Answer, reference: Answer, row: int) -> Iterator[Panel]:
        return self.inputs(own, row)

    def completed(self, panels: list[Panel], index: int, scorer: Scorer) -> list[Panel]:
        assert isinstance(scorer, EmbeddingScorer)
        if (found := scorer.neighbours(index)) is None:
            return [
                *panels,
                Panel(
                    title="neighbours", lines=[line("neighbours were not searched for this sample")]
                ),
            ]
        before, now = found
        return [
            *panels,
            self._nearest(self.reference, before, now),
            self._nearest(self.model, now, before),
        ]

    def _nearest(self, model: str, own: list[int], other: list[int]) -> Panel:
        source, lines, tiles = self.task.evidence.data.source, [], []
        for place, index in enumerate(own, 1):
            text = " / ".join(source.texts_of(index)) or source.name_of(index) or f"sample {index}"
            cut = text[:_MOST_CHARS] + "…" * (len(text) > _MOST_CHARS)
            lines.append(line(f"{place}. ") + line(cut, index not in other))
            if picture := source.picture_of(index) or pictures.of_tensor(source[index].inputs[0]):
                tiles.append(ImageOps.fit(picture, (_TILE, _TILE)))
        return Panel(
            title=f"nearest by {model}", picture=pictures.encoded(_sheet(tiles)), lines=lines
        )


def _sheet(tiles: list[Image.Image]) -> Image.Image | None:
    rows = -(-len(tiles) // _TILES_IN_A_ROW)
    sheet = Image.new("RGB", (_TILES_IN_A_ROW * _TILE, rows * _TILE), "grey")
    for place, tile in enumerate(tiles):
        row, column = divmod(place, _TILES_IN_A_ROW)
        sheet.paste(tile, (column * _TILE, row * _TILE))
    return sheet if tiles else None
