"""Reads onnxruntime's profile: for each run, the time that each node took."""

from __future__ import annotations

import json
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, RunNode

_NODE_SUFFIX = "_kernel_time"


@dataclass
class NodeEvent:
    raw: dict[str, Any]  # the Chrome trace event, with its times in microseconds
    node: RunNode | None  # None for a part of the graph that a provider has compiled
    self_us: float  # without the nodes of its subgraphs

    @property
    def args(self) -> dict[str, Any]:
        return dict(self.raw["args"])

    def shapes(self, side: str) -> list[list[int]]:
        """Of its `input`s or `output`s. Weights that the kernel has packed are left out."""
        typed = self.raw["args"].get(f"{side}_type_shape", [])
        return [shape for each in typed for shape in each.values()]


@dataclass
class ProfiledRun:
    total_us: float
    nodes: list[NodeEvent] = field(default_factory=list)  # in the order that they started
    raw: list[dict[str, Any]] = field(default_factory=list)  # all of its trace events


def read_profile(graph: RunGraph, runs: int) -> list[ProfiledRun]:
    """End the profiling of a session that has run that many times."""
    text = Path(graph.session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    # An event is written when it ends, so of two that start together the later holds the other.
    events = json.loads(text)[::-1]
    events.sort(key=lambda event: (event["ts"], -event["dur"]))
    whole = [event for event in events if event["name"] == "model_run"]
    if len(whole) < runs:
        raise InputError(
            f"onnxruntime's profiler ran out of room after {len(whole)} of {runs} runs. "
            "Profile fewer steps."
        )
    found, starts = [ProfiledRun(event["dur"]) for event in whole], [event["ts"] for event in whole]
    for event in events:
        if (number := bisect_right(starts, event["ts"]) - 1) >= 0:
            found[number].raw.append(event)
            if event["cat"] == "Node" and event["name"].endswith(_NODE_SUFFIX):
                node = graph.by_name.get(event["name"].removesuffix(_NODE_SUFFIX))
                found[number].nodes.append(NodeEvent(event, node, event["dur"]))
            event["name"] = graph.tags.untagged(event["name"])
    for run in found:
        _subtract_subgraphs(run.nodes)
    return found


def _subtract_subgraphs(events: list[NodeEvent]) -> None:
    open_on_thread: dict[int, list[NodeEvent]] = {}
    for event in events:
        outer = open_on_thread.setdefault(event.raw["tid"], [])
        while outer and outer[-1].raw["ts"] + outer[-1].raw["dur"] <= event.raw["ts"]:
            outer.pop()
        if outer:
            outer[-1].self_us = max(outer[-1].self_us - event.raw["dur"], 0)
        outer.append(event)
