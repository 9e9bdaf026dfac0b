"""Keeps secrets out of what is stored and shown.

A secret is recognised by where it is: under a key such as `api_key`, in a URL, or in an
environment variable. Once it is remembered, it is also masked wherever else it appears.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
Place = tuple[Any, ...]  # the keys and positions that lead to a value

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credential|authorization|cookie)s?$"
    r"|(^|_)(auth|pwd|jwt|bearer)$|(^|(db|user|smtp)_)pass$|(gh|github|gitlab)_pat$"
    r"|(api|access|secret|private|licen[cs]e|auth|account|subscription|client|app|signing|"
    r"encryption|master|service)_?keys?$"
    r"|token$"
)
_VOCABULARY = re.compile(
    r"(^|_)(pad|padding|bos|eos|eot|unk|unknown|sep|cls|mask|start|end|stop|blank|class|special|"
    r"image|video|audio|first|last|next|per|prefix|suffix|delimiter)_token$"
)
_MAPS_OF_NAMES = {"names", "classes", "shape", "dtype"}  # their keys name layers, classes or inputs
_SIGNS_A_URL = {"key", "sig", "signature", "x-amz-signature", "x-goog-signature"}
_IN_URL = re.compile(
    r"://[^\s/:@'\"]*:(?!\d*/)([^\s/'\"]+|[^\s@'\"]+)@"  # a password
    r"|https?://([^\s/:@'\"]+)@"  # a token in place of a user name
    r"|[?&](?P<name>[\w-]+)=([^\s&#'\"]+)"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.:-])(?P<name>[\w-]+)['"]?\s*[=:]\s*"""
    r"""(?=('[^']*'|"[^"]*"|\[[^\]]*\]|\{[^}]*\}|(?:(?i:bearer|basic|token) )?[^\s,;&}\]'"]+))"""
)
_OPAQUE = re.compile(r"""[\['"]*(sk-|hf_|(?=[\w-]*[A-Za-z0-9]{16})(?=[\w-]*\d))""")
_SCHEME = re.compile(r"^(bearer|basic|token)\s+", re.IGNORECASE)
_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:[^{}]|\{[^{}]*\})*\}")
# A shorter secret may be an ordinary word too. It is masked in configs and messages only.
DISTINCTIVE_CHARS = 8
_FEWEST_CHARS = 4

_known: dict[str, str] = {}  # each spelling of a secret, and what is shown for it


@functools.lru_cache(maxsize=4096, typed=True)
def is_secret_name(name: Hashable) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()
    words = re.sub(r"_?\d+$|_(value|header|string|str)$", "", words)
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


def is_secret_place(place: Place) -> bool:
    keys = place[2:] if place[:1] == ("stages",) else place  # a stage's id may be any word
    is_exempt = "_target_" in keys[-1:] or not _MAPS_OF_NAMES.isdisjoint(keys[:-1])
    return not is_exempt and any(map(is_secret_name, keys))


def _holds_a_secret(place: Place, text: str) -> bool:
    """A plain `key` often names a column, so there the value has to look like a secret too."""
    is_key = any(re.search(r"(?i)(^|[_-])keys?$", str(key)) for key in place[-2:])
    return "\0" not in text and (is_secret_place(place) or (is_key and bool(_OPAQUE.match(text))))


def is_secret_variable(name: str) -> bool:
    return is_secret_name(name) or name.upper().endswith("_KEY")


def remember(secret: str, shown: str = MASK) -> None:
    bare = _SCHEME.sub("", secret.strip())
    if MASK in bare or _is_ordinary(bare):
        return
    escaped = repr(bare)[1:-1], json.dumps(bare)[1:-1], quote(bare, safe="", errors="replace")
    for spelling in (bare, unquote(bare), *escaped, *bare.splitlines()):
        if len(spelling) >= _FEWEST_CHARS:
            _known.setdefault(spelling, shown)


def remember_variable(name: str) -> None:
    remember(os.environ.get(name, ""), f"${{oc.env:{name}}}")


def remember_environment() -> None:
    """Libraries read secrets such as HF_TOKEN from the environment, and no config mentions them."""
    for name, value in os.environ.items():
        is_word = re.fullmatch(r"[a-z_]{0,16}", value)  # a setting, such as `disabled`
        if is_secret_variable(name) and len(value) >= DISTINCTIVE_CHARS and not is_word:
            remember_variable(name)


def remember_settings(settings: Any) -> None:
    for _, secret in secrets_in(settings):
        remember(secret)


def remember_overrides(overrides: Sequence[str]) -> None:
    for override in overrides:
        for start, end in _override_spans(override):
            written = override[start:end]
            for piece in (written, *re.split(r"[,\[\]{}]", written)):  # list or sweep items
                remember(piece.strip("'\" "))


def remembered() -> dict[str, str]:
    """The known secrets, which another process of the run can `adopt`."""
    return dict(_known)


def adopt(secrets: Mapping[str, str]) -> None:
    _known.update(secrets)


def secrets_in(settings: Any) -> Iterator[tuple[Place, str]]:
    for place, value in leaves(settings):
        yield from ((place, str(value)[start:end]) for start, end in _spans(place, value))


