"""What all charts share: their record, their colours and their labels."""

from __future__ import annotations

import base64
import gzip
import html
import json
from dataclasses import dataclass, field
from typing import Any

Spec = dict[str, Any]

# Okabe and Ito's colours. Each has its own marker, dash and hatching, so none stands alone.
COLOURS = ("#0a84d0", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
GREY = "#8a939e"
_MARKERS = ("circle", "square", "diamond", "x-thin", "triangle-up", "cross-thin")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_HATCHES = ("", "/", ".", "x", "\\", "-")
_LABEL_CHARS = 34
_FRAME_PIXELS = 90


@dataclass(frozen=True)
class Chart:
    """`data` and `layout` are plotly's. A point's `ids` entry is the number of its layer."""

    name: str
    stage: str
    title: str
    caption: str
    height: int
    data: list[Spec]
    layout: Spec = field(default_factory=dict)
    is_wide: bool = False


def packed(content: Any) -> str:
    """For `unpacked` in page.js. It is compressed, since layers' names fill most of it."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _cycled(choices: tuple[str, ...], position: int) -> str:
    return choices[position % len(choices)]


def line_style(position: int) -> Spec:
    colour = _cycled(COLOURS, position)
    return {
        "line": {"color": colour, "width": 1.6, "dash": _cycled(_DASHES, position)},
        "marker": {
            "symbol": f"{_cycled(_MARKERS, position)}-open",
            "color": colour,
            "size": 7,
            "line": {"width": 1.4},
        },
    }


def bar_style(position: int) -> Spec:
    hatch = {"shape": _cycled(_HATCHES, position), "fillmode": "overlay", "size": 6}
    return {"color": _cycled(COLOURS, position), "pattern": hatch}


def as_text(label: str) -> str:
    """plotly reads some HTML tags and entities in labels."""
    return html.escape(label, quote=False)


def short(label: str) -> str:
    """The end of a path tells layers apart."""
    return as_text(label if len(label) <= _LABEL_CHARS else f"…{label[1 - _LABEL_CHARS :]}")


def titled(text: str, **axis: Any) -> Spec:
    return {"title": {"text": as_text(text)}, **axis}


def rows_axis(labels: list[str]) -> Spec:
    """Numbered rows from the top, since two labels may be the same once they are shortened."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": list(map(short, labels)),
        "range": [len(labels) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def height_for(rows: int, pixels: int = 22) -> int:
    return _FRAME_PIXELS + rows * pixels
