"""The two reports of a comparison, and what they have in common."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.report.decisions.readings import Readings, model_to_ship, readings_of
from pipeline.report.diff.changes import Tolerances
from pipeline.report.diff.settings import JUDGING_KEYS, config_changes, environment_changes
from pipeline.report.store import files as store
from pipeline.report.store import origins
from pipeline.report.store.files import Report


class Side:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.config = store.read_config(report.folder)
        self.readings = readings_of(report)
        self.shipped = model_to_ship(report)

    def of(self, model: str) -> Readings:
        return self.readings.get(model) or Readings()

    @cached_property
    def models(self) -> list[str]:
        """Those that were measured, layer by layer at least."""
        rows = self.report.rows("featuremap_similarity", "outputs")
        return list(dict.fromkeys([*self.readings, *(row["model"] for row in rows)]))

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
        """Old ids to new ones. `compare` names a model after its file, which may well change."""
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

    def is_chosen(self, model: str) -> bool:
        """`model` is an id of the old report, as it is below."""
        return self.chosen in (model, self.now(model))

    def is_main(self, model: str) -> bool:
        return self.is_chosen(model) if self.chosen else model == self.old.shipped

    def other_samples(self, old_stage: str, new_stage: str) -> str | None:
        one = origins.samples_of(self.old.report, self.old.config, old_stage)
        return one.difference(origins.samples_of(self.new.report, self.new.config, new_stage))

    def other_reference(self, old: str | None, new: str | None) -> str | None:
        is_same = old is None or new is None or self.now(old) == new
        return None if is_same else f"another reference: {old} against {new}"

    @cached_property
    def other_machine(self) -> str | None:
        return origins.machine_of(self.old.report).difference(origins.machine_of(self.new.report))

    def may_differ(self, model: str, stage: str, is_reference: bool) -> bool | None:
        """Whether a model that a stage timed may be another now. None: nothing shows it, nor rules
        it out. A reference is taken to be float, so that the recipe plays no part in it."""
        old, new = self.old, self.new
        if old.config is None or new.config is None:
            return None
        keys = [change.key for change in config_changes(old.config, new.config)]
        own_keys = (f"stages.{model}.", f"stages.{stage}.")
        if any(
            k.startswith(own_keys) if is_reference else not k.startswith(JUDGING_KEYS) for k in keys
        ):
            return True
        changes = environment_changes(old.report.manifest, new.report.manifest)
        if any(change.key.startswith("packages.") for change in changes):
            return True
        if old.of(model).size_bytes != new.of(self.now(model)).size_bytes:
            return True
        one, two = _sources(old.report, model), _sources(new.report, self.now(model))
        if one and two and all(entry.get("sha256") for entry in (*one, *two)):
            if [it["sha256"] for it in one] == [it["sha256"] for it in two]:
                return False
            return None if [*map(_code, one)] == [*map(_code, two)] else True
        return (
            None if [it.get("factory") for it in one] == [it.get("factory") for it in two] else True
        )


def _code(entry: dict[str, Any]) -> Any:
    """What makes a model, without its weights where they can be told apart: they cost no time."""
    if not entry.get("factory"):
        return entry["sha256"]
    files = entry.get("files") or {}
    return entry["factory"], {sha256 for name, sha256 in files.items() if name.endswith(".py")}


def _sources(report: Report, model: str) -> list[dict[str, Any]]:
    """The input that the model is, or else all that it may have been made from."""
    inputs = origins.model_inputs(report)
    return [inputs[model]] if model in inputs else list(inputs.values())
