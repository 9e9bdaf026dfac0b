"""Merges the steps of every repeat into tables, a Chrome trace, and stacks for flame graphs."""

from __future__ import annotations

import gzip
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pipeline.core.errors import InputError
from pipeline.core.results import Row
from pipeline.profiling.ops.events import Event, Role, Window

_CONTROL_SIGMAS = 3


@dataclass
class Tally:
    """The sums of a group of events over all steps. A step without such an event counts as zero."""

    first: Event | None = None
    count: int = 0
    total_ms: float = 0.0
    squares: float = 0.0  # the sum of each step's squared time
    uncounted: str | None = None  # why some of their FLOPs are unknown
    amounts: dict[str, float] = field(default_factory=dict)
    by_kernel: dict[tuple[str, Role], float] = field(default_factory=lambda: defaultdict(float))

    def add_step(self, events: Sequence[Event]) -> None:
        milliseconds = math.fsum(event.self_ms for event in events)
        self.total_ms += milliseconds
        self.squares += milliseconds**2
        self.count += len(events)
        for event in events:
            self.first, self.uncounted = self.first or event, self.uncounted or event.uncounted
            self.by_kernel[event.kernel, event.role] += event.self_ms
            for name in ("host_ms", "allocated_bytes", "flops"):
                if (amount := getattr(event, name)) is not None:
                    self.amounts[name] = self.amounts.get(name, 0) + amount

    def role_ms(self, role: Role) -> float:
        return sum(ms for (_, own), ms in self.by_kernel.items() if own == role)

    def figures(self, steps: int) -> Row:
        """The means for one step, except for `total_ms`. The spread is None with only one step."""
        mean, std = self.total_ms / steps, None
        if steps > 1:
            std = math.sqrt(max(self.squares - steps * mean**2, 0.0) / (steps - 1))
        means = {name: total / steps for name, total in self.amounts.items()}
        if self.uncounted:  # an incomplete sum would be a wrong figure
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
    """Keeps sums instead of events, so a loop of any length takes the same memory."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.steps = self.repeats = 0
        self.whole = Tally()
        self.layers: dict[tuple[str, int], Tally] = defaultdict(Tally)
        self.operators: dict[tuple[str, Role], Tally] = defaultdict(Tally)
        self.shapes: dict[tuple[str, int, str, str | None], Tally] = defaultdict(Tally)
        self.stacks: dict[tuple[str, tuple[str, ...], str], float] = defaultdict(float)  # in ms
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
                self.stacks[event.layer, event.stack, event.kernel] += event.self_ms

    def share(self, milliseconds: float) -> float | None:
        """The share of the total time of all steps."""
        return milliseconds / self.whole.total_ms if self.whole.total_ms else None

    def figures(self, tally: Tally) -> Row:
        return {"self_ms": None, "share": self.share(tally.total_ms)} | tally.figures(self.steps)

    def role_shares(self) -> dict[Role, float | None]:
        return {it: self._if_known(self.share(self.whole.role_ms(it))) for it in get_args(Role)}

    def layer_rows(self) -> list[Row]:
        rows = []
        for (layer, call), tally in costliest_first(self.layers):
            first, times = tally.first, tally.by_kernel
            assert first is not None
            # A layer's main kernel is the one that computes, even if its conversions cost more.
            kernel, role = max(times, key=lambda key: (key[1] in ("integer", "float"), times[key]))
            converting = self._if_known(tally.role_ms("conversion") / self.steps)
            row = {"layer": layer, "call": call, "op": first.op if first.covers else ""}
            row |= {"kernel": kernel, "role": self._if_known(role), **self.figures(tally)}
            row |= {"conversion_ms": converting, "covers": list(first.covers)}
            rows.append(row | {"reason": tally.uncounted})
        return rows

    def operator_rows(self) -> list[Row]:
        rows = self._rows(self.operators, "kernel", "role")
        return [row | {"role": self._if_known(row["role"])} for row in rows]

    def shape_rows(self) -> list[Row]:
        return self._rows(self.shapes, "layer", "call", "kernel", "shapes")

    def write_stacks(self, path: Path, by_python_call: bool = False) -> None:
        """Write stacks in the folded format. Each line has the parts of the layer's name (or the
        Python calls), then the kernel, then the microseconds of all steps."""
        totals: dict[str, float] = defaultdict(float)
        for (layer, stack, kernel), ms in self.stacks.items():
            frames = stack or [layer] if by_python_call else re.findall(r"[^.:]+|:[^.:]+", layer)
            totals[";".join(re.sub(r"[;\s]+", " ", name) for name in (*frames, kernel))] += ms
        lines = [f"{stack} {us}\n" for stack, ms in totals.items() if (us := round(ms * 1000))]
        _write(path, "".join(lines).encode())

    def _if_known(self, by_role: Any) -> Any:
        return None if "role" in self.not_measured else by_role

    def _rows(self, tallies: Mapping[Any, Tally], *columns: str) -> list[Row]:
        rows = []
        for key, tally in costliest_first(tallies):
            count, rest = divmod(tally.count, self.steps)
            calls = {"calls": tally.count / self.steps if rest else count}
            row = dict(zip(columns, key, strict=True)) | calls | self.figures(tally)
            rows.append(row | {"reason": tally.uncounted})
        return rows


def costliest_first(tallies: Mapping[Any, Tally]) -> list[tuple[Any, Tally]]:
    return sorted(tallies.items(), key=lambda item: -item[1].total_ms)


def trace_suffix(compressed: bool) -> str:
    return ".trace.json.gz" if compressed else ".trace.json"


def write_trace(path: Path, traces: Sequence[dict[str, Any]]) -> None:
    """Merge traces that share a clock into one file, compressed if the path ends in `.gz`."""
    events = [event for trace in traces for event in trace["traceEvents"]]
    content = json.dumps(traces[0] | {"traceEvents": events}).encode()
    _write(path, gzip.compress(content, compresslevel=6) if path.suffix == ".gz" else content)


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _add_by(
    tallies: dict[Any, Tally], events: Iterable[Event], key: Callable[[Event], Hashable]
) -> None:
    groups = defaultdict(list)
    for event in events:
        groups[key(event)].append(event)
    for name, group in groups.items():
        tallies[name].add_step(group)
