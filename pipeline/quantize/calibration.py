"""Turns a float model into a fake-quantized one, and that into a quantized one."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Data, raw_bytes
from pipeline.data.splits import fixed_share
from pipeline.models.base import Model
from pipeline.models.graph import nodes
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.quantizers import with_weights_folded
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.algorithms.arithmetic import choose_plan
from pipeline.quantize.algorithms.driver import encode, request_for_weights
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.fusion import fuse
from pipeline.quantize.operators import useful_range
from pipeline.quantize.plan import Plan, make_plan
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import Name, Op
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.writers.onnx import require_as_simulated, to_onnx_model
from pipeline.quantize.writers.pt2e import to_pt2e
from pipeline.quantize.writers.simulation import to_changes
from pipeline.runtimes.base import Runtime
from pipeline.runtimes.onnxruntime.support import SUPPORT
from pipeline.tasks.base import Task
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence

_SAMPLES_FOR_THE_TASK = 8


def calibrate(
    model: Model, data: Data, recipe: Recipe, task: Any = "auto", runtime: Runtime | None = None
) -> GraphModel:
    """A fake-quantized graph: float weights, with fixed quantize and dequantize ops."""
    data = fixed_share(data, recipe.calibration_share)
    return cast(GraphModel, Calibrator(fuse(model, data), data, task, runtime).calibrate(recipe))


class Calibrator:
    """Calibrates one `prepared` model on one set of samples, with any number of recipes.

    The recipes share the statistics. A graph becomes a fake-quantized graph, and a deployed model a
    quantized one. The plans suit the kernels of `runtime`, or else of the model's own runtime.
    """

    def __init__(
        self, fused: Model, data: Data, task: Any = "auto", runtime: Runtime | None = None
    ) -> None:
        self.fused, self.data, self.sim = fused, data, simulate(fused)
        self._runtime = runtime or fused.backend
        self.sim.support = self._runtime.support
        few = replace(data, batch_size=min(data.batch_size, _SAMPLES_FOR_THE_TASK))

        def chosen() -> Task:
            evidence = Evidence.for_layers(fused.source_graph() or fused, few)
            fused.unload()
            return choose_task(task, evidence)

        self.statistics = Statistics(self.sim, data, chosen)

    def plan(self, recipe: Recipe) -> Plan:
        return choose_plan(self.statistics, self._aim(recipe))

    def _aim(self, recipe: Recipe) -> Recipe:
        runtime = self._runtime
        if runtime.lowers_graphs:  # a lowered program can use only its runtime's kernels
            recipe = recipe.model_copy(update={"accelerator": None})
        # A file for an accelerator is still scored on this CPU, so its weights must not saturate on
        # x86.
        support = SUPPORT if recipe.accelerator else runtime.support
        self.sim.support = support.for_recipe(recipe.to_mapping())
        return recipe

    def encodings(
        self, plans: Sequence[Plan], algorithms: Sequence[plugins.Reference] = ()
    ) -> list[Encodings]:
        found = [Encodings(self.sim, plan) for plan in plans]
        encode(found, self.statistics, list(map(plugins.as_callable, algorithms)))
        return found

    def changes(self, plans: Sequence[Plan]) -> list[dict[Name, Tensor | Op]]:
        """For each plan, the changes that make `sim` quantize the tensors and layers that it
        names."""
        return list(map(to_changes, self.encodings(plans)))

    def calibrate(self, recipe: Recipe, check: bool = True) -> Model:
        """The model that the recipe gives. `check` compares an ONNX file with its simulation."""
        recipe = self._aim(recipe)
        plan = make_plan(self.sim, recipe)
        if plan.blocks and not isinstance(self.fused, OnnxModel):
            raise InputError(
                "weights in blocks are written only to ONNX. Use +experiment=quantize or "
                "+experiment=llm, or leave weights.block_size unset."
            )
        request_for_weights(Encodings(self.sim, plan), self.statistics)
        plan, before = self.plan(recipe), self.fused.provenance
        (encodings,) = self.encodings([plan], recipe.algorithms)
        made_for = self.sim.support.runtime
        provenance = replace(
            before,
            recipe=recipe.to_mapping(),
            float_layers=plan.float_layers,
            float_arithmetic=plan.float_arithmetic,
            gated=tuple(self._gated(plan)),
            fitted_on=before.fitted_on | set(self.data.digests),
            made_for=None if made_for == SUPPORT.runtime else made_for,
        )
        if isinstance(self.fused, OnnxModel):
            made = to_onnx_model(encodings, self.fused, provenance)
            if check:
                require_as_simulated(made, encodings, self.data)
            return made
        module, rescalings = to_pt2e(encodings)
        provenance = replace(
            provenance,
            precision="fake_quantized",
            quantization_id=fingerprint(module),
            rescalings=(*before.rescalings, *rescalings),
        )
        graph = GraphModel(module, provenance)
        return self.fused.with_graph(convert(graph)) if self.fused.source_graph() else graph

    def _gated(self, plan: Plan) -> Iterator[tuple[str, int, float, float | None]]:
        for tensor, options in plan.activations.items():
            (low, high), tap = useful_range(self.sim, tensor.name), self.sim.taps.get(tensor.name)
            if tap and math.isfinite(low) and options.calibration == "gradient":
                yield *tap.key, low, high if math.isfinite(high) else None


def convert(model: Model) -> GraphModel:
    """Store the weights as integers."""
    if not isinstance(model, GraphModel) or not any(
        map(nodes.is_quantizer_node, model.module.graph.nodes)
    ):
        raise InputError(
            "convert needs a calibrated PT2E graph. Put `calibrate` or `qat` before it."
        )
    if model.provenance.precision == "quantized":
        return model
    unrounded = model.qat_weights() if model.provenance.tuned_weights_id else None
    provenance = replace(model.provenance, precision="quantized")
    return GraphModel(with_weights_folded(model.on("cpu").module), provenance, unrounded)


def fingerprint(module: GraphModule) -> str:
    """A hash of a graph's stored tensors and quantization parameters. Saving renames nodes and
    moves tensors, so they are hashed in the order of the calls that read them."""
    digest = hashlib.sha256()
    for node in module.graph.nodes:
        for stored in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(value := nodes.constant_value(stored), Tensor):
                digest.update(raw_bytes(value))
        if nodes.is_quantize(node):
            digest.update(repr([arg for arg in node.args if not isinstance(arg, Node)]).encode())
    return digest.hexdigest()[:24]
