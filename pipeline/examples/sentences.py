"""Short English reviews of films, books, food, travel and goods. A language model wrote them."""

from __future__ import annotations

from pathlib import Path


def reviews() -> Path:
    """A table of `sentiment` (0 negative, 1 positive; model-labelled) and `text`."""
    return Path(__file__).with_suffix(".tsv")