def redact(text: str, fewest_chars: int = _FEWEST_CHARS) -> str:
    """Masks the remembered secrets, and any secrets in URLs, in a message or a log."""
    if pattern := _known and _any_of(tuple(_known), fewest_chars):
        text = pattern.sub(lambda found: _known[found[0]], text)
    return _masked(text, _url_spans(_blanked(text))) if "://" in text else text


def redacted(content: Any) -> Any:
    """Masks long secrets in a result. Keys are ignored, since a column may be named `token`."""
    if isinstance(content, dict):
        return {key: redacted(item) for key, item in content.items()}
    if isinstance(content, list):
        return [redacted(item) for item in content]
    return redact(content, DISTINCTIVE_CHARS) if isinstance(content, str) else content


def masked_settings(settings: Any) -> Any:
    """Masks the secrets in a config or a part of a config. Interpolations stay as they are."""

    def masked(place: Place, value: Any) -> Any:
        spans = list(_spans(place, value))
        return _masked(str(value), iter(spans)) if spans else value

    return redacted(mapped(settings, masked))


def masked_overrides(overrides: Sequence[str]) -> list[str]:
    return redacted([_masked(item, _override_spans(item)) for item in overrides])


def scrub(path: Path) -> None:
    """Masks secrets in a log that native code and other programs write. The file is edited in
    place and keeps its length, so the writers can go on, and this works on a full disk."""
    with suppress(OSError), path.open("r+b") as file:
        size = os.fstat(file.fileno()).st_size  # a link to a device would never end
        text = file.read(size).decode(errors="surrogateescape")
        pattern = _any_of(tuple(_known), _FEWEST_CHARS)
        spans = [found.span() for found in pattern.finditer(text)] if pattern else []
        done = offset = 0
        for start, end in sorted([*spans, *_url_spans(_blanked(text))]):
            offset += len(text[done:start].encode(errors="surrogateescape"))
            done = start
            file.seek(offset)
            file.write(b"*" * len(text[start:end].encode(errors="surrogateescape")))


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(tree, Mapping | list):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, (*place, key))
    else:
        yield place, tree


def mapped(tree: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    if isinstance(tree, Mapping):
        return {key: mapped(item, change, (*place, key)) for key, item in tree.items()}
    if isinstance(tree, list):
        return [mapped(item, change, (*place, n)) for n, item in enumerate(tree)]
    return change(place, tree)


def _spans(place: Place, value: Any) -> Iterator[tuple[int, int]]:
    if type(value) is int:  # a PIN, and not an index into a vocabulary
        digits = DISTINCTIVE_CHARS if str(place[-1:]).lower().count("token") else _FEWEST_CHARS
        if len(str(value)) >= digits and is_secret_place(place):
            yield 0, len(str(value))
    elif isinstance(value, str):
        text = _blanked(value)
        if _holds_a_secret(place, text):
            yield from [] if _is_ordinary(text) else [(0, len(text))]
        else:
            yield from _embedded_spans(text)


def _override_spans(override: str) -> Iterator[tuple[int, int]]:
    key, _, value = _blanked(override).partition("=")
    place = tuple(key.lstrip("+~").split("."))
    if _holds_a_secret(place, value):
        yield from [] if _is_ordinary(value) else [(len(key) + 1, len(override))]
    else:
        find = _url_spans if place[-1] in _MAPS_OF_NAMES else _embedded_spans
        yield from ((len(key) + 1 + start, len(key) + 1 + end) for start, end in find(value))


def _embedded_spans(text: str) -> Iterator[tuple[int, int]]:
    """Finds secrets inside a text, as in `export HF_TOKEN=...`, an HTTP header or an override."""
    yield from _url_spans(text)
    for found in _ASSIGNMENT.finditer(text):
        is_layer = found[0].endswith(":") and "{" not in text  # as in `token:mul`
        is_literal = "\0" not in found[2] and not _is_ordinary(found[2])
        if is_secret_name(found["name"]) and is_literal and not is_layer:
            yield found.span(2)


def _url_spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _IN_URL.finditer(text):
        name, group = found["name"], found.lastindex or 0
        is_secret = name is None or is_secret_name(name) or name.lower() in _SIGNS_A_URL
        if is_secret and "\0" not in found[group]:
            yield found.span(group)


def _is_ordinary(text: str) -> bool:
    """Whether a value is no secret: a boolean, a vocabulary token, or the path of a file."""
    text = text.strip("'\"")
    is_file = ("/" in text or "." in text) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    return is_file or bool(re.fullmatch(r"(?i:true|false|null|)|\?\?\?|<[^<>]*>|\[[A-Z_]+\]", text))


def _blanked(text: str) -> str:
    """Blanks out interpolations, since they name a secret without containing it."""
    return _INTERPOLATION.sub(lambda found: "\0" * len(found[0]), text)


def _masked(text: str, spans: Iterator[tuple[int, int]]) -> str:
    parts, done = [], 0
    for start, end in sorted(spans):
        parts += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join([*parts, text[done:]])


@functools.lru_cache(maxsize=4)
def _any_of(secrets: tuple[str, ...], fewest_chars: int) -> re.Pattern[str] | None:
    patterns = [
        re.escape(it) if len(it) >= DISTINCTIVE_CHARS else rf"(?<![\w.]){re.escape(it)}(?!\w)"
        for it in sorted(secrets, key=len, reverse=True)
        if len(it) >= fewest_chars
    ]
    return re.compile("|".join(patterns)) if patterns else None
