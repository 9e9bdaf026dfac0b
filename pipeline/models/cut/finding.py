"""Watches one run of a model, and finds where its network ends."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.eager.layout import Layout, join
from pipeline.models.eager.record import shows_values
from pipeline.models.eager.watch import Event, Watcher
from pipeline.models.naming import Frame
from pipeline.models.nested import flatten, paths_of

_INSIDE = ("", 0, "")  # marks a tensor that a layer computed but did not return


class Call(NamedTuple):
    """One call of a module."""

    path: str
    number: int


class Output(NamedTuple):
    call: Call
    path: str  # the tensor's path within the call's return value


@dataclass(frozen=True)
class Place:
    """Where a model is cut."""

    body: Sequence[Call]  # the network's outermost calls of modules with weights, in order
    outputs: dict[str, Output]  # the outputs of those calls that the post-processing reads, by name
    before: Sequence[str]  # the modules that have finished before the body starts
    inside: frozenset[str]  # the modules that have started by the time the body ends
    after: frozenset[str]  # the other modules that run


class _Op(NamedTuple):
    name: str
    reads: list[int]  # storage ids, so that a write through a view is followed
    writes: list[int]
    selects: bool  # the values that it reads decide what runs next


@dataclass
class _Span:
    call: Call
    start: int  # positions on the tape
    end: int = 0
    outputs: dict[str, int] = field(default_factory=dict)


class Tape(Watcher):
    """Records a run's torch calls and module calls, and the data flow between them."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(Layout(root))
        self._ops: list[_Op] = []
        self._spans: list[_Span] = []
        self._open: list[_Span] = []
        self._storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._weights = set(self._ids(list(root.parameters())))
        self._weighted = {path for path, it in self.layout.modules.items() if has_weights(it)}
        self._result: Any = None

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._result = super().run(args, kwargs)
        self._ops.append(_Op("return", self._ids(self._result), [], False))

    def entered(self, arguments: Any) -> None:
        self._open.append(_Span(Call(self.stack[-1].path, self.stack[-1].call), self._mark()))
        self._spans.append(self._open[-1])

    def left(self, frame: Frame, result: Any) -> Any:
        span = self._open.pop()
        span.end, span.outputs = self._mark(), dict(zip(flatten(result), self._ids(result)))  # noqa: B905
        return result

    def called(self, event: Event) -> Any:
        name, writes = event.site.function, self._ids(event.written)
        selects = name == "nms" or shows_values(event, bool(writes))
        if writes or selects:
            self._ops.append(_Op(name, self._ids(event.arguments), writes, selects))
        return event.result

    @property
    def is_detector(self) -> bool:
        """Whether the model selects boxes by their values. A classifier with a branch does not."""
        if not self.selections():
            return False
        if any(op.name == "nms" for op in self._ops):
            return True
        arrays = list(tensors_of(self._result).values())
        # A single row may just be one image's logits, from a classifier with 4 or 6 classes.
        is_per_image = isinstance(self._result, list)
        return any(_are_detections(it, arrays) and (len(it) != 1 or is_per_image) for it in arrays)

    @property
    def steps_before_layers(self) -> int | None:
        """How many steps run before the first layer. It grows with the batch if images are prepared
        one by one."""
        return next((it.start for it in self._spans if it.call.path in self._weighted), None)

    def find_place(self, after: str | None) -> Place:
        """Cuts after the module `after` or, by default, after the last layer that runs for any
        input."""
        limit = self._end_of(after) if after else min(self.selections(), default=len(self._ops))
        body: list[_Span] = []
        for span in self._spans:
            is_outermost = not body or span.start > body[-1].end
            if span.call.path in self._weighted and span.end <= limit and is_outermost:
                body.append(span)
        if not body:
            raise InputError("no module with weights has finished before that point.")
        start, end = body[0].start, body[-1].end
        inside = {it.call.path for it in self._spans if it.start < end and it.end > start}
        return Place(
            [span.call for span in body],
            self._outputs(body),
            [it.call.path for it in self._spans if it.end < start and it.call.path not in inside],
            frozenset(inside),
            frozenset({it.call.path for it in self._spans if it.start > end} - inside),
        )

    def _end_of(self, module: str) -> int:
        ends = [it.end for it in self._spans if f"{it.call.path}.".startswith(f"{module}.")]
        if not ends:
            hint = did_you_mean(module, {it.call.path for it in self._spans})
            raise InputError(f"it calls no module '{module}'. {hint}")
        return max(ends)

    def selections(self) -> list[int]:
        """The positions at which values that came from weights decide what happens next."""
        learned, found = set(self._weights), []
        for position, op in enumerate(self._ops):
            if not learned.isdisjoint(op.reads):
                learned.update(op.writes)
                found += [position] * op.selects
        return found

    def _outputs(self, body: Sequence[_Span]) -> dict[str, Output]:
        """The body's outputs whose values the post-processing reads. Of the others it needs only
        shapes."""
        origins: dict[int, set[Any]] = defaultdict(set)
        spans, read = list(body), set()
        for position, op in enumerate(self._ops):
            sources = set().union(*(origins[it] for it in op.reads))
            if not spans:
                read |= sources
            elif position == spans[0].end:
                span = spans.pop(0)
                for storage in span.outputs.values():
                    origins[storage] = origins[storage] - {_INSIDE}
                for path, storage in span.outputs.items():
                    origins[storage].add(Output(span.call, path))
            elif position > spans[0].start:
                sources = {_INSIDE} if sources or self._weights.intersection(op.reads) else set()
            origins.update((storage, set(sources)) for storage in op.writes)
        if _INSIDE in read or not read:
            raise InputError(
                "the code after the cut reads tensors that no module returns in a tuple, a list, "
                "a dict or a dataclass"
            )
        calls = Counter(span.call.path for span in body)
        every = (Output(span.call, path) for span in body for path in span.outputs)
        return {_name(it, calls[it.call.path] > 1): it for it in every if it in read}

    def _mark(self) -> int:
        self._ops.append(_Op("", [], [], False))
        return len(self._ops) - 1

    def _ids(self, value: Any) -> list[int]:
        storages = (tensor.untyped_storage() for tensor in flatten(value).values())
        return [self._storages.setdefault(it, next(self._numbers)) for it in storages]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def first_tensor(arguments: Any) -> tuple[str, Tensor]:
    return next(iter(flatten(arguments).items()))


def tensors_of(result: Any) -> dict[str, Tensor]:
    numbers = (it for it in paths_of(result, np.ndarray).items() if it[1].dtype.kind in "biuf")
    # The copy removes negative strides.
    arrays = {path: torch.from_numpy(it.copy()) for path, it in numbers}
    return {path: it.cpu() for path, it in flatten(result).items()} | arrays


def _are_detections(rows: Tensor, arrays: Sequence[Tensor]) -> bool:
    """Whether `rows` are boxes with a matching array of scores, or rows of (box, score, class)."""
    if rows.shape[1:] == (4,):
        scores = [it for it in arrays if it.shape == (len(rows),)]
    elif rows.shape[1:] == (6,) and rows[:, 5].eq(rows[:, 5].round()).all():
        scores = [rows[:, 4]]
    else:
        return False
    return any(it.is_floating_point() and ((it >= 0) & (it <= 1)).all() for it in scores)


def _name(output: Output, is_called_again: bool) -> str:
    call = f"call{output.call.number}" if is_called_again else ""
    return join(join(output.call.path, call), output.path)
