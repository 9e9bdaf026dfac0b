"""Runs an eager module on the kernels that it uses when timed, each call in its layer's scope."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models import torchao_tensors
from pipeline.models.eager.layout import Layout
from pipeline.models.eager.structure import Structure
from pipeline.models.eager.watch import Site, Watcher
from pipeline.models.layer_graph import Kind
from pipeline.models.naming import function_name, operation_name
from pipeline.models.scopes import Around, Scope
from pipeline.models.state import replaced

_FUSED_ENCODER_LAYER = "transformer_encoder_layer_fwd"
_PASSIVE = (Kind.INPUT, Kind.MOVE, Kind.IDENTITY)


class Scoper(Watcher):
    """Attributes each torch call to its layer, without changing which kernels run.

    torch's transformer layers leave their fused path if a module has hooks or a torch function mode
    is active. This watcher hides both from them.
    """

    def __init__(self, layout: Layout, structure: Structure, around: Around) -> None:
        super().__init__(layout)
        self._structure, self._around = structure, around
        self._quantizer: Site | None = None
        self._fusable = {
            part
            for module in layout.root.modules()
            if isinstance(module, nn.TransformerEncoderLayer)
            for part in module.modules()
        }

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _mode_hidden():
            return super().run(args, kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "call")
        scope = self._scope(function_name(name), args)

        def scoped(*args: Any, **kwargs: Any) -> Any:
            return self._around(scope, func, args, kwargs)

        scoped.__name__ = name
        return super().__torch_function__(scoped, types, args, kwargs)

    def _scope(self, function: str, args: Sequence[Any]) -> Scope:
        owners, frame = self._structure.owners, self.stack[-1]
        # torchao's tensors quantize the input and rescale the result within the layer's call.
        converts = bool(self._quiet) or any(
            isinstance(item, Tensor) and torchao_tensors.is_quantized(item) for item in args
        )
        own = Site(frame.path, frame.call, function, self._ordinals[frame, function])
        sites = [Site(each.path, each.call) for each in self.stack]
        sites.append(self._quantizer if self._quiet and self._quantizer else own)
        if (known := next((site for site in sites if site in owners), None)) is not None:
            return Scope.of(owners[known], converts)
        if function == _FUSED_ENCODER_LAYER:
            return self._encoder_layer(frame.path, frame.call)
        if converts or "quantize" in function:  # a weight being quantized outside any layer
            return Scope(None, converts=True)
        name = operation_name(frame.path, function, own.ordinal)
        return Scope(name, frame.call, function, (name,))

    def _encoder_layer(self, path: str, call: int) -> Scope:
        starts = (f"{path}.", f"{path}:") if path else ""
        members = [
            member
            for member in self._structure.layer_graph.members()
            if member.layer.startswith(starts) and member.call == call
            if member.kind not in _PASSIVE
        ]
        return dataclasses.replace(Scope.of(members), op="TransformerEncoderLayer")

    def _enter_quantizer(self, module: nn.Module, args: Any) -> None:
        path = self.layout.paths[module]
        self._quantizer = Site(path, self.calls[path])
        super()._enter_quantizer(module, args)

    def _hooks(self, path: str, module: nn.Module) -> Iterator[Any]:
        if path and module in self._fusable:
            yield replaced(module, "forward", partial(self._forward, path, module, module.forward))
        else:
            yield from super()._hooks(path, module)

    def _forward(
        self, path: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        self._enter(path, module, args, kw)
        return self._leave(module, args, forward(*args, **kw))


@contextmanager
def _mode_hidden() -> Iterator[None]:
    """Hides the torch function mode from the transformer modules only.

    They look `has_torch_function` up on each call, while the rest of torch has already imported it.
    """

    def has_subclass(values: Iterable[Any]) -> bool:
        plain = (Tensor, nn.Parameter)
        return any(isinstance(value, Tensor) and type(value) not in plain for value in values)

    overrides: Any = torch.overrides
    own, overrides.has_torch_function = overrides.has_torch_function, has_subclass
    try:
        yield
    finally:
        overrides.has_torch_function = own
