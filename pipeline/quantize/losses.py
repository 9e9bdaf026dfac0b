"""The loss that training and QAT minimise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.nested import flatten
from pipeline.tasks.base import NoTask, Task
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence

Loss = Callable[[Any, Batch], Tensor]


def choose_loss(
    loss: plugins.Reference,
    model: Model,
    data: Data,
    teacher: Callable[[Batch], Any] | None = None,
    task: Any = "auto",
) -> tuple[str, Loss]:
    """The loss's name and function. With a teacher, `auto` distils, since labels would pull the
    model away from the float one."""
    needs_labels = loss in ("cross_entropy", "task") or teacher is None
    is_tasks = loss in ("auto", "task") and needs_labels and not data.labelled
    if is_tasks and not (own := choose_task(task, Evidence.of(model, data))).needs_labels:
        return own.name, lambda it, batch: own.batch_loss(flatten(it), batch)
    if needs_labels and not data.labelled:
        raise InputError(
            "this training needs labels, and the data has none. Set the data's `label`."
        )
    if loss in ("auto", "distill", "task", "cross_entropy"):
        option = "classification" if loss == "cross_entropy" else task
        evidence = Evidence.of(model, data)
        floats = [path for path, it in evidence.outputs.items() if it.is_floating_point()]
        if not floats:
            raise InputError(
                "the model gives only integers, which have no gradient. Make it return float "
                "scores."
            )
        if evidence.batch.labels is not None and evidence.path not in floats:
            evidence = replace(evidence, asked=floats[0])
        own = choose_task(option, evidence)
        if loss == "distill" or not (needs_labels and own.has_loss):
            if teacher is None or needs_labels:
                raise InputError(f"the task '{own.name}' gives no loss to train with. Set `loss`.")
            return "distill", lambda output, batch: _distilled(own, output, teacher(batch), batch)
        if not isinstance(own, NoTask):
            return own.loss_name or own.name, lambda it, batch: own.batch_loss(flatten(it), batch)
        labels = own.evidence.batch.labels
        is_number = labels is not None and labels.is_floating_point()
        return choose_loss("mse" if is_number else "cross_entropy", model, data, teacher)
    name = "mse" if loss == "mse" else plugins.name_of(loss)
    function = _squared_error if loss == "mse" else plugins.as_callable(loss)

    def of_batch(output: Any, batch: Batch) -> Tensor:
        target: Any
        if batch.labels is not None:
            target = _fitted(batch.labels, output)
        elif data.source.has_annotated_labels:
            target = batch.annotations
        else:
            assert teacher is not None
            target = teacher(batch)
        value = function(output, target)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError(f"the loss '{name}' must return a tensor with one value")
        return value

    return name, of_batch


def _distilled(task: Task, output: Any, target: Any, batch: Batch) -> Tensor:
    expected = flatten(target)
    one, other = (task.ranked_outputs(it, expected, batch) for it in (flatten(output), expected))
    return torch.stack([functional.mse_loss(one[path], other[path]) for path in task.counted]).sum()


def _fitted(labels: Tensor, output: Any) -> Tensor:
    """Gives the labels the output's shape and type, if they have as many values.

    With (N,) labels and an (N, 1) output, torch's losses would broadcast to N×N, and only warn.
    """
    if (
        isinstance(output, Tensor)
        and output.is_floating_point()
        and labels.numel() == output.numel()
    ):
        return labels.reshape(output.shape).to(output.dtype)
    return labels


def _first_output(output: Any) -> Tensor:
    return next(tensor for tensor in flatten(output).values() if tensor.is_floating_point())


def _squared_error(output: Any, target: Any) -> Tensor:
    if isinstance(target, Tensor):
        predicted = _first_output(output)
        if predicted.numel() != target.numel():
            raise InputError(
                f"labels of shape {list(target.shape)} do not fit an output of shape "
                f"{list(predicted.shape)}. Class labels must be integers; or set `loss`."
            )
        return functional.mse_loss(predicted, target.reshape(predicted.shape).to(predicted.dtype))
    pairs = zip(flatten(output).values(), flatten(target).values(), strict=True)
    return torch.stack([functional.mse_loss(a, b) for a, b in pairs if a.is_floating_point()]).sum()
