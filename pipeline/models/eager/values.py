"""Follows the tensors of one run: which depend on the inputs, and which stand for weights."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pipeline.models.layer_graph import WEIGHTED, Kind, Output, Parameters
from pipeline.models.naming import Frame, parameters_of
from pipeline.models.nested import flatten, paths_of
from pipeline.models.torch_ao.modules import per_tensor_scale

TO_NUMPY = ("numpy", "array")
_TO_PYTHON = (*TO_NUMPY, "bool", "int", "float", "index", "item", "tolist", "equal", "allclose")
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "masked_select")
_FUNCTIONAL_BATCH_NORM = "input running_mean running_var weight bias training momentum eps"
_TORCH_BATCH_NORM = "input weight bias running_mean running_var training momentum eps"


class Values:
    """A tensor that depends on the inputs gets a new number each time it is written."""

    def __init__(self, stored_names: Mapping[int, str]) -> None:
        self.scales: dict[int | None, float] = {}  # of the values that a quantizer has rounded
        self._stored_names = stored_names
        self._numbers = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()  # each with the weight that it stands for, if any
        self._counter = itertools.count()
        self._in_numpy: int | None = None  # the last value that left torch

    def read(self, value: Any) -> list[int]:
        tensors = flatten(value).values()
        arrays = []
        if self._in_numpy is not None:
            # What numpy did cannot be seen, so a tensor from nowhere is taken to be its result.
            for tensor in tensors:
                if not (tensor in self._constants or id(tensor) in self._stored_names):
                    self._numbers.setdefault(tensor, self._in_numpy)
            arrays = [self._in_numpy] if paths_of(value, np.ndarray) else []
        return [self._numbers[tensor] for tensor in tensors if tensor in self._numbers] + arrays

    def number(self, tensor: Tensor) -> int | None:
        return next(iter(self.read(tensor)), None)

    def write(self, tensor: Tensor) -> int:
        self._numbers[tensor] = number = next(self._counter)
        return number

    def write_to_numpy(self) -> int:
        self._in_numpy = next(self._counter)
        return self._in_numpy

    def add_constant(self, tensor: Tensor, form_of: Tensor | None = None) -> None:
        """`form_of` is the weight that it is a rounded copy of."""
        self._constants.setdefault(tensor, None if form_of is None else self.stored_name(form_of))

    def stored_name(self, tensor: Tensor) -> str | None:
        return self._stored_names.get(id(tensor)) or self._constants.get(tensor)

    def scale(self, tensor: Tensor) -> float | None:
        return per_tensor_scale(tensor) or self.scales.get(self.number(tensor))

    def outputs(self, result: Any) -> dict[str, tuple[int | None, Output]]:
        return {
            path: (self.number(tensor), Output(tensor.ndim, self.scale(tensor)))
            for path, tensor in flatten(result).items()
        }

    def parameters(
        self, frame: Frame, function: Any, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Parameters:
        """The stored tensors that a call of a conv, linear or batch_norm function reads."""
        order = _TORCH_BATCH_NORM if function is torch.batch_norm else _FUNCTIONAL_BATCH_NORM
        order = "input weight bias" if kind in WEIGHTED else order
        given = dict(zip(order.split(), args, strict=False)) | kwargs
        found = parameters_of(frame, given, self.stored_name)
        return replace(found, mean=None) if given.get("training") else found


def shows_values(function: str, args: Sequence[Any], gives_tensors: bool) -> bool:
    """Whether a call lets Python see what a tensor holds, as a value or through a shape."""
    if function == "getitem":
        return any(index.dtype is torch.bool for index in flatten(args[1]).values())
    if function in _SHAPED_BY_VALUES or (function == "where" and len(args) == 1):
        return True
    return function in _TO_PYTHON and not gives_tensors
