"""Watches an eager module run: every module call, torch function call and quantizer."""

from __future__ import annotations

import dataclasses
import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from pipeline.models.eager.fx import Place, PlacedInterpreter, calls_per_run
from pipeline.models.eager.layout import Layout, class_name, join
from pipeline.models.naming import Frame, function_name
from pipeline.models.nested import flatten
from pipeline.models.source_lines import Line, model_line
from pipeline.models.state import replaced
from pipeline.models.torch_ao import modules as ao


class Site(NamedTuple):
    """One event of a run: a call of a module or quantizer, or of a function inside that call."""

    path: str
    call: int
    function: str = ""
    ordinal: int = 0


class Event(NamedTuple):
    """A call of a torch function that has returned."""

    site: Site
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def arguments(self) -> Any:
        return self.args, self.kwargs

    @property
    def written(self) -> Any:
        return self.args[0] if self.site.function == "setitem" else self.result


class Watcher(TorchFunctionMode):
    """Observes a run. Subclasses override the event methods, whose return value replaces the
    result."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.stack = [Frame("", class_name(layout.root), 0)]
        self.calls: Counter[str] = Counter()
        self.place: Place | None = None  # the place of the FX node that is running
        self.graph_path = ""  # the path of the GraphModule that holds that node
        self.functional: str | None = None  # the path of the FloatFunctional that is running
        self._ordinals: Counter[tuple[Frame, str]] = Counter()
        self._traced_frames: set[Frame] = set()
        self._traced_call: tuple[str, int] | None = None
        self._graph_runs: Counter[str] = Counter()
        self._quiet = 0
        self._start: FrameType | None = None

    def entered(self, arguments: Any) -> None:
        """A module is about to run. It is on the stack already."""

    def left(self, frame: Frame, result: Any) -> Any:
        """A module has run. It is off the stack already."""
        return result

    def called(self, event: Event) -> Any:
        return event.result

    def rounded(self, site: Site, before: Tensor, result: Tensor) -> Tensor:
        """An observer or a fake quantizer has run. The calls inside it are not reported."""
        return result

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as hooks:
            for path, module in self.layout.modules.items():
                for hook in self._hooks(path, module):
                    hooks.enter_context(hook)
            for path, graph in self.layout.graphs.items():
                hooks.enter_context(replaced(graph, "forward", self._interpreted(path, graph)))
            for path, quantizer in self.layout.quantizers.items():
                hooks.enter_context(quantizer.register_forward_pre_hook(self._enter_quantizer))
                leave = partial(self._leave_quantizer, path)
                hooks.enter_context(quantizer.register_forward_hook(leave))
            self._start = inspect.currentframe()
            hooks.callback(setattr, self, "_start", None)
            with self:
                return self.layout.root(*args, **kwargs)

    def line(self) -> Line | None:
        """The line of the model's code that is running."""
        lines = []
        for frame, number in traceback.walk_stack(inspect.currentframe()):
            if frame is self._start or frame.f_code is PlacedInterpreter.run_node.__code__:
                break
            lines.append(Line(frame.f_code.co_filename, number))
        return model_line(lines) or (self.place.line if self.place else None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._quiet:
            return result
        frame, name = self.stack[-1], function_name(getattr(func, "__name__", "call"))
        site = Site(frame.path, frame.call, name, self._ordinals[frame, name])
        if name == "setitem" or flatten(result):
            self._ordinals[frame, name] += 1
        return self.called(Event(site, func, args, kwargs or {}, result))

    def _hooks(self, path: str, module: nn.Module) -> Iterator[Any]:
        if ao.is_functional(module):
            for name in ao.FUNCTIONAL_METHODS:
                yield replaced(module, name, partial(self._use, path, getattr(module, name)))
        elif path:
            yield module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
            yield module.register_forward_hook(self._leave)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        outer = self.stack[-1]
        if outer.is_sealed and not path.startswith(f"{outer.path}."):
            path = join(outer.path, path)  # a call from inside a fused group belongs to the group
        # Fusing removes some calls of a shared module from a graph. The rest keep their numbers.
        traced_path, traced_call = self._traced_call or (None, 0)
        call = traced_call if path == traced_path else self.calls[path]
        self.stack.append(Frame(path, class_name(module), call))
        self.calls[path] += 1
        with self._event():
            self.entered((args, kwargs))

    def _leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        with self._event():
            return self.left(self.stack.pop(), result)

    def _enter_quantizer(self, module: nn.Module, args: Any) -> None:
        self._quiet += 1

    def _leave_quantizer(self, path: str, module: nn.Module, args: Any, result: Any) -> Any:
        site = Site(path, self.calls[path])
        self.calls[path] += 1
        if args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            result = self.rounded(site, args[0], result)
        self._quiet -= 1
        return result

    def _use(self, path: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.calls[path] += 1
        self.functional = path
        result = method(*args, **kwargs)
        self.functional = None
        return result

    def _interpreted(self, path: str, module: GraphModule) -> Callable[..., Any]:
        """A `forward` for an FX graph that reproduces the module stack of the original model."""
        outside: list[Frame] = []

        def arrive(place: Place) -> None:
            earlier_runs = self._graph_runs[path]
            frames = [
                dataclasses.replace(
                    frame,
                    path=self.layout.traced_path(path, frame.path),
                    call=frame.call + earlier_runs * per_run[frame.path],
                )
                for frame in place.stack
            ]
            frames = [frame for frame in frames if frame.path != path]
            is_module = place.node.op == "call_module" and frames
            self._traced_call = (frames[-1].path, frames.pop().call) if is_module else None
            self.calls.update(frame.path for frame in frames if frame not in self._traced_frames)
            self._traced_frames.update(frames)
            self.stack, self.place, self.graph_path = [*outside, *frames], place, path

        def forward(*args: Any, **kwargs: Any) -> Any:
            outside[:] = self.stack
            result = interpreter.forward(*args, **kwargs)
            self.stack, self.place, self._traced_call = list(outside), None, None
            self._graph_runs[path] += 1
            return result

        interpreter = PlacedInterpreter(module, arrive)
        per_run = calls_per_run(interpreter.places)
        return forward

    @contextmanager
    def _event(self) -> Iterator[None]:
        """Ignores torch calls during a hook, because they are not the model's work."""
        self._quiet += 1
        try:
            yield
        finally:
            self._quiet -= 1
