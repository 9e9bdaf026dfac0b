"""Turns the bytes of a text file into text: data, configs and name maps alike."""

from __future__ import annotations

import math
import re
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from pipeline.core.errors import InputError

# The encodings that editors and spreadsheets save. A longer list would make more files ambiguous.
_ENCODINGS = [
    *("utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp874", "cp932", "cp949", "cp950"),
    *(f"cp{number}" for number in range(1250, 1258)),
    *("gb18030", "euc_jp", "iso8859_2", "koi8_r", "cp850", "cp866", "mac_roman"),
]
# charset-normalizer scores each decoding from 0 to 1, for noise (chaos) and language (coherence).
_CLEAR_LEAD = 0.02
_BYTES_TO_SHOW_A_LANGUAGE = 500
_ASCII = bytes(range(128))


def decoded(content: bytes, file: Path, remedy: str, encoding: str | None = None) -> str:
    """The file's text. If the encoding is ambiguous, raises an error that ends with `remedy`."""
    if encoding is not None:
        try:
            return content.decode(encoding).lstrip("\ufeff")
        except LookupError:
            raise InputError(
                f"unknown encoding '{encoding}'. Use a name such as utf-8 or cp1252."
            ) from None
        except UnicodeError as error:
            raise InputError(f"{file} is not {encoding} text: {error}. {remedy}") from None
    # With no threshold, UTF-8 stays a candidate, however odd its characters are.
    readings = from_bytes(
        content, steps=32, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    likely = _likely([item for item in readings if "\0" not in str(item).rstrip("\0")], content)
    if len(likely) == 1:
        return str(likely[0]).lstrip("\ufeff")
    if not likely and b"\0" in content:
        raise InputError(f"{file} holds NUL characters, so it is not a text file. {remedy}")
    choices = " or ".join(f"{_name(item)} ({_word(item, likely)!r})" for item in likely[:3])
    doubt = f"it could be {choices}" if likely else "no other encoding fits all of it"
    raise InputError(f"{file} is not UTF-8 text, and {doubt}. {remedy}")


def _likely(readings: list[CharsetMatch], content: bytes) -> list[CharsetMatch]:
    """The decodings that remain plausible. The library's first choice alone is often wrong."""
    if stated := [item for item in readings if item.bom or "utf_8" in item.could_be_from_charset]:
        return stated[:1]
    ranked = sorted(readings, key=lambda item: (item.chaos, _name(item) != "cp1252"))
    if not ranked or ranked[0].chaos > _CLEAR_LEAD or _is_damaged_utf8(content):
        return []
    best, *others = ranked
    is_long = len(content) > _BYTES_TO_SHOW_A_LANGUAGE
    # cp1252 is by far the most common, so it wins with a smaller lead.
    if _name(best) == "cp1252" and (is_long or "cp1250" in best.could_be_from_charset):
        others = [item for item in others if item.coherence > best.coherence - _CLEAR_LEAD]
        return [best, *(item for item in others if item.chaos < best.chaos + _CLEAR_LEAD / 10)]
    if not is_long:
        return [item for item in ranked if item.chaos < best.chaos + 5 * _CLEAR_LEAD]
    close = [item for item in ranked if item.chaos < best.chaos + _CLEAR_LEAD]
    return [item for item in close if 2 * item.coherence >= max(each.coherence for each in close)]


def _is_damaged_utf8(content: bytes) -> bool:
    """One stray byte must not turn every other accent into two wrong letters."""
    stray = len(content) - len(content.decode("utf-8", "ignore").encode())
    return 0 < 2 * stray < len(content.translate(None, _ASCII))


def _name(reading: CharsetMatch) -> str:
    return "cp1252" if "cp1252" in reading.could_be_from_charset else reading.encoding


def _word(reading: CharsetMatch, readings: list[CharsetMatch]) -> str:
    """The first word of this decoding that a rival decoding spells differently."""
    other = str(readings[1] if reading is readings[0] else readings[0])
    words = (re.finditer(r'[^ \t\r\n,;"]+', text) for text in (str(reading), other))
    return next((a[0][:20] for a, b in zip(*words, strict=False) if a[0] != b[0]), "")
