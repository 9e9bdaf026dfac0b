"""Watches an eager module run: every module call, and every torch function call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from pipeline.models.naming import Frame
from pipeline.models.state import is_quantizer


class Watcher(TorchFunctionMode):
    """Subclasses override the three events. What they return replaces the result."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root = root
        self.stack = [Frame("", class_name(root), 0)]
        self.calls: Counter[str] = Counter()
        self._in_event = False

    def entered(self, frame: Frame, arguments: Any) -> None:
        """A module is about to run. It is on the stack already."""

    def left(self, frame: Frame, module: nn.Module, result: Any) -> Any:
        """A module has run. It is off the stack already."""
        return result

    def called(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        return result

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as hooks:
            for path, module in watched_modules(self.root):
                enter = partial(self._enter, path)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                return self.root(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result if self._in_event else self.called(func, args, kwargs or {}, result)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.stack.append(Frame(path, class_name(module), self.calls[path]))
        self.calls[path] += 1
        with self._event():
            self.entered(self.stack[-1], (args, kwargs))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        with self._event():
            return self.left(self.stack.pop(), module, result)

    @contextmanager
    def _event(self) -> Iterator[None]:
        """Hooks run under this mode, and their own tensor work is not the model's."""
        self._in_event = True
        try:
            yield
        finally:
            self._in_event = False


def watched_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module below the root, once. Quantizers count as part of the module that has them."""
    quantizers = {
        part for module in root.modules() if is_quantizer(module) for part in module.modules()
    }
    return (
        (path, module) for path, module in root.named_modules() if path and module not in quantizers
    )


def class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"
