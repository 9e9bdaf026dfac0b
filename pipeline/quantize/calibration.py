"""Turns a float model into a fake-quantized one, and that into a quantized one."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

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
from pipeline.quantize.algorithms.driver import encode
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.fusion import fuse
from pipeline.quantize.plan import Plan, make_plan
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import Name, Op
from pipeline.quantize.statistics import Statistics
from pipeline.quantize.writers.pt2e import to_pt2e
from pipeline.quantize.writers.simulation import to_changes


def calibrate(model: Model, data: Data, recipe: Recipe) -> GraphModel:
    """The result holds float weights behind fixed quantize and dequantize ops."""
    data = fixed_share(data, recipe.calibration_share)
    return Calibrator(fuse(model, data), data).calibrate(recipe)


class Calibrator:
    """Calibrates one model on one set of samples by any number of recipes, which share the
    statistics. A float ONNX model has all but `calibrate`."""

    def __init__(self, fused: Model, data: Data) -> None:
        self.fused, self.data, self.sim = fused, data, simulate(fused)
        self._statistics = Statistics(self.sim, data)

    def plan(self, recipe: Recipe) -> Plan:
        return make_plan(self.sim, recipe)

    def encodings(
        self, plans: Sequence[Plan], algorithms: Sequence[plugins.Reference] = ()
    ) -> list[Encodings]:
        found = [Encodings(self.sim, plan) for plan in plans]
        encode(found, self._statistics, list(map(plugins.as_callable, algorithms)))
        return found

    def changes(self, plans: Sequence[Plan]) -> list[dict[Name, Tensor | Op]]:
        """What makes `sim` round the tensors and layers that each plan names."""
        return list(map(to_changes, self.encodings(plans)))

    def calibrate(self, recipe: Recipe) -> GraphModel:
        plan, before = self.plan(recipe), self.fused.provenance
        module, rescalings = to_pt2e(*self.encodings([plan], recipe.algorithms))
        provenance = replace(
            before,
            precision="fake_quantized",
            recipe=recipe.to_mapping(),
            float_layers=plan.float_layers,
            quantization_id=fingerprint(module),
            fitted_on=before.fitted_on | set(self.data.digests),
            rescalings=(*before.rescalings, *rescalings),
        )
        return GraphModel(module, provenance)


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
    """Identifies a graph's stored tensors and quantization parameters. Saving renames nodes and
    moves the stored tensors, so it goes by the calls that read them."""
    digest = hashlib.sha256()
    for node in module.graph.nodes:
        for stored in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(value := nodes.constant_value(stored), Tensor):
                digest.update(raw_bytes(value))
        if nodes.is_quantize(node):
            digest.update(repr([arg for arg in node.args if not isinstance(arg, Node)]).encode())
    return digest.hexdigest()[:24]
