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
    task = _guessed(evidence) if option == "auto" else _named(option)
    task.name = task.name or type(task).__name__
    task.evidence, task.paths = evidence, task.paths or (evidence.path,)
    task.set_up(evidence)
    return task


def _guessed(evidence: Evidence) -> Task:
    """The first in `TASKS` that has a reason."""
    task: Task = NoTask()
    try:
        for path in TASKS.values():
            if why := (kind := plugins.locate(path)).guess(evidence):
                task = kind()
                break
    except UnclearError as doubt:
        why = str(doubt)
    task.why = why or "nothing says what the outputs mean"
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
