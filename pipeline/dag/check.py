"""Turns a composed config into an experiment, or refuses it with every fault at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.analysis.placement.target import Target
from pipeline.core import configs, redaction
from pipeline.core.configs.limits import require_few_stages
from pipeline.core.errors import InputError, did_you_mean
from pipeline.dag.graph import (
    Draft,
    edge_problems,
    running_order,
    with_implied_models,
    with_implied_targets,
    without_idle_makers,
    without_orphans,
)
from pipeline.dag.profiler_choice import ProfilerChoice, choose_profiler
from pipeline.dag.settings import Settings
from pipeline.models.runtime_names import require_runnable
from pipeline.quantize.recipe import Recipe
from pipeline.report.store.names import folder_name
from pipeline.report.writing.writer import Interpolation
from pipeline.stages.base import Groups, Stage
from pipeline.stages.registry import stage_class
from pipeline.tasks.options import given_limits

_NAMED_GROUPS: dict[str, type[configs.Options]] = {"recipe": Recipe, "target": Target}
_PROBLEMS_SHOWN = 30

References = Mapping[redaction.Place, str]  # interpolations that must be stored unresolved


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    stages: dict[str, Stage]  # in running order
    needs: dict[str, list[str]]
    config: dict[str, Any]  # complete, so it reruns without the user's config folders
    profiler: ProfilerChoice | None = None
    stored_config: dict[str, Any] = field(default_factory=dict)  # with `references` unresolved


class ConfigError(InputError):
    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        count = f"{len(self.problems)} problems" if len(self.problems) > 1 else "a problem"
        shown = self.problems[:_PROBLEMS_SHOWN] + ["..."] * (len(self.problems) > _PROBLEMS_SHOWN)
        super().__init__("\n  ".join([f"the config has {count}:", *shown]))


def check(
    config: Mapping[str, Any], folders: Sequence[Path] = (), references: References | None = None
) -> Experiment:
    redaction.remember_settings(config)
    _require_stages(config, folders)
    problems = _masked_values(config)
    settings = None
    with _collecting(problems):
        settings = configs.parse(Settings, dict(config), "")
    groups = _read_groups(config, folders, problems)
    written = without_orphans({str(key): options for key, options in config["stages"].items()})
    drafts: dict[str, Draft] = {}
    stages: dict[str, Stage] = {}
    faults: dict[str, list[str]] = {stage_id: [] for stage_id in written}
    for stage_id, own in faults.items():
        with _collecting(own, "stages: the id "):
            folder_name(stage_id)
        with _collecting(own):
            drafts[stage_id] = _with_groups(stage_id, _draft(stage_id, written), groups, own)
    as_written = with_implied_targets(with_implied_models(drafts), written)
    drafts, stand_ins = without_idle_makers(as_written)
    for stage_id, draft in (as_written | drafts).items():
        with _collecting(faults[stage_id]):
            stages[stage_id] = _parse(stage_id, _with_task(draft, settings), written[stage_id])
    for recipe in (dict(stage).get("recipe") for stage in stages.values()):
        if settings and isinstance(recipe, Recipe):
            with _collecting(problems):
                require_runnable(settings.runtime["name"], recipe.to_mapping())
    problems += [problem for own in faults.values() for problem in own]
    problems += edge_problems(drafts, written)
    with _collecting(problems):
        profiler = choose_profiler(config.get("profiler"))
        if profiler is not None:
            profiler.require_stages(written, stages)
    if problems or settings is None:
        raise ConfigError(problems)
    if settings.limits and (held := stand_ins.get(settings.limits.model or "")):
        limits = settings.limits.model_copy(update={"model": held})
        settings = settings.model_copy(update={"limits": limits})
    needs = {stage_id: draft.needs for stage_id, draft in drafts.items()}
    ordered = {stage_id: stages[stage_id] for stage_id in running_order(needs)}
    standalone = _standalone(config, groups, written, stages)
    stored = _unresolved(standalone, config, references or {})
    return Experiment(settings, ordered, needs, standalone, profiler, stored)


def _masked_values(config: Mapping[str, Any]) -> list[str]:
    values = (*redaction.secrets_in(config), *redaction.leaves(config))
    keys = (".".join(map(str, place)) for place, value in values if value == redaction.MASK)
    return [
        f"{key}: holds {redaction.MASK} in place of a secret, which a report does not store. Give "
        f"it again, best from the environment: '{key}=${{oc.env:NAME}}'"
        for key in keys
    ]


def _unresolved(saved: Any, given: Any, references: References, place: redaction.Place = ()) -> Any:
    """Puts the interpolations back, except in a recipe or a target that was written out in full."""
    if place in references and saved == given:
        return Interpolation(references[place])
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        given = {str(key): item for key, item in given.items()}
        return {
            key: _unresolved(item, given.get(str(key)), references, (*place, str(key)))
            for key, item in saved.items()
        }
    if isinstance(saved, list) and saved == given:
        return [_unresolved(it, it, references, (*place, str(n))) for n, it in enumerate(saved)]
    return saved


def _require_stages(config: Mapping[str, Any], folders: Sequence[Path]) -> None:
    if isinstance(config.get("experiment"), Mapping):
        raise InputError("the experiment's file needs the line `# @package _global_` at its top")
    if not config.get("stages"):
        names = ", ".join(configs.group_options("experiment", folders))
        raise InputError(f"there are no stages to run. Add +experiment=NAME, one of: {names}.")
    if not isinstance(config["stages"], Mapping):
        raise ConfigError(["stages: should be a mapping from each id to its stage"])
    require_few_stages(config["stages"])


@contextmanager
def _collecting(problems: list[str], prefix: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems += [prefix + line for line in str(error).splitlines()]


def _read_groups(config: Mapping[str, Any], folders: Sequence[Path], problems: list[str]) -> Groups:
    entries: dict[str, Mapping[str, Any]] = {
        g: config[g] if isinstance(config.get(g), Mapping) else {} for g in ("model", "data")
    }
    for group, schema in _NAMED_GROUPS.items():
        # A faulty entry is reported once, and the stages are checked against the default.
        default = Settings.model_fields[group].default
        entry = config.get(group, default)
        with _collecting(problems, f"{group}: "):
            entry = configs.read_entry(group, entry, folders) if isinstance(entry, str) else entry
        with _collecting(problems):
            if isinstance(entry, Mapping):
                configs.parse(schema, entry, group)
                entries[group] = entry
        if group not in entries:
            entries[group] = configs.read_entry(group, default)
    return Groups(entries, folders)


def _draft(stage_id: str, written: Mapping[str, Any]) -> Draft:
    options, where = written[stage_id], f"stages.{stage_id}"
    if not isinstance(options, Mapping):
        raise InputError(f"{where}: should be a mapping. To drop it, use ~{where}")
    if "kind" not in options:  # most often an override of a misspelt id
        whole = (key for key, it in written.items() if isinstance(it, Mapping) and "kind" in it)
        hint = did_you_mean(stage_id, whole)
        raise InputError(f"{where}.kind: is required. Is the id misspelt? {hint}")
    try:
        return Draft(stage_class(options["kind"]), options)
    except InputError as error:
        raise InputError(f"{where}.kind: {error}") from None


def _parse(stage_id: str, draft: Draft, written: Mapping[str, Any]) -> Stage:
    try:
        return configs.parse(draft.stage_class, draft.options, f"stages.{stage_id}")
    except InputError as error:
        lines = (_as_written(line, stage_id, draft, written) for line in str(error).splitlines())
        raise InputError("\n".join(lines)) from None


def _with_groups(stage_id: str, draft: Draft, groups: Groups, problems: list[str]) -> Draft:
    """Merges in the groups' entries. With an interpolation, one override would drop the rest."""
    options = dict(draft.options)
    if _takes_source_group(draft.stage_class, options):
        own = {
            key: value
            for key, value in options.items()
            if value is not None or key not in ("path", "factory")
        }
        options = configs.merged(groups.entries[str(draft.stage_class.source_group)], own)
    for group in draft.stage_class.group_options:
        own_entry, options[group] = options.get(group), groups.entries[group]
        with _collecting(problems, f"stages.{stage_id}.{group}: "):
            options[group] = groups.option(group, own_entry)
    return Draft(draft.stage_class, options)


