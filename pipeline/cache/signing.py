"""Tells the entries that this user's runs have made from any others.

An entry is a pickle, and loading one can run code. Owner and checksum prove nothing of a cache
that was unpacked from somebody's archive, so entries are signed with a secret kept elsewhere.
"""

from __future__ import annotations

import hmac
import os
import secrets
import tempfile
from pathlib import Path

SECRET_VARIABLE = "QUANTSCOPE_CACHE_SECRET"


class NoSecretError(Exception):
    """The message names the file and the remedy."""


def signature(text: str) -> str:
    return hmac.new(_secret(), text.encode(errors="backslashreplace"), "sha256").hexdigest()


def _secret() -> bytes:
    if given := os.environ.get(SECRET_VARIABLE):
        return os.fsencode(given)
    try:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        folder = state / "quantscope/cache-secret"
        if not folder.is_dir():
            _create(folder)
        return (folder / "value").read_bytes()
    except (OSError, RuntimeError) as error:
        raise NoSecretError(
            f"there is no secret to sign entries with ({error}). Set {SECRET_VARIABLE}"
        ) from error


def _create(folder: Path) -> None:
    """Of several runs that start at once, one renames its folder into place, and all use that."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:  # for its owner alone
        Path(draft, "value").write_text(secrets.token_hex(32), encoding="ascii")
        try:
            Path(draft).rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
