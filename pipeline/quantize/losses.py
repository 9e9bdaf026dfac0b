"""The loss that training and QAT minimise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.nested import flatten
from pipeline.tasks.choice import choose_task
from pipeline.tasks.classification import Classification

Loss = Callable[[Any, Batch], Tensor]


def choose_loss(
    loss: plugins.Reference,
    data: Data,
    teacher: Callable[[Batch], Any] | None = None,
    task: Any = "auto",
) -> tuple[str, Loss]:
    """The loss and its name. Its target is the labels or, without any, the teacher's output."""
    labels = data.first().labels
    if loss == "auto" and labels is None:
        loss = "distill"
    elif loss == "auto" and task in ("auto", "none"):
        loss = "mse" if labels is not None and labels.is_floating_point() else "cross_entropy"
    built_in: Callable[[Any, Any], Tensor] | None = None
    if loss in ("auto", "cross_entropy"):
        own = choose_task(task if loss == "auto" else "classification")
        name = "cross_entropy" if isinstance(own, Classification) else own.name
        built_in = lambda output, labels: own.loss(_first_output(output), labels)  # noqa: E731
    elif loss in ("mse", "distill"):
        name, built_in = str(loss), _squared_error
    else:
        name = plugins.name_of(loss)
    function = built_in or plugins.as_callable(loss)
    uses_labels = data.labelled and loss != "distill"
    if not uses_labels and (teacher is None or loss == "cross_entropy"):
        raise InputError(
            "this training needs labels, and the data has none. Set the data's `label`."
        )

    def of_batch(output: Any, batch: Batch) -> Tensor:
        if batch.labels is not None and uses_labels:
            target = batch.labels if built_in else _fitted(batch.labels, output)
        else:
            assert teacher is not None
            target = teacher(batch)
        value = function(output, target)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise InputError(f"the loss '{name}' must return a tensor with one value")
        return value

    return name, of_batch


def _fitted(labels: Tensor, output: Any) -> Tensor:
    """Labels with one value for each of the output's take its shape and type.

    Given (N,) labels and an (N, 1) output, torch's losses would broadcast to N×N, and only warn.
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
