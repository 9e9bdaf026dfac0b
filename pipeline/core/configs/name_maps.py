"""A map from one model's layer names to another's, in the ways that config can give it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.configs.files import checked_yaml, read_text
from pipeline.core.errors import InputError, with_home

_WAYS = "a mapping of layer names, a list of [own, reference] pairs, or a YAML or JSON file of one"


class _NamesLoader(yaml.BaseLoader):
    """Keeps `1.10` and `on` as the text that they are. A name that was left out is None."""


_NamesLoader.add_implicit_resolver("missing", re.compile(r"^(~|null|)$"), ["~", "n", ""])
_NamesLoader.add_constructor("missing", lambda loader, node: None)


def name_map(written: Any) -> dict[str, str] | None:
    if written is None:
        return None
    if not isinstance(written, str):
        return _from_pairs(written)
    file = with_home(written)
    content = _read(file)
    try:
        return _from_pairs(content)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _read(file: Path) -> Any:
    text = read_text(file)
    try:  # JSON may be indented with tabs, which YAML may not. Pairs keep a repeated key.
        return json.loads(text, object_pairs_hook=list)
    except (ValueError, RecursionError) as error:
        if file.suffix.lower() == ".json":
            raise InputError(f"{file} is not valid JSON: {error}") from None
        with checked_yaml(text, file):
            return yaml.load(text, _NamesLoader)


def _from_pairs(written: Any) -> dict[str, str]:
    pairs = list(written.items()) if isinstance(written, Mapping) else written
    if not isinstance(pairs, list):
        raise InputError(f"should be {_WAYS}, not {written!r:.80}")
    names: dict[str, str] = {}
    for pair in pairs:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{pair!r:.80} is not a pair. Write [[own,reference],...].")
        own, reference = (_name(part, pair) for part in pair)
        if own in names:
            raise InputError(f"duplicate key {own}. Keep one of the two.")
        names[own] = reference
    return names


def _name(value: Any, pair: Any) -> str:
    """An integer names a Sequential's child. A float is refused, since 1.1 and 1.10 are equal."""
    if type(value) not in (str, int):
        advice = "" if value is None else " Put each in quotes."
        raise InputError(f"{list(pair)!r:.80} should be two layer names.{advice}")
    return str(value).strip()
