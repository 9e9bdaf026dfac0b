"""The torch calls of one run of a model, with every constant that they were given.

That is what export keeps. It shows a threshold that this batch does not reach, wherever the model
got it from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_CONSTANTS = (bool, int, float, complex, str, np.ndarray, np.generic)


class Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []
        self._made = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = pytree.tree_leaves((args, kwargs))
        self.seen.append((getattr(func, "__name__", ""), *map(self._constant, given)))
        result = func(*args, **(kwargs or {}))
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._made[leaf] = True
        return result

    def _constant(self, value: Any) -> Any:
        if isinstance(value, slice):
            return tuple(map(self._constant, (value.start, value.stop, value.step)))
        if isinstance(value, Tensor):
            return None if value in self._made or isinstance(value, nn.Parameter) else value
        return value if isinstance(value, _CONSTANTS) else None
