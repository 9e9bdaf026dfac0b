"""Quantization-aware training: fine-tunes the weights and the ranges of a calibrated model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.quantizers import with_observers_lowered
from pipeline.quantize.calibration import calibrate, fingerprint
from pipeline.quantize.learning import RATE, Learner
from pipeline.quantize.losses import choose_loss
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.training import minimise
from pipeline.runtimes.base import Runtime

_BATCHES_SCORED = 4
_CHECKS = 4
_EPSILON = 1e-16  # Adam's default would swamp the gradients of a small error


def calibrated_start(
    model: Model,
    data: Data,
    recipe: Recipe,
    recipe_is_own: bool,
    task: Any = "auto",
    runtime: Runtime | None = None,
) -> GraphModel:
    """The calibrated model to start from. One that is calibrated already keeps its quantizers,
    unless the stage sets a different recipe."""
    if model.provenance.precision == "float":
        return calibrate(model, data, recipe, task, runtime)
    if not isinstance(model, GraphModel) or model.provenance.precision != "fake_quantized":
        raise InputError("qat needs a float model or a fake-quantized PT2E graph")
    if recipe_is_own and not _is_recipe_of(model, recipe):
        return calibrate(float_model(model), data, recipe, task, runtime)
    return model.on("cpu")


def float_model(model: GraphModel) -> GraphModel:
    found = model.qat_weights()
    assert found is not None
    return found


def _is_recipe_of(model: Model, recipe: Recipe) -> bool:
    stored = model.provenance.recipe
    return bool(stored) and Recipe.model_validate(stored).to_mapping() == recipe.to_mapping()


def fine_tune(
    start: GraphModel,
    data: Data,
    *,
    steps: int,
    lr: float | None = None,
    loss: plugins.Reference = "auto",
    task: Any = "auto",
    check: Callable[[int, GraphModel], None] | None = None,
) -> tuple[GraphModel, dict[str, Any]]:
    """The final state and a summary. `check` is called with that state and a few earlier ones."""
    learner = Learner(with_observers_lowered(start.module), lr)
    marks, last = {math.ceil(steps * (n + 1) / _CHECKS) for n in range(_CHECKS)}, start

    def forward(batch: Batch) -> Any:
        flat = learner.run(*start.flat_inputs(batch), enable_io_processing=False)
        return learner.graph.process_outputs(flat)

    @torch.no_grad()
    def run(model: GraphModel, batch: Batch) -> Any:
        args, kwargs = model.bind(batch)
        return model.module.forward(*args, **kwargs)

    teach = partial(run, float_model(start))
    name, loss_of = choose_loss(loss, start, data, teach, task)

    @torch.no_grad()
    def score(model: GraphModel) -> float:
        batches = itertools.islice(data, _BATCHES_SCORED)
        return float(torch.stack([loss_of(run(model, batch), batch) for batch in batches]).mean())

    def after(step: int) -> None:
        nonlocal last
        if step == steps or (check and step in marks):
            identity = fingerprint(module := learner.state())
            provenance = replace(
                start.provenance,
                quantization_id=identity,
                tuned_weights_id=identity,
                fitted_on=start.provenance.fitted_on | set(data.digests),
            )
            last = GraphModel(module, provenance)
            if check:
                check(step, last)

    summary = {"loss": name, "steps": steps, "lr": lr, "loss_before": score(start)}
    if steps and not lr:
        batch = data.first()
        with torch.enable_grad():
            learner.limit_units(loss_of(forward(batch), batch))
    minimise(forward, learner.parameters(), loss_of, data, steps, RATE, after, _EPSILON)
    return last, summary | {"loss_after": score(last)}
