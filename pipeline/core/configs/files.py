"""Reads one YAML file, however an editor saved it, or says what is wrong with it and where."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.core.configs import limits
from pipeline.core.decoding import decoded
from pipeline.core.errors import InputError

_BEFORE_CONTENT = re.compile(r"\s*(%.*|(---)?\s*(#.*)?)")
_PACKAGE_LINE = re.compile(r"(?:---)?\s*#+\s*@package\b:?\s*([^\s#]*)")
_ODD_SPACE = re.compile(r"[\u00a0\u2000-\u200b\u3000\ufeff]")
_HAS_ODD_SPACE = "it has a no-break or other special space. Use plain spaces"


def read_yaml(file: Path) -> dict[str, Any]:
    content = OmegaConf.to_container(_parsed(read_text(file), file))
    assert isinstance(content, dict)
    return {str(key): value for key, value in content.items()}


def read_text(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"no such file: {file}")
    try:
        with file.open("rb") as stream:
            content = stream.read(limits.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > limits.MAX_FILE_BYTES:
        raise InputError(f"{file} is over {limits.MAX_FILE_BYTES // 10**6} MB, too large a config")
    text = decoded(content, file, "Save it as UTF-8.")
    if not text.strip():
        raise InputError(f"{file} is empty. If that is meant, write {{}} into it.")
    return text


def parse_config(text: str, file: Path) -> DictConfig:
    """Parses with OmegaConf, as Hydra does. Unlike PyYAML, it reads 1e-3 as a number."""
    return copy.deepcopy(_parsed(text, file))


@functools.lru_cache(maxsize=64)  # a sweep composes each of its jobs from the same files
def _parsed(text: str, file: Path) -> DictConfig:
    with checked_yaml(text, file) as is_mapping:
        if not is_mapping:
            raise InputError(f"{file} must hold a mapping of options, as `key: value` lines")
        config = OmegaConf.create(text)
    assert isinstance(config, DictConfig)
    return config


def package_of(text: str) -> str | None:
    """What a `# @package` line says, anywhere above the first key."""
    for line in text.splitlines():
        if not _BEFORE_CONTENT.fullmatch(line):
            break
        if found := _PACKAGE_LINE.match(line):
            return found[1] or None
    return None


@contextmanager
def checked_yaml(text: str, file: Path) -> Iterator[bool]:
    """Checks the text and turns YAML errors into InputErrors. Yields whether it is a mapping."""
    try:
        yield _check_structure(text, file)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        raise InputError(_invalid(error, text, file)) from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        key = f" at {error.full_key}" if getattr(error, "full_key", None) else ""  # type: ignore[union-attr]
        raise InputError(f"cannot read {file}{key}: {str(error).splitlines()[0]}") from None


@dataclass
class _Node:
    anchor: str | None = None
    keys: set[str] | None = None  # the keys seen so far, if it is a mapping
    size: int = 1
    height: int = 0
    children: int = 0


def _check_structure(text: str, file: Path) -> bool:
    """Checks size, depth and keys from the parser's events, so that no alias is expanded."""
    top = _Node()
    stack, count, is_mapping = [top], 0, True
    anchored: dict[str | None, _Node] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        where = f"{file}, line {event.start_mark.line + 1}:"
        if isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
        elif not isinstance(event, yaml.NodeEvent):
            continue
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == outer.anchor for outer in stack):
                raise InputError(f"{where} the config {limits.TOO_DEEP}")
            node = anchored.get(event.anchor, _Node())
            count += node.size
        else:
            count += 1
            starts_mapping = isinstance(event, yaml.MappingStartEvent)
            node = _Node(event.anchor, set() if starts_mapping else None)
            anchored[event.anchor] = node
            if stack[-1] is top:
                is_mapping = starts_mapping or getattr(event, "value", None) == ""
            if isinstance(event, yaml.ScalarEvent):
                _note_key(event, stack[-1], where)
        if count > limits.MAX_VALUES:
            raise InputError(f"{where} the config {limits.TOO_MANY}")
        if len(stack) + node.height > limits.MAX_DEPTH + 1:
            raise InputError(f"{where} the config {limits.TOO_DEEP}")
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(node)
        else:
            parent = stack[-1]
            parent.size, parent.children = parent.size + node.size, parent.children + 1
            parent.height = max(parent.height, node.height + 1)
    return is_mapping


def _note_key(event: yaml.ScalarEvent, parent: _Node, where: str) -> None:
    """Refuses a duplicate key. OmegaConf would silently keep the last of two numeric keys."""
    if parent.keys is None or parent.children % 2:
        return
    if _ODD_SPACE.match(event.value):
        raise InputError(f"{where} {_HAS_ODD_SPACE}.")
    if event.value in parent.keys and event.value != "<<":
        raise InputError(f"{where} duplicate key {event.value}. Keep one of the two.")
    parent.keys.add(event.value)


def _invalid(error: yaml.MarkedYAMLError, text: str, file: Path) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = text.splitlines()
    line = "".join(lines[number : number + 1])
    odd = [n for n, earlier in enumerate(lines[: number + 1]) if _ODD_SPACE.search(earlier)]
    cause = ", ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in cause or line.lstrip(" ").startswith("\t"):
        cause = "it has a tab. Use spaces"
    elif odd and odd[-1] >= number - 1:  # after a colon, it only trips the parser a line later
        number, cause = odd[-1], _HAS_ODD_SPACE
    elif line.startswith("```"):
        cause = "it is a Markdown fence. Remove it"
    elif "single document" in cause:
        cause = "`---` starts a second document. Remove it"
    return f"{file}, line {number + 1} is not valid YAML: {cause}."
