"""Finds the line of a model's own code that a call comes from."""

from __future__ import annotations

import linecache
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

_TORCH = Path(torch.__file__).parent
_NOT_THE_MODEL = tuple(
    f"{folder}{os.sep}" for folder in (_TORCH, _TORCH.with_name("torchao"), Path(__file__).parent)
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PRINTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def in_full(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {code}" if code else "")


def model_line(innermost_first: Iterable[Line]) -> Line | None:
    """The first that is in the model's code, which may be a library's, such as timm's."""
    return next((line for line in innermost_first if _is_model_code(line.file)), None)


def printed_frames(stack_trace: str) -> list[tuple[Line, str]]:
    """The lines of a printed stack with their functions' names, outermost first."""
    found = _PRINTED_FRAME.findall(stack_trace)
    return [(Line(file, int(number)), function) for file, number, function in found]


def _is_model_code(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<eval_with_key", "<frozen"))
    return not (is_standard or is_generated or file.startswith(_NOT_THE_MODEL))
