"""Short English reviews of films, books, food, travel and goods. A language model wrote them."""

from __future__ import annotations

from pathlib import Path


def reviews() -> Path:
    """A table of `sentiment` (negative or positive, model-labelled) and `text`."""
    return Path(__file__).with_suffix(".tsv")
