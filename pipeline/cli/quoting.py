"""Lets an override hold a file name that Hydra's grammar takes only in quotes."""

from __future__ import annotations

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException

_NEEDS_QUOTES = re.compile(r"[^\x00-\x7f]|[()=~&!#;'\[\]]")
_WORD_IN_CONTAINER = re.compile(r"""'[^']*'|"[^"]*"|[^\[\]{},:'"]+""")
_WORD = re.compile(r"[^,]+")


def with_quotes(override: str) -> str:
    """One that Hydra reads, or would not read with quotes either, comes back as it is."""
    key, _, value = override.partition("=")
    if not _NEEDS_QUOTES.search(value) or _is_readable(override):
        return override
    words = _WORD_IN_CONTAINER if value.startswith(("[", "{")) else _WORD
    quoted = f"{key}={words.sub(_quoted, value)}"
    return quoted if _is_readable(quoted) else override


def _quoted(match: re.Match[str]) -> str:
    word = match[0].strip()
    if word.startswith(("'", '"')) or not _NEEDS_QUOTES.search(word):
        return match[0]
    return QuotedString(word, Quote.single).with_quotes()


def _is_readable(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return False
    except (HydraException, RecursionError):  # another fault, which composing reports
        pass
    return True
