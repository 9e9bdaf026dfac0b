"""Finds the line of a model's own code that a call comes from."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import torch

_TORCH = Path(torch.__file__).parent
_NOT_THE_MODEL = tuple(
    f"{folder}{os.sep}" for folder in (_TORCH, _TORCH.with_name("torchao"), Path(__file__).parent)
)
# This matches generated code, and torch on another computer, whose paths a saved graph may hold.
_NEITHER = re.compile(r"^<(?!ipython|stdin|string)|-packages[/\\](torch|torchao)[/\\]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PRINTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{PureWindowsPath(self.file).name}:{self.number}"  # it splits at either slash

    @property
    def in_full(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {code}" if code else "")


def model_line(innermost_first: Iterable[Line]) -> Line | None:
    """The innermost line that is in the model's code. That code may be a library's, such as
    timm."""
    return next((line for line in innermost_first if _is_model_code(line.file)), None)


def traced_line(stack_trace: str, in_own_layer: bool = False) -> Line | None:
    """The source line of a graph's node. Inside a custom layer, it is the line that calls the
    layer."""
    frames = printed_frames(stack_trace)
    forwards = [depth for depth, (_, function) in enumerate(frames) if function == "forward"]
    if in_own_layer and forwards:
        frames = frames[: forwards[-1]]
    return model_line(line for line, _ in reversed(frames))


def printed_frames(stack_trace: str) -> list[tuple[Line, str]]:
    """The lines of a printed stack with their functions' names, outermost first."""
    found = _PRINTED_FRAME.findall(stack_trace)
    return [(Line(file, int(number)), function) for file, number, function in found]


@cache
def _is_model_code(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or _NEITHER.search(file) or file.startswith(_NOT_THE_MODEL))
