"""The two reports of a comparison, and what they have in common."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.core.results import Measurement
from pipeline.report.decisions.figures import Figures, figures_of, model_to_ship
from pipeline.report.diff.changes import Tolerances
from pipeline.report.diff.rules import Circumstances, other_conditions
from pipeline.report.diff.settings import JUDGING_KEYS, config_changes, environment_changes
from pipeline.report.store import origins
from pipeline.report.store.files import read_config
from pipeline.report.store.migration import migrate_config
from pipeline.report.store.report import Report


class Side:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.config = read_config(report.folder)
        self.shipped = model_to_ship(report)
        self.figures = figures_of(report)
        self.layers: dict[str, dict[str, list[Measurement]]] = {}  # by model, and then by stage
        for stage, result in report.results.items():
            for it in (it for it in result.measurements if it.layer is not None):
                self.layers.setdefault(it.model, defaultdict(list))[stage].append(it)
        measured = (
            it.model for it in self.figures if it.stage != it.model or it.about == "quality"
        )
        self.models = list(dict.fromkeys([*measured, *self.layers]))

    def of(self, model: str | None, about: str) -> list[Figures]:
        own = (it for it in self.figures if (it.model, it.about) == (model, about))
        if about == "quality":  # a reference may have no figure, and its task still counts
            return list(own)
        return [it for it in own if it.main and not (it.simulated and about == "speed")]

    def tensor_bytes(self, model: str) -> float | None:
        return next((it.value("size_bytes") for it in self.of(model, "size")), None)

    def runtime_of(self, model: str) -> str | None:
        """The runtime that the model was timed on or, without a timing, the config's runtime."""
        named = (it.conditions.get("runtime") for it in self.figures if it.model == model)
        entry = self.config and migrate_config(self.config)["runtime"]
        return next(filter(None, named), entry.get("name") if isinstance(entry, dict) else entry)

    def has_stage(self, stage: str) -> bool:
        return stage in self.report.manifest.kinds or stage in self.models


@dataclass
class Sides:
    old: Side
    new: Side
    tolerances: Tolerances
    chosen: str | None = None  # the one model whose figures count, by either of its ids

    @cached_property
    def renamed(self) -> dict[str, str]:
        """Maps old model ids to new ones. `compare` names models after files, which may change."""
        old, new = self.old, self.new
        gone = [model for model in old.models if not new.has_stage(model)]
        came = [model for model in new.models if not old.has_stage(model)]
        kinds = {
            *map(old.report.manifest.kinds.get, gone),
            *map(new.report.manifest.kinds.get, came),
        }
        if len(gone) == len(came) and kinds == {"load_model"}:
            return dict(zip(gone, came, strict=True))
        is_replaced = old.shipped in gone and new.shipped in came
        return {str(old.shipped): str(new.shipped)} if is_replaced else {}

    @property
    def ships_another(self) -> bool:
        old, new = self.old.shipped, self.new.shipped
        return bool(old and new and self.now(old) != new)

    def now(self, model: str) -> str:
        return self.renamed.get(model, model)

    def counts(self, model: str | None) -> bool:
        """Whether the model is one to compare. It may be given by its old or its new id."""
        return self.chosen is None or self.now(self.chosen) == self.now(model or "")

    def is_main(self, model: str) -> bool:
        return self.counts(model) if self.chosen else model == self.old.shipped

    def other_samples(self, old_stage: str, new_stage: str) -> str | None:
        one = origins.samples_of(self.old.report, self.old.config, old_stage)
        return one.difference(origins.samples_of(self.new.report, self.new.config, new_stage))

    def other_reference(self, old: str | None, new: str | None) -> str | None:
        is_same = old is None or new is None or self.now(old) == new
        return None if is_same else f"different reference: {old} against {new}"

    def other_runtime(self, model: str) -> str | None:
        """Says so if the runtimes differ. Then only quality and file size can be compared."""
        old, new = self.old.runtime_of(model), self.new.runtime_of(self.now(model))
        return f"different runtime: {old} against {new}" if old and new and old != new else None

    def circumstances(self, old: Figures | None, new: Figures | None) -> Circumstances:
        if old is None or new is None:
            return Circumstances(self.tolerances)
        obstacle = other_conditions(old, new)
        against = self.other_reference(old.reference, new.reference)
        if old.about in ("quality", "other"):
            obstacle = self.other_samples(old.stage, new.stage) or obstacle
        if old.about != "speed":
            both = (self.old, old), (self.new, new)
            has_layers = all(it.stage in side.layers.get(it.model, ()) for side, it in both)
            return Circumstances(self.tolerances, obstacle, against, has_layers=has_layers)
        machines = origins.machine_of(self.old.report), origins.machine_of(self.new.report)
        obstacle = obstacle or machines[0].difference(machines[1])
        before, after = _reference_time(self.old, old), _reference_time(self.new, new)
        ratio = after / before if before and after and not against else None
        own = self._may_differ(old.model, old.stage, is_reference=False)
        theirs = self._may_differ(old.reference or "", old.stage, is_reference=True)
        return Circumstances(self.tolerances, obstacle, against, own, ratio, theirs)

    def _may_differ(self, model: str, stage: str, is_reference: bool) -> bool | None:
        """Whether a timed model may have changed. None means that the reports do not say.

        A reference is assumed to be float, so that the recipe does not affect it.
        """
        old, new = self.old, self.new
        if old.config is None or new.config is None:
            return None
        own = f"stages.{model}.", f"stages.{stage}."
        keys = [it.key for it in config_changes(old.config, new.config)]
        if any(
            it.startswith(own) if is_reference else not it.startswith(JUDGING_KEYS) for it in keys
        ):
            return True
        software = environment_changes(old.report.manifest, new.report.manifest)
        is_resized = old.tensor_bytes(model) != new.tensor_bytes(self.now(model))
        if is_resized or any(it.key.startswith("packages.") for it in software):
            return True
        one, two = _sources(old.report, model), _sources(new.report, self.now(model))
        pairs = (origins.comparable(*it) for it in zip(one, two, strict=False))
        if not (one and two and all(entry.get("sha256") for pair in pairs for entry in pair)):
            if [it.get("factory") for it in one] != [it.get("factory") for it in two]:
                return True
            return False if _files(one) and _files(one) == _files(two) else None
        if [it["sha256"] for it in one] == [it["sha256"] for it in two]:
            return False
        return [*map(_code, one)] != [*map(_code, two)] or None


def _reference_time(side: Side, own: Figures) -> float | None:
    theirs = side.of(own.reference, "speed") if own.value("speedup") else []
    beside = (it for it in theirs if (it.stage, it.where) == (own.stage, own.where))
    return next((it.value("median_ms") for it in beside), None)


def _code(entry: dict[str, Any]) -> Any:
    """Identifies a model's code, without its weights if possible. They do not affect its time."""
    if not entry.get("factory"):
        return entry["sha256"]
    files = entry.get("files") or {}
    return entry["factory"], {sha256 for name, sha256 in files.items() if name.endswith(".py")}


def _files(entries: list[dict[str, Any]]) -> list[list[str]] | None:
    """The hashes of each entry's files, if all are known."""
    each = [list((it.get("files") or {}).values()) for it in entries]
    return [*map(sorted, each)] if all(it and all(it) for it in each) else None


def _sources(report: Report, model: str) -> list[dict[str, Any]]:
    """The model's own entry in `inputs`, or else those of all models that it may come from."""
    inputs = origins.model_inputs(report)
    return [inputs[model]] if model in inputs else list(inputs.values())
