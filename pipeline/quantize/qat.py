"""Quantization-aware training: the weights learn, and the calibrated ranges stay fixed."""

from __future__ import annotations

import copy
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.graph import nodes
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import call_structure
from pipeline.models.graph.quantizers import with_observers_lowered
from pipeline.quantize.calibration import calibrate, fingerprint
from pipeline.quantize.losses import choose_loss
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.training import minimise

_BATCHES_SCORED = 4


def calibrated_start(model: Model, data: Data, recipe: Recipe, recipe_is_own: bool) -> GraphModel:
    """A calibrated model keeps its quantizers, unless this stage has another recipe of its own."""
    if model.provenance.precision == "float":
        return calibrate(model, data, recipe)
    if not isinstance(model, GraphModel) or model.provenance.precision != "fake_quantized":
        raise InputError("qat needs a float model or a fake-quantized PT2E graph")
    if recipe_is_own and not _is_recipe_of(model, recipe):
        return calibrate(_float_model(model), data, recipe)
    return model.on("cpu")


def _float_model(model: GraphModel) -> GraphModel:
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
    lr: float,
    loss: plugins.Reference,
    task: Any = "auto",
) -> tuple[GraphModel, dict[str, Any]]:
    """The fine-tuned model, and a summary of the run."""
    tuned = copy.deepcopy(with_observers_lowered(start.module))
    trainable = _differentiable(tuned)

    def forward(batch: Batch, module: GraphModule = trainable) -> Any:
        args, kwargs = call_structure(module, start.flat_inputs(batch))
        return module.forward(*args, **kwargs)

    @torch.no_grad()
    def teach(batch: Batch) -> Any:
        return forward(batch, _float_model(start).module)

    name, loss_of = choose_loss(loss, start, data, teach, task)

    @torch.no_grad()
    def score() -> float:
        batches = itertools.islice(data, _BATCHES_SCORED)
        return float(torch.stack([loss_of(forward(batch), batch) for batch in batches]).mean())

    before = score()
    minimise(forward, trainable.parameters(), loss_of, data, steps, lr)
    summary = {"loss": name, "steps": steps, "lr": lr, "loss_before": before, "loss_after": score()}
    provenance = start.provenance
    if steps:
        identity = fingerprint(tuned)
        fitted_on = provenance.fitted_on | set(data.digests)
        provenance = replace(
            provenance, quantization_id=identity, tuned_weights_id=identity, fitted_on=fitted_on
        )
    return GraphModel(tuned, provenance), summary


def _differentiable(module: GraphModule) -> GraphModule:
    """The same parameters, in a graph whose quantizers let gradients straight through."""
    graph = copy.deepcopy(module.graph)
    for node in [node for node in graph.nodes if nodes.is_quantize(node)]:
        given = nodes.arguments(node)
        rounded, limits = given["input"], (given["quant_min"], given["quant_max"])
        with graph.inserting_before(node):
            if given["dtype"] is torch.int32:
                pass  # a bias, whose rounding is too fine to matter
            elif "axis" in given:
                zero_points = graph.call_method("int", (given["zero_points"],))
                per_channel = rounded, given["scales"], zero_points, given["axis"], *limits
                rounded = graph.call_function(torch.fake_quantize_per_channel_affine, per_channel)
            else:
                per_tensor = rounded, given["scale"], given["zero_point"], *limits
                rounded = graph.call_function(torch.fake_quantize_per_tensor_affine, per_tensor)
        for dequantize in list(node.users):
            dequantize.replace_all_uses_with(rounded)
            graph.erase_node(dequantize)
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        node.target, node.args = nodes.differentiable_copy, node.args[:2]
    return GraphModule(module.requires_grad_(True), graph)
