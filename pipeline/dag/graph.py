"""Completes and checks the edges between stages, and puts the stages in order."""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import did_you_mean
from pipeline.stages.analyses import Analysis
from pipeline.stages.base import Product, Stage
from pipeline.stages.data_source import LoadData
from pipeline.stages.making import ByRecipe, Calibrate, Convert, ExportOnnx, Fuse, Quantize, Train
from pipeline.stages.model_source import LoadModel
from pipeline.stages.registry import KINDS

_FOR_ONNX_FILES = ". For an ONNX file, use +experiment=quantize or +experiment=ptq_vs_float"
_FOR_TORCH = (Train, Fuse, Convert, ExportOnnx)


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

    def reading(self, stand_ins: Mapping[str, str]) -> Draft:
        options = dict(self.options)
        for option in {option for option, target in self.edges() if target in stand_ins}:
            if isinstance(value := self.options[option], list):
                options[option] = list(
                    dict.fromkeys(stand_ins.get(it, it) for it in map(str, value))
                )
            else:
                options[option] = stand_ins[value]
        return Draft(self.stage_class, options)

    @property
    def needs(self) -> list[str]:
        idle = self.stage_class.idle_edges(self.options)
        return list(dict.fromkeys(target for option, target in self.edges() if option not in idle))


def without_orphans(written: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out a stage marked `optional` when a stage that it names has been dropped.

    This applies only to built-in analyses, since a user's analysis may have such an option itself.
    """
    kept = {}
    for stage_id, options in written.items():
        stage = KINDS.get(str(options.get("kind"))) if isinstance(options, Mapping) else None
        if stage and issubclass(stage, Analysis) and isinstance(options.get("optional"), bool):
            if options["optional"] and any(
                need not in written for need in Draft(stage, options).needs
            ):
                continue
            options = {key: value for key, value in options.items() if key != "optional"}
        kept[stage_id] = options
    return kept


def without_idle_makers(drafts: Mapping[str, Draft]) -> tuple[dict[str, Draft], dict[str, str]]:
    """Leaves out the stages that have nothing to make, and the data that only they read. This lets
    an experiment for torch models take an ONNX file. Also returns the stage that replaces each."""
    kept, stand_ins = dict(drafts), dict[str, str]()
    for _, stage_id in itertools.product(drafts, drafts):  # they may be listed in any order
        if stage_id not in kept:
            continue
        kind, options = kept[stage_id].stage_class, kept[stage_id].options
        given = str(options.get("model"))
        source = kept.get(given := stand_ins.get(given, given))
        if source is None or given == stage_id:
            continue
        is_onnx = source.stage_class.product(source.options) == Product.DEPLOYED
        entry = source.options.get("train") or options.get("epochs")
        if is_onnx and kind is Calibrate:
            kept[stage_id] = Draft(Quantize, {**options, "kind": "quantize"})
        elif kind in _FOR_TORCH and (is_onnx or (options.get("optional") is True and not entry)):
            del kept[stage_id]
            stand_ins = {key: given if it == stage_id else it for key, it in stand_ins.items()}
            stand_ins[stage_id] = given
    read = {target for draft in kept.values() for _, target in draft.edges()}
    unread = {str(drafts[it].options.get("data")) for it in stand_ins} - read
    return {key: it.reading(stand_ins) for key, it in kept.items() if key not in unread}, stand_ins


def with_implied_models(drafts: Mapping[str, Draft]) -> dict[str, Draft]:
    """Sets `model` on a stage that loads images, text or random input and names no model.

    It is the first model that runs on the data. A factory's model is preferred to a file, since it
    says more about its input.
    """
    users: dict[str, list[str]] = defaultdict(list)
    for draft in drafts.values():
        edges = [(draft.stage_class.takes[option], target) for option, target in draft.edges()]
        models = [target for takes, target in edges if takes != Product.DATA]
        for data_id in (target for takes, target in edges if takes == Product.DATA):
            users[data_id] += models[:1]
    completed = dict(drafts)
    for stage_id, draft in drafts.items():
        if draft.stage_class is LoadData and LoadData.lacks_a_model(draft.options):
            makers = (it for user in users[stage_id] for it in _makers(user, drafts))
            origins = [it for it in makers if drafts[it].stage_class is LoadModel]
            origins.sort(key=lambda origin: drafts[origin].options.get("factory") is None)
            if origins:
                completed[stage_id] = Draft(LoadData, {**draft.options, "model": origins[0]})
    return completed


def with_implied_targets(
    drafts: Mapping[str, Draft], written: Mapping[str, Any]
) -> dict[str, Draft]:
    """A stage with no `target` gets that of the first `deploy_device` stage to read its model."""
    completed = dict(drafts)
    for draft in (it for it in drafts.values() if it.options.get("kind") == "deploy_device"):
        for stage_id in (it for _, model in draft.edges() for it in _makers(model, drafts)):
            kind, options = drafts[stage_id].stage_class, completed[stage_id].options
            is_free = issubclass(kind, ByRecipe) and not written[stage_id].get("target")
            if is_free and options["target"].get("example"):
                completed[stage_id] = Draft(kind, {**options, "target": draft.options["target"]})
    return completed


def _makers(stage_id: str, drafts: Mapping[str, Draft]) -> Iterator[str]:
    """The stages that led to a model, from the last one back to its `load_model`."""
    for _ in drafts:  # bounded, since cycles are reported only later
        if stage_id in drafts:
            yield stage_id
            stage_id = str(drafts[stage_id].options.get("model"))


def edge_problems(drafts: Mapping[str, Draft], ids: Collection[str]) -> Iterator[str]:
    """Finds bad edges and cycles. `ids` includes stages too faulty to have a draft."""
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
                    hint = _FOR_ONNX_FILES * (found == Product.DEPLOYED and option == "model")
                    yield f"{where}: needs {wanted}, but '{target}' gives {found}{hint}"
    yield from _cycles({stage_id: draft.needs for stage_id, draft in drafts.items()})


def running_order(needs: Mapping[str, list[str]]) -> list[str]:
    """The order in the config, except that each stage comes after the stages that it needs."""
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
            yield f"stages: these need each other in a cycle: {' -> '.join(cycle)}"
            needs = {
                stage_id: targets for stage_id, targets in needs.items() if stage_id not in cycle
            }
        else:
            return
