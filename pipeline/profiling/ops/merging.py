"""Merges the steps of every repeat into totals, means and upper control limits."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from pipeline.core.results import Row
from pipeline.profiling.ops.events import Event, Role, Window

Name = TypeVar("Name")

_CONTROL_SIGMAS = 3
_AMOUNTS = ("host_ms", "allocated_bytes", "flops")


@dataclass
class Tally:
    """Some of the events, over all steps. A step that has none of them counts as no time."""

    first: Event | None = None
    count: int = 0
    total_ms: float = 0.0
    squares: float = 0.0  # of each step's time
    uncounted: str | None = None  # why some of their FLOPs are unknown
    amounts: dict[str, float] = field(default_factory=dict)
    by_role: dict[Role, float] = field(default_factory=lambda: defaultdict(float))
    by_kernel: dict[tuple[str, Role], float] = field(default_factory=lambda: defaultdict(float))

    def add_step(self, events: Sequence[Event]) -> None:
        milliseconds = math.fsum(event.self_ms for event in events)
        self.total_ms += milliseconds
        self.squares += milliseconds**2
        self.count += len(events)
        for event in events:
            self.first = self.first or event
            self.uncounted = self.uncounted or event.uncounted
            self.by_role[event.role] += event.self_ms
            self.by_kernel[event.kernel, event.role] += event.self_ms
            for name in _AMOUNTS:
                if (amount := getattr(event, name)) is not None:
                    self.amounts[name] = self.amounts.get(name, 0) + amount

    def figures(self, steps: int) -> dict[str, Any]:
        """Means for one step, but for `total_ms`. One step alone has no spread."""
        mean, std = self.total_ms / steps, None
        if steps > 1:
            std = math.sqrt(max(self.squares - steps * mean**2, 0.0) / (steps - 1))
        means = {name: total / steps for name, total in self.amounts.items()}
        if self.uncounted:  # a sum that lacks some of its terms is no figure
            means.pop("flops", None)
        return {
            "self_ms": mean,
            "total_ms": self.total_ms,
            "std_ms": std,
            "ucl_ms": None if std is None else mean + _CONTROL_SIGMAS * std,
            "host_ms": means.get("host_ms"),
            **{n: round(means[n]) if n in means else None for n in ("allocated_bytes", "flops")},
        }


class Merged:
    """Keeps sums and not events, so a loop of any length takes the same memory."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.steps = 0
        self.repeats = 0
        self.whole = Tally()
        self.layers: dict[tuple[str, int], Tally] = defaultdict(Tally)
        self.operators: dict[tuple[str, Role], Tally] = defaultdict(Tally)
        self.shapes: dict[tuple[str, int, str, str | None], Tally] = defaultdict(Tally)
        self.stacks: Counter[tuple[str, tuple[str, ...], str]] = Counter()  # in nanoseconds
        self.not_measured: dict[str, str] = {}
        for window in windows:
            self.add(window)

    def add(self, window: Window) -> None:
        self.repeats += 1
        self.not_measured |= window.not_measured
        for events in window.steps:
            self.steps += 1
            self.whole.add_step(events)
            _add_by(self.layers, events, lambda event: (event.layer, event.call))
            _add_by(self.operators, events, lambda event: (event.kernel, event.role))
            shaped = [event for event in events if event.shapes is not None]
            _add_by(self.shapes, shaped, lambda e: (e.layer, e.call, e.kernel, e.shapes))
            for event in events:
                self.stacks[event.layer, event.stack, event.kernel] += round(event.self_ms * 1e6)

    def share(self, milliseconds: float) -> float | None:
        """Of all the time in all the steps."""
        return milliseconds / self.whole.total_ms if self.whole.total_ms else None

    def figures(self, tally: Tally) -> dict[str, Any]:
        figures = tally.figures(self.steps)
        return {"self_ms": figures["self_ms"], "share": self.share(tally.total_ms), **figures}

    def role_shares(self) -> dict[Role, float | None]:
        """The share of the time that kernels of each role took."""
        return {it: self._if_known(self.share(self.whole.by_role[it])) for it in get_args(Role)}

    def layer_rows(self) -> list[Row]:
        rows = []
        for (layer, call), tally in costliest_first(self.layers):
            first, times = tally.first, tally.by_kernel
            assert first is not None
            # A layer is known by the kernel that computes, even where its conversions cost more.
            kernel, role = max(times, key=lambda key: (key[1] in ("integer", "float"), times[key]))
            converting = tally.by_role["conversion"] / self.steps
            row = {"layer": layer, "call": call, "op": first.op if first.covers else ""}
            row |= {"kernel": kernel, "role": self._if_known(role), **self.figures(tally)}
            row |= {"conversion_ms": self._if_known(converting), "covers": list(first.covers)}
            rows.append(row | {"reason": tally.uncounted})
        return rows

    def operator_rows(self) -> list[Row]:
        return [
            {"kernel": kernel, "role": self._if_known(role), **self._with_calls(tally)}
            for (kernel, role), tally in costliest_first(self.operators)
        ]

    def shape_rows(self) -> list[Row]:
        return [
            dict(zip(("layer", "call", "kernel", "shapes"), key, strict=True))
            | self._with_calls(own)
            for key, own in costliest_first(self.shapes)
        ]

    def _if_known(self, by_role: Name) -> Name | None:
        return None if "role" in self.not_measured else by_role

    def _with_calls(self, tally: Tally) -> Row:
        count, rest = divmod(tally.count, self.steps)
        calls = tally.count / self.steps if rest else count
        return {"calls": calls, **self.figures(tally), "reason": tally.uncounted}


def costliest_first(tallies: Mapping[Name, Tally]) -> list[tuple[Name, Tally]]:
    return sorted(tallies.items(), key=lambda item: -item[1].total_ms)


def _add_by(
    tallies: dict[Any, Tally], events: Iterable[Event], key: Callable[[Event], Hashable]
) -> None:
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    for name, group in groups.items():
        tallies[name].add_step(group)
