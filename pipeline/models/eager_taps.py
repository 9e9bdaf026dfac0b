"""Keeps, and on request replaces, layer outputs while an eager module runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.eager_watch import Watcher
from pipeline.models.flow import Flow, Key, Kind, Tap
from pipeline.models.naming import Frame, function_name, operation_name
from pipeline.models.nested import flatten, map_tensors
from pipeline.models.state import to_cpu


class Tapper(Watcher):
    def __init__(
        self,
        root: nn.Module,
        flow: Flow,
        containers: Collection[str],
        taps: Collection[Tap],
        forced: Mapping[Tap, Tensor],
    ) -> None:
        super().__init__(root)
        self.kept: dict[Tap, Tensor] = {}
        self._flow = flow
        self._containers = containers
        self._taps = frozenset(taps)
        self._forced = forced
        self._ordinals: Counter[tuple[Frame, str]] = Counter()
        self._arguments: list[Any] = []

    def entered(self, frame: Frame, arguments: Any) -> None:
        self._arguments.append(arguments)

    def left(self, frame: Frame, module: nn.Module, result: Any) -> Any:
        return self._visit(Key(frame.path, frame.call), self._arguments.pop(), result)

    def called(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        frame = self.stack[-1]
        if frame.path not in self._containers or not flatten(result):
            return result
        name = function_name(getattr(function, "__name__", "call"))
        layer = operation_name(frame.path, name, self._ordinals[frame, name])
        self._ordinals[frame, name] += 1
        return self._visit(Key(layer, frame.call), (args, kwargs), result)

    def _visit(self, key: Key, arguments: Any, result: Any) -> Any:
        step = self._flow.steps.get(key)
        if step is None:
            return result

        def keep_and_force(path: str, tensor: Tensor) -> Tensor:
            tap = Tap(*key, path)
            if tap in self._taps:
                self.kept[tap] = to_cpu(tensor)
            forced = self._forced.get(tap)
            if forced is None or forced.shape != tensor.shape:
                return tensor
            if tensor.is_quantized:
                grid = tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
                return torch.quantize_per_tensor(forced.float(), *grid)
            if not tensor.is_floating_point():
                return tensor
            is_argument = any(tensor is given for given in flatten(arguments).values())
            if is_argument and step.kind not in (Kind.IDENTITY, Kind.MOVE):
                return tensor.copy_(forced)  # it ran in place: the caller may ignore the result
            return torch.empty_like(tensor).copy_(forced)

        return map_tensors(result, keep_and_force)