def _with_task(draft: Draft, settings: Settings | None) -> Draft:
    """A stage that has a `task` takes the run's, and the run's `metrics` before its own."""
    fields, options = draft.stage_class.model_fields, dict(draft.options)
    if settings and "show_samples" in fields:
        options.setdefault("show_samples", settings.show_samples)
    if settings and "task" in fields:
        options.setdefault("task", settings.task)
        is_scoring = "metrics" in fields and not hasattr(draft.stage_class, "has_layer_metrics")
        if is_scoring and settings.limits:
            limited = [limit.name for limit in settings.limits.each()]
            options["task"] = given_limits(options["task"], limited)
        if is_scoring and isinstance(own := options.get("metrics", []), list):
            options["metrics"] = [*(it for it in settings.metrics if it not in own), *own]
    return Draft(draft.stage_class, options)


def _takes_source_group(stage: type[Stage], options: Mapping[str, Any]) -> bool:
    factory = options.get("factory")
    only_arguments = isinstance(factory, Mapping) and "_target_" not in factory
    return (
        bool(stage.source_group)
        and options.get("path") is None
        and (factory is None or only_arguments)
    )


def _as_written(problem: str, stage_id: str, draft: Draft, written: Mapping[str, Any]) -> str:
    """Reports a fault in a group's entry once, under the key that the user typed."""
    rest = problem.removeprefix(f"stages.{stage_id}")
    option = rest.split(":")[0].removeprefix(".").split(".")[0]
    if _takes_source_group(draft.stage_class, written) and option not in written:
        return f"{draft.stage_class.source_group}{rest}"
    return problem


def _standalone(
    config: Mapping[str, Any],
    groups: Groups,
    written: Mapping[str, Any],
    stages: Mapping[str, Stage],
) -> dict[str, Any]:
    """The config, with any recipe or target from the user's folders written out in full."""

    def inlined(group: str, entry: Any) -> Any:
        if not isinstance(entry, str) or (
            entry in configs.group_options(group)
            and configs.read_entry(group, entry) == groups.option(group, entry)
        ):
            return entry
        # In full, since a mapping merges over the group's entry where a name replaces it.
        parsed = _NAMED_GROUPS[group].model_validate(groups.option(group, entry))
        return parsed.to_mapping() if isinstance(parsed, Recipe) else parsed.model_dump()

    saved = {
        stage_id: {
            key: inlined(key, value) if key in stages[stage_id].group_options else value
            for key, value in options.items()
        }
        for stage_id, options in written.items()
    }
    return {**config, **{group: groups.entries[group] for group in _NAMED_GROUPS}, "stages": saved}
