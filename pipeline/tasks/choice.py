"""Turns the option `task` into a task."""

from __future__ import annotations

from typing import Any

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.tasks.base import Task
from pipeline.tasks.classification import Classification
from pipeline.tasks.options import TASKS


def choose_task(option: Any) -> Task:
    """`auto` is classification, which gives no figures for an output that cannot be classes."""
    if option == "auto":
        return Classification(is_guessed=True)
    task = TASKS.get(option, option) if isinstance(option, str) else option
    task = task if isinstance(task, Task) else plugins.build(task)
    if not isinstance(task, Task):
        raise InputError(f"`task` must name a pipeline.Task, not a {type(task).__name__}")
    task.name = task.name or type(task).__name__
    return task
