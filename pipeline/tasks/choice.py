"""Turns the option `task` into a task that is set up for one model and its data."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.tasks.base import NoTask, Task
from pipeline.tasks.evidence import Evidence, UnclearError
from pipeline.tasks.options import TASKS


def choose_task(option: Any, evidence: Evidence) -> Task:
    option = {"name": option} if option == "auto" else option
    is_auto = isinstance(option, Mapping) and option.get("name") == "auto"
    task = _guessed(evidence, option.get("otherwise")) if is_auto else _named(option)
    task.name = task.name or type(task).__name__
    task.evidence, task.paths = evidence, task.paths or (evidence.path,)
    task.set_up(evidence)
    return task


def settings_of(option: Any) -> dict[str, Any] | None:
    """The settings given with a built-in task's name. Reports keep them, as they change figures."""
    is_named = (
        isinstance(option, Mapping) and option.get("name") in TASKS and "_target_" not in option
    )
    return {key: option[key] for key in sorted(option) if key != "name"} if is_named else None


def _guessed(evidence: Evidence, otherwise: str | None) -> Task:
    """The first task in `TASKS` whose `guess` recognises the model and its data."""
    try:
        for path in TASKS.values():
            if why := (kind := plugins.locate(path)).guess(evidence):
                return _because(kind(), why)
    except UnclearError as doubt:
        way_out = "" if "task=" in str(doubt) else ". If you know the task, name it with task=..."
        return _because(NoTask(), f"{doubt}{way_out}")
    if otherwise:
        return _because(_named(otherwise), "a limit or a goal names its metric")
    shape = ["samples", *map(str, evidence.output.shape[1:])]
    return _because(
        NoTask(),
        f"nothing says what an output of shape [{', '.join(shape)}] means. Set `task`, such as "
        "task=classification",
    )


def _because(task: Task, why: str) -> Task:
    task.why = why
    return task


def _named(option: Any) -> Task:
    if isinstance(option, Mapping) and "_target_" not in option:
        settings = dict(option)
        option = {"_target_": TASKS[settings.pop("name")], **settings}
    task = TASKS.get(option, option) if isinstance(option, str) else option
    task = copy.copy(task) if isinstance(task, Task) else plugins.build(task)
    if not isinstance(task, Task):
        raise InputError(f"`task` must name a pipeline.Task, not a {type(task).__name__}")
    return task
