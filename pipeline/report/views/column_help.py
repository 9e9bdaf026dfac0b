"""Looks up what a column means, for the page's tooltips. The texts are in column_help.yaml."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import resources

import yaml

from pipeline.report.formats import label
from pipeline.report.store.files import YAML_LOADER

_TEXTS = yaml.load((resources.files(__package__) / "column_help.yaml").read_bytes(), YAML_LOADER)
COLUMN_HELP: dict[str, str] = _TEXTS["columns"]
IN_ONE_KIND: dict[tuple[str, str], str] = {
    (kind, name): text for kind, own in _TEXTS["stages"].items() for name, text in own.items()
}
_HEADINGS: dict[str, str] = {
    **{label(name): meaning for name, meaning in COLUMN_HELP.items() if label(name) != name},
    **_TEXTS["headings"],
}


def column_meanings(kind: str, columns: Iterable[str]) -> dict[str, str]:
    """The meanings of a table's columns. Columns that a user's analysis added are left out."""
    found = ((name, IN_ONE_KIND.get((kind, name)) or _meaning(name)) for name in columns)
    return {name: meaning for name, meaning in found if meaning}


def _meaning(column: str) -> str | None:
    """Any known figure may have an interval, in the columns NAME_low and NAME_high."""
    figure, _, end = column.rpartition("_")
    is_interval = figure in COLUMN_HELP and end in ("low", "high")
    return COLUMN_HELP.get(column) or (COLUMN_HELP[f"accuracy_{end}"] if is_interval else None)


def meaning_of(name: str) -> str:
    """The meaning of a heading in one of the summary tables."""
    own = "A setting that the sweep varies" if name.endswith("=") else "A measurement of that name"
    return _HEADINGS.get(name) or COLUMN_HELP.get(name.replace(" ", "_")) or own


def heading_meanings(header: Iterable[str]) -> dict[str, str]:
    return {name: meaning_of(name) for name in header}
