"""Turns a float model into a fake-quantized one, and that into a quantized one."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

from pipeline.core.errors import InputError
from pipeline.data.batch import Data, raw_bytes
from pipeline.data.splits import fixed_share
from pipeline.models.base import Model
from pipeline.models.graph import nodes
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.operands import operands_of
from pipeline.models.graph.program import call_structure
from pipeline.models.graph.quantizers import with_observers_lowered, with_weights_folded
from pipeline.models.layer_graph import Kind
from pipeline.quantize.corrections import correct_weights
from pipeline.quantize.equalization import equalize
from pipeline.quantize.fusion import fuse
from pipeline.quantize.layer_inputs import LayerInput, read_layer_inputs
from pipeline.quantize.observers import PercentileObserver
from pipeline.quantize.plan import Plan, make_plan
from pipeline.quantize.quantizer import RecipeQuantizer
from pipeline.quantize.recipe import Recipe, Weights
from pipeline.quantize.simulator.build import simulate

_BIAS_LIMIT = 2**20  # steps: far inside int32, and still counted exactly in float32
_WIDE_BIAS_LIMIT = 2**30  # the steps of a 16-bit input are so fine that healthy biases need them


def calibrate(model: Model, data: Data, recipe: Recipe) -> GraphModel:
    """The result holds float weights behind fixed quantize and dequantize ops."""
    data = fixed_share(data, recipe.calibration_share)
    return Calibrator(fuse(model, data), data).calibrate(recipe)


class Calibrator:
    """Calibrates one model on one set of samples, by any number of recipes."""

    def __init__(self, fused: GraphModel, data: Data) -> None:
        self.fused, self.data = fused, data
        self._inputs: dict[str, LayerInput] = {}

    def calibrate(self, recipe: Recipe) -> GraphModel:
        fused, module = self.fused, copy.deepcopy(self.fused.module)
        plan = make_plan(module, recipe)
        if not plan.units:
            raise InputError(
                "there is nothing to quantize: the model has no conv or linear in float32 or half "
                "precision, or the recipe leaves them all float"
            )
        inputs = self._inputs_for(plan)
        rescalings, factors = equalize(module, plan, inputs)
        corrections = {
            unit.node.name: (unit.recipe.weights, inputs[unit.node], factors.get(unit.node))
            for unit in plan.units
            if unit.node in inputs and _is_corrected(unit.recipe.weights)
        }
        plan = make_plan(nodes.tidy(module), recipe) if rescalings else plan
        lowered = with_observers_lowered(self._observed(module, plan))
        by_name = {node.name: node for node in lowered.graph.nodes}
        correct_weights(lowered, {by_name[name]: each for name, each in corrections.items()})
        provenance = replace(
            fused.provenance,
            precision="fake_quantized",
            recipe=recipe.to_mapping(),
            float_layers=plan.float_layers,
            quantization_id=fingerprint(lowered),
            fitted_on=fused.provenance.fitted_on | set(self.data.digests),
            rescalings=(*fused.provenance.rescalings, *rescalings),
        )
        return GraphModel(lowered, provenance)

    def layer_inputs(self, with_products: Collection[str]) -> dict[str, LayerInput]:
        """By the name of each conv's or linear's node. They are read once, and kept."""
        known = self._inputs
        if not known or any(not known[n].with_products for n in with_products if n in known):
            sim = simulate(self.fused)
            names = {op: str(op.writes[0]) for op in sim.products}
            wanted = {op for op, name in names.items() if name in with_products}
            found = read_layer_inputs(sim, self.data, names, wanted)
            self._inputs = {names[op]: record for op, record in found.items()}
        return self._inputs

    def _inputs_for(self, plan: Plan) -> dict[Node, LayerInput]:
        recipes = {unit.node: unit.recipe for unit in plan.units}
        if not any(r.activations.equalize or _is_corrected(r.weights) for r in recipes.values()):
            return {}
        known = self.layer_inputs(
            {node.name for node, own in recipes.items() if own.weights.rounding == "compensated"}
        )
        found = {node: known.get(node.name) for node in recipes}
        return {node: record for node, record in found.items() if record and record.high.ndim}

    def _observed(self, module: GraphModule, plan: Plan) -> GraphModule:
        shields = _shield_batch_norms(module)
        prepared = prepare_pt2e(module, RecipeQuantizer(plan))
        for shield in [node for node in prepared.graph.nodes if node.name in shields]:
            shield.replace_all_uses_with(shield.all_input_nodes[0])
            prepared.graph.erase_node(shield)
        prepared.recompile()
        _observe(prepared, self.fused, self.data)
        _make_room_for_biases(prepared)
        return prepared


def _is_corrected(options: Weights) -> bool:
    return options.bias_correction or options.rounding == "compensated"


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
    twin = model.qat_weights() if model.provenance.tuned_weights_id else None
    provenance = replace(model.provenance, precision="quantized")
    return GraphModel(with_weights_folded(model.on("cpu").module), provenance, twin)


def fingerprint(module: GraphModule) -> str:
    """Identifies a graph's stored tensors and quantization parameters."""
    digest = hashlib.blake2b(digest_size=12)
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(value := nodes.constant_value(node), Tensor):
            digest.update(raw_bytes(value))
        elif nodes.is_quantize(node):
            digest.update(repr(node.args[1:]).encode())
    return digest.hexdigest()


def _shield_batch_norms(module: GraphModule) -> set[str]:
    """Hide the BatchNorms that cannot be folded behind a no-op, and return those nodes' names.

    `prepare_pt2e` folds every BatchNorm after a conv, even where the conv has other readers.
    """
    shields = set()
    for node in list(module.graph.nodes):
        if nodes.op_kind(node) is Kind.BATCH_NORM:
            with module.graph.inserting_before(node):
                shield = module.graph.call_function(torch.ops.aten.alias.default, node.args[:1])
            shield.meta["val"] = node.all_input_nodes[0].meta["val"]
            node.update_arg(0, shield)
            shields.add(shield.name)
    return shields


def _observe(prepared: GraphModule, fused: GraphModel, data: Data) -> None:
    def run_all() -> None:
        with torch.no_grad():
            for batch in data.tracked("calibrating"):
                args, kwargs = call_structure(prepared, fused.flat_inputs(batch))
                prepared.forward(*args, **kwargs)

    run_all()
    two_pass = [module for module in prepared.modules() if isinstance(module, PercentileObserver)]
    for observer in two_pass:
        observer.start_second_pass()
    if two_pass:
        run_all()


def _make_room_for_biases(prepared: GraphModule) -> None:
    """A near-dead channel gets so small a scale that its bias would not fit in int32. Widen it.

    Behind a 16-bit input the file holds a float bias, which onnxruntime rounds as it loads.
    """
    for node in prepared.graph.nodes:
        given = operands_of(node)
        if not (given and given.bias and given.weight.op == given.input.op == "call_module"):
            continue
        of_input = nodes.attribute(node, str(given.input.target))
        of_weight = nodes.attribute(node, str(given.weight.target))
        is_rounded = given.bias.op == "call_module"
        stored = given.bias.all_input_nodes[0] if is_rounded else given.bias
        bias = nodes.constant_value(stored).detach().abs()
        limit = _BIAS_LIMIT if is_rounded else _WIDE_BIAS_LIMIT
        least_max = bias / (of_input.calculate_qparams()[0] * limit) * of_weight.quant_max
        least_max = least_max if of_weight.max_val.ndim else least_max.max()
        of_weight.max_val.copy_(torch.maximum(of_weight.max_val, least_max))
