"""Charts as plain data. The template page/chart.html draws them as SVG that needs no script.

Marks are placed in percent of their panel, so text keeps its size at any width.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

# Okabe and Ito's colours. Each goes with its own symbol and dash, for colour-blind readers.
COLOURS = ("#0a84d0", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
GREY = "#8a939e"
_SYMBOLS = ("circle", "square", "diamond", "cross", "triangle", "plus")
_DASHES = ("", "6 3", "2 3", "6 3 2 3", "11 3", "11 3 2 3")
_MOST_TICKS = 5  # more would overprint on a phone
_NARROWEST_PIXELS, _CHAR_PIXELS, _LINE_PIXELS = 230, 7, 14
_ROW_LABEL_PIXELS, _ROW_GAP_PIXELS = 18, 5


@dataclass(frozen=True)
class Style:
    name: str = ""  # a style with a name is listed in the legend
    colour: str = COLOURS[0]
    symbol: str = "circle"
    dash: str = ""


def series_style(position: int, name: str) -> Style:
    at = position % len(COLOURS)
    return Style(name, COLOURS[at], _SYMBOLS[at], _DASHES[at])


@dataclass(frozen=True)
class Mark:
    """A point has one x and one y, a bar has two of each, and a line or dots have any number."""

    shape: Literal["point", "bar", "line", "dots"]
    x: Sequence[float]
    y: Sequence[float]
    style: Style = Style()
    tip: str = ""
    layer: int | None = None  # the number of the layer that a click opens
    text: str = ""  # written beside a point or inside a bar, where there is room


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    is_log: bool = False
    unit: str = ""  # follows each tick. With `%`, the values are fractions
    is_whole: bool = False  # ticks are at whole numbers only

    @classmethod
    def spanning(
        cls, title: str, values: Iterable[float], is_log: bool = False, unit: str = ""
    ) -> Axis:
        """An axis that holds all the values, with a margin."""
        known = list(values)
        low, high = min(known), max(known)
        if is_log and low > 0:
            margin = (high / low) ** 0.06 if high > low else 2
            return cls(f"{title}, log scale", low / margin, high * margin, True, unit)
        margin = 0.06 * (high - low or abs(high) or 1)
        top = min(high + margin, 1) if unit == "%" and high <= 1 else high + margin
        return cls(title, low - margin * (low != 0 or high == 0), top, False, unit)

    def percent(self, value: float) -> float:
        low, high, at = map(math.log if self.is_log else float, (self.low, self.high, value))
        return round(100 * (at - low) / (high - low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        """Each tick's value, and its label, which is always the whole number."""
        scale = 100 if self.unit == "%" else 1
        return [(it, f"{it * scale:z,.9g}{self.unit}") for it in self._tick_values()]

    def _tick_values(self) -> list[float]:
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
            for leads in ((1, 2, 5), (1, 3), (1,)):
                every = (lead * 10.0**power for power in powers for lead in leads)
                found = [it for it in every if self.low <= it <= self.high]
                if len(found) <= _MOST_TICKS:
                    break
            if len(found) > 1:
                return found[:: math.ceil(len(found) / _MOST_TICKS)]
        least = max((self.high - self.low) / _MOST_TICKS * 1.001, self.is_whole)
        decade = 10.0 ** math.floor(math.log10(least))
        step = next(lead * decade for lead in (1, 2, 5, 10) if lead * decade >= least)
        first, last = math.ceil(self.low / step), math.floor(self.high / step)
        return [count * step for count in range(first, last + 1)]


@dataclass(frozen=True)
class Panel:
    x: Axis
    y: Axis
    marks: list[Mark]
    height: int = 240  # in pixels
    rows: Sequence[tuple[str, str]] = ()  # each row's label and figure, written above its marks
    row_layers: Sequence[int] = ()  # the number of the layer that each row's label leads to
    names: Sequence[tuple[float, str]] = ()  # replace the x axis's ticks on a wide screen

    def places(self, mark: Mark) -> list[tuple[float, float]]:
        """In percent, from the top left corner."""
        pairs = zip(mark.x, mark.y, strict=True)
        return [(self.x.percent(x), round(100 - self.y.percent(y), 2)) for x, y in pairs]

    def point_labels(self) -> Iterator[tuple[Mark, int, int]]:
        """Each label with its offset in pixels. A label is left out if, on a phone, it would
        overprint another label on every side of its point."""
        taken: list[tuple[float, float, float]] = []
        for mark in (it for it in self.marks if it.shape == "point" and it.text):
            ((across, down),) = self.places(mark)
            half = len(mark.text) * _CHAR_PIXELS // 2 + 1
            sides = [(side * (half + 6), rise) for rise in (-11, 11) for side in (1, -1)]
            for right, below in sides:
                x, y = across * _NARROWEST_PIXELS / 100, down * self.height / 100 + below
                # On a wider screen the points move apart, and the offsets stay as they are.
                if all(
                    abs(y - other_y) >= _LINE_PIXELS or abs(x - other_x) >= half + other_half + 18
                    for other_x, other_y, other_half in taken
                ):
                    taken.append((x, y, half))
                    yield mark, right, below
                    break


@dataclass(frozen=True)
class Rows:
    """Places the marks of a panel that has labelled rows in place of a y axis."""

    thickness: int = 10  # of a row's marks, in pixels

    @property
    def pitch(self) -> int:
        return _ROW_LABEL_PIXELS + self.thickness + _ROW_GAP_PIXELS

    def band(self, row: int, part: int = 0, parts: int = 1) -> tuple[float, float]:
        """The top and bottom of a row's marks, or of one of the equal parts of the row."""
        top, share = row * self.pitch + _ROW_LABEL_PIXELS, self.thickness / parts
        return top + part * share, top + (part + 1) * share

    def middle(self, row: int) -> float:
        return sum(self.band(row)) / 2

    def panel(
        self,
        x: Axis,
        rows: Sequence[tuple[str, str]],
        marks: list[Mark],
        layers: Sequence[int] = (),
    ) -> Panel:
        height = len(rows) * self.pitch
        return Panel(x, Axis("", height, 0), marks, height, rows, layers)


@dataclass(frozen=True)
class Chart:
    name: str
    stage: str
    title: str
    caption: str
    panels: list[Panel]
    is_wide: bool = False
    key: list[str] = field(default_factory=list)  # says what the numbered points are, in order
    styles: Sequence[Style] = ()  # the legend, if it is not in the order of the marks

    @property
    def marks(self) -> list[Mark]:
        return [mark for panel in self.panels for mark in panel.marks]

    @property
    def legend(self) -> dict[Style, set[str]]:
        """Each named style, with the shapes that are drawn in it."""
        found = {style: {"bar"} for style in self.styles}
        for mark in (it for it in self.marks if it.style.name):
            found.setdefault(mark.style, set()).add(mark.shape)
        return found
