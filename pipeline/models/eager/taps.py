"""Keeps, and on request replaces, layer outputs while an eager module runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.models.eager.layout import Layout
from pipeline.models.eager.structure import TapSite
from pipeline.models.eager.watch import Event, Site, Watcher
from pipeline.models.layer_graph import Tap, input_member
from pipeline.models.naming import Frame
from pipeline.models.nested import flatten, map_tensors
from pipeline.models.state import to_cpu


class Tapper(Watcher):
    def __init__(
        self,
        layout: Layout,
        sites: Mapping[Tap, TapSite],
        taps: Collection[Tap],
        forced: Mapping[Tap, Tensor],
    ) -> None:
        super().__init__(layout)
        self.kept: dict[Tap, Tensor] = {}
        self._sites = sites
        self._taps = frozenset(taps)
        self._forced = forced
        self._wanted: dict[Site, dict[str, list[Tap]]] = defaultdict(lambda: defaultdict(list))
        for tap, (site, path, _) in sites.items():
            if tap in self._taps or tap in forced:
                self._wanted[site][path].append(tap)
        self._arguments: list[Any] = []
        # A tensor and its copy, until a function runs.
        self._latest: tuple[Tensor, Tensor] | None = None

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = [
            self._visit(Site(*input_member(position).key), (), tensor)
            for position, tensor in enumerate([*args, *kwargs.values()])
        ]
        return super().run(given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))

    def entered(self, arguments: Any) -> None:
        self._arguments.append(arguments)

    def left(self, frame: Frame, result: Any) -> Any:
        return self._visit(Site(frame.path, frame.call), self._arguments.pop(), result)

    def called(self, event: Event) -> Any:
        self._latest = None
        if event.written is not event.result:
            self._visit(event.site, event.args, event.written)
        return self._visit(event.site, event.arguments, event.result)

    def rounded(self, site: Site, before: Tensor, result: Tensor) -> Tensor:
        self._latest = None
        return self._visit(site, (), result)

    def _copy(self, tensor: Tensor) -> Tensor:
        """A CPU copy of the tensor. An Identity reuses the copy made for the layer before it."""
        if self._latest is None or self._latest[0] is not tensor or self._forced:
            self._latest = tensor, to_cpu(tensor)
        return self._latest[1]

    def _visit(self, site: Site, arguments: Any, result: Any) -> Any:
        if site not in self._wanted:
            return result

        def keep_and_force(path: str, tensor: Tensor) -> Tensor:
            taps = self._wanted[site].get(path, [])
            self.kept.update({tap: self._copy(tensor) for tap in taps if tap in self._taps})
            for tap in taps:
                tensor = self._force(tap, tensor, arguments)
            return tensor

        return map_tensors(result, keep_and_force)

    def _force(self, tap: Tap, tensor: Tensor, arguments: Any) -> Tensor:
        forced = self._forced.get(tap)
        if forced is None or forced.shape != tensor.shape:
            return tensor
        if tensor.is_quantized:
            qparams = tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
            return torch.quantize_per_tensor(forced.float(), *qparams)
        if not tensor.is_floating_point():
            return tensor
        is_argument = any(tensor is given for given in flatten(arguments).values())
        if is_argument and self._sites[tap].may_write:
            return tensor.copy_(forced)  # it ran in place: the caller may ignore the result
        return torch.empty_like(tensor).copy_(forced)
