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

Loss = Callable[[Any, Batch], Tensor]


def choose_loss(
    loss: plugins.Reference, data: Data, teacher: Callable[[Batch], Any] | None = None
) -> tuple[str, Loss]:
    """The loss and its name. Its target is the labels or, without any, the teacher's output."""
    if loss == "auto":
        labels = data.first().labels
        loss = (
            "distill"
            if labels is None
            else "mse"
            if labels.is_floating_point()
            else "cross_entropy"
        )
    built_in = _BUILT_IN.get(loss) if isinstance(loss, str) else None
    name = str(loss) if built_in else plugins.name_of(loss)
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


def _cross_entropy(output: Any, labels: Tensor) -> Tensor:
    logits = _first_output(output)
    if logits.ndim > 1 and logits.shape[1] == 1 and logits.numel() == labels.numel():
        raise InputError(
            "the model gives one value per sample, not class scores. Set `loss`, such as "
            "torch.nn.BCEWithLogitsLoss for one logit, or mse."
        )
    if labels.is_floating_point() and labels.shape == logits.shape:
        return functional.cross_entropy(logits, labels)
    if labels.shape == (len(labels), 1) and logits.ndim == 2:
        labels = labels[:, 0]
    if labels.shape != logits.shape[:1] + logits.shape[2:]:
        if labels.shape != logits.shape[:-1]:
            raise InputError(
                f"labels of shape {list(labels.shape)} do not fit an output of shape "
                f"{list(logits.shape)}. Set `loss`."
            )
        logits = logits.movedim(-1, 1)
    if int(labels.max()) >= logits.shape[1]:
        raise InputError(
            f"a label is {int(labels.max())}, but the model has {logits.shape[1]} classes"
        )
    return functional.cross_entropy(logits, labels.long().clamp_min(-1), ignore_index=-1)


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


_BUILT_IN: dict[str, Callable[[Any, Any], Tensor]] = {
    "cross_entropy": _cross_entropy,
    "mse": _squared_error,
    "distill": _squared_error,
}
