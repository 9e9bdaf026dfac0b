"""Checks the edges between stages, and puts the stages in order."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import did_you_mean
from pipeline.stages.base import Product, Stage

_FOR_ONNX_FILES = ". To analyse ONNX files, use +experiment=compare 'models=[a.onnx,b.onnx]'"


@dataclass(frozen=True)
class Draft:
    """A stage whose kind is known. Its options may still be wrong."""

    stage_class: type[Stage]
    options: Mapping[str, Any]

    def edges(self) -> Iterator[tuple[str, str]]:
        """Each option that names a stage, with that stage's id."""
        for option in self.stage_class.takes:
            value = self.options.get(option)
            for target in value if isinstance(value, list) else [value]:
                if isinstance(target, str):
                    yield option, target

    @property
    def needs(self) -> list[str]:
        idle = self.stage_class.idle_edges(self.options)
        return list(dict.fromkeys(target for option, target in self.edges() if option not in idle))


def edge_problems(drafts: Mapping[str, Draft], ids: Collection[str]) -> Iterator[str]:
    """`ids` also holds the stages that have no draft, whose own faults are reported already."""
    for stage_id, draft in drafts.items():
        for option, target in draft.edges():
            where = f"stages.{stage_id}.{option}"
            if target not in ids:
                others = (other for other in ids if other != stage_id)
                yield f"{where}: no stage '{target}'. {did_you_mean(target, others)}"
            elif target in drafts:
                wanted = draft.stage_class.takes[option]
                found = drafts[target].stage_class.product(drafts[target].options)
                if not wanted & found:
                    hint = _FOR_ONNX_FILES if found == Product.ONNX and option == "model" else ""
                    yield f"{where}: needs {wanted}, but '{target}' gives {found}{hint}"
    yield from _cycles({stage_id: draft.needs for stage_id, draft in drafts.items()})


def running_order(needs: Mapping[str, list[str]]) -> list[str]:
    """As listed, except that a stage waits for those that it needs."""
    ids = list(needs)
    positions = {stage_id: position for position, stage_id in enumerate(ids)}
    sorter = graphlib.TopologicalSorter(needs)
    sorter.prepare()
    ready: list[int] = []
    order: list[str] = []
    while sorter.is_active():
        for stage_id in sorter.get_ready():
            heapq.heappush(ready, positions[stage_id])
        order.append(ids[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order


def _cycles(needs: dict[str, list[str]]) -> Iterator[str]:
    while True:
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1]
            yield f"stages: a cycle: {' -> '.join(cycle)}"
            needs = {
                stage_id: targets for stage_id, targets in needs.items() if stage_id not in cycle
            }
        else:
            return
