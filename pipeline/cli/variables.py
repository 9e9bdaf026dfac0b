"""Tracks the environment variables in a config. Reports store the reference, never the value."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core import redaction
from pipeline.core.redaction import Place, leaves

_VARIABLE = re.compile(r"""\$\{\s*oc\.env:\s*['"]?(\w+)['"]?\s*(?:,([^${}]*)\})?""")
# Arguments that say what to load, and so tell one run from another.
_DESCRIBES = re.compile(
    r"(path|file|dir|folder|root|url|name|arch|model|weights|revision|split|task|_target_)$"
)


def remember_secrets(written: Any) -> None:
    """Registers secrets for masking. Call it before resolving, since that error may quote one."""
    for place, text in leaves(written):
        for name, default in _VARIABLE.findall(text) if isinstance(text, str) else ():
            is_named = redaction.is_secret_variable(name) or redaction.is_secret_place(place)
            if is_named:
                redaction.remember(default.strip("'\" "))
            if is_named or _may_be_secret(place, os.environ.get(name, "")):
                redaction.remember_variable(name)
    redaction.remember_settings(written)


def _may_be_secret(place: Place, value: str) -> bool:
    """Treats a factory's argument as a secret unless it clearly is not one, such as a path."""
    if not {"factory", "preprocess"} & set(place[:-1]) or _DESCRIBES.search(str(place[-1])):
        return False
    is_path = value.startswith(("/", "~", ".")) or os.path.exists(value.partition("/")[0])  # noqa: PTH110
    is_plain = is_path or Path(value).is_absolute() or re.fullmatch(r"[\d.,e\[\] -]+", value)
    return len(value) >= redaction.DISTINCTIVE_CHARS and not is_plain


def references(written: Any, resolved: Any) -> dict[Place, str]:
    """The interpolations that lead to a variable or a secret, directly or through another key."""
    found = [it for it in _pairs(written, resolved) if "${" in it[1].replace("\\${", "")]
    hidden = [value for _, text, value in found if "oc.env" in text]
    hidden += [secret for _, secret in redaction.secrets_in(resolved)]
    texts = {str(leaf) for _, leaf in leaves(hidden) if leaf not in (None, "")}
    return {
        tuple(map(str, place)): text
        for place, text, value in found
        if "oc.env" in text
        or (
            "${models" not in text  # that key is not stored, and gives only ids
            and any(part in str(leaf) for _, leaf in leaves(value) for part in texts)
        )
    }


def _pairs(written: Any, resolved: Any, place: Place = ()) -> Iterator[tuple[Place, str, Any]]:
    if isinstance(written, str):
        yield place, written, resolved
    elif isinstance(written, dict | list) and type(resolved) is type(written):
        pairs = (dict(it if isinstance(it, dict) else enumerate(it)) for it in (written, resolved))
        written, resolved = pairs
        for key in written.keys() & resolved.keys():
            yield from _pairs(written[key], resolved[key], (*place, key))
