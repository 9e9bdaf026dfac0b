"""The training loop, and training of a float model with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pipeline.core import plugins, progress
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.eager.plain import copy_of
from pipeline.quantize.losses import Loss, choose_loss

_LEFTOVER_SHARE = 0.1


def train(
    model: Model, data: Data, *, epochs: int, lr: float, loss: plugins.Reference, task: Any = "auto"
) -> tuple[EagerModel, dict[str, Any]]:
    """A trained copy, and a summary of the run."""
    if not isinstance(model, EagerModel) or model.provenance.precision != "float":
        raise InputError("only a float nn.Module can be trained. For a quantized one, use `qat`.")
    fitted_on = model.provenance.fitted_on | set(data.digests)
    module = copy_of(model.on("cpu").module).train()
    trained = EagerModel(module, replace(model.provenance, fitted_on=fitted_on))
    name, loss_of = choose_loss(loss, model, data, task=task)

    def forward(batch: Batch) -> Any:
        args, kwargs = trained.bind(batch)
        return module(*args, **kwargs)

    least = _least_batch(data)
    steps = epochs * sum(len(batch) >= least for batch in data.batches)
    losses = minimise(forward, module.parameters(), loss_of, data, steps, lr)
    module.eval()
    last_epoch = losses[-steps // epochs :]
    return trained, {"loss": name, "steps": steps, "final_loss": sum(last_epoch) / len(last_epoch)}


def minimise(
    forward: Callable[[Batch], Any],
    parameters: Iterable[nn.Parameter],
    loss_of: Loss,
    data: Data,
    steps: int,
    lr: float,
    after_step: Callable[[int], None] = lambda _: None,
    eps: float = 1e-8,
) -> list[float]:
    """Adam with cosine decay over shuffled passes of the data. Returns each step's loss."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable:
        raise InputError("the model has no parameters that require gradients")
    is_real = all(parameter.is_floating_point() for parameter in trainable)
    optimizer = torch.optim.Adam(trainable, lr=lr, eps=eps, fused=is_real)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    losses = []
    with torch.enable_grad():
        for batch in progress.track(itertools.islice(_endless(data), steps), "training", steps):
            loss = loss_of(forward(batch), batch)
            losses.append(loss.item())
            if not math.isfinite(losses[-1]):
                raise InputError(
                    f"the loss became {losses[-1]} at step {len(losses)}. "
                    "Set a lower `lr`, or look for NaN in the data."
                )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            after_step(len(losses))
    optimizer.zero_grad()
    return losses


def _endless(data: Data) -> Iterator[Batch]:
    least = _least_batch(data)
    while True:
        yield from (batch for batch in data.shuffled() if len(batch) >= least)


def _least_batch(data: Data) -> int:
    """The smallest batch to train on. BatchNorm cannot train on a single sample, so such batches
    are skipped, unless they are a large part of the data."""
    leftovers = sum(len(batch) == 1 for batch in data.batches)
    return 2 if leftovers <= _LEFTOVER_SHARE * data.samples or 1 == leftovers < data.samples else 1
