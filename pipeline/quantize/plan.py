"""Decides which operations and tensors of a fused graph a recipe quantizes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch.fx import GraphModule, Node

from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.graph import nodes
from pipeline.models.graph.operands import GRID_KEEPING, operands_of
from pipeline.models.layer_graph import ACTIVATIONS, Kind
from pipeline.models.layer_ids import layer_id_of
from pipeline.quantize.recipe import Activations, LayerRecipe, Recipe


@dataclass
class Unit:
    """A quantized conv, linear or add. `result` is its output after any fused activation."""

    node: Node
    inputs: list[Node]
    result: Node
    recipe: LayerRecipe

    @property
    def quantizes_output(self) -> bool:
        # A linear has an integer kernel with float output, and rounding that output as well
        # costs transformers about 10 dB. It is rounded only where its reader needs integers.
        operands = operands_of(self.node)
        return operands is None or not operands.is_linear


@dataclass
class Plan:
    units: list[Unit] = field(default_factory=list)
    # Each quantized tensor that has a quantizer of its own, and how that one is set up.
    grids: dict[Node, Activations] = field(default_factory=dict)
    # Each grid-keeping op on the way to a quantized layer, and the tensor whose grid it keeps.
    carriers: dict[Node, Node] = field(default_factory=dict)
    float_layers: dict[str, list[int]] = field(default_factory=dict)


def make_plan(module: GraphModule, recipe: Recipe) -> Plan:
    plan = Plan()
    constants = nodes.constant_nodes(module.graph)
    data = nodes.data_nodes(module.graph, module.graph.find_nodes(op="placeholder"))
    origins: dict[Node, Node] = {}  # tensors that are on a grid, and where that grid starts
    layers: dict[str, None] = {}
    for node in module.graph.nodes:
        layer_id = layer_id_of(node)
        if layer_id is None or node not in data:
            continue
        layers.update(dict.fromkeys(layer_id.covers))
        layer_recipe = recipe.for_layer(layer_id.covers)
        if layer_recipe.is_float:
            calls = plan.float_layers.setdefault(layer_id.key.layer, [])
            calls[:] = sorted({*calls, layer_id.key.call})
            continue
        first, kind = node.all_input_nodes[0], nodes.op_kind(node)
        given = operands_of(node)
        if given and _is_float32(node) and constants >= {given.weight, given.bias or given.weight}:
            inputs = [given.input]
        elif kind is Kind.ADD and _adds_to_a_quantized_tensor(node, data, origins):
            inputs = node.all_input_nodes
        else:
            if nodes.op_name(node) in GRID_KEEPING and first in origins and _is_float32(node):
                origins[node] = origins[first]
            continue
        unit = Unit(node, inputs, _result_of(node), layer_recipe)
        plan.units.append(unit)
        if unit.quantizes_output:
            origins[unit.result] = unit.result
    _refuse_idle_overrides(recipe, list(layers))
    _choose_grids(plan, origins)
    return plan


def _choose_grids(plan: Plan, origins: dict[Node, Node]) -> None:
    """A tensor has one quantizer. Of the layers that touch it, the widest decides its options,
    then the one that the latest override names, then the one that writes it."""
    claims: dict[Node, list[tuple[int, int, bool, LayerRecipe]]] = defaultdict(list)
    for unit in plan.units:
        rank = (int(unit.recipe.activations.bits), unit.recipe.last_override)
        for tensor in unit.inputs:
            origin = origins.get(tensor, tensor)
            claims[origin].append((*rank, False, unit.recipe))
            while tensor is not origin:
                plan.carriers[tensor] = origin
                tensor = tensor.all_input_nodes[0]
    for unit in plan.units:
        if unit.quantizes_output or unit.result in claims:
            rank = (int(unit.recipe.activations.bits), unit.recipe.last_override)
            claims[unit.result].append((*rank, True, unit.recipe))
    for tensor, rivals in claims.items():
        plan.grids[tensor] = max(rivals, key=lambda claim: claim[:3])[3].activations


def _adds_to_a_quantized_tensor(node: Node, data: set[Node], origins: dict[Node, Node]) -> bool:
    """Residual adds of convs are quantized. Those of transformers, and masks, stay float."""
    terms = node.args[:2]
    if not all(isinstance(term, Node) and term in data and _is_float32(term) for term in terms):
        return False
    return bool(node.kwargs.get("alpha", 1) == 1) and any(term in origins for term in terms)


def _result_of(node: Node) -> Node:
    users = nodes.readers(node)
    return users[0] if len(users) == 1 and nodes.op_kind(users[0]) in ACTIVATIONS else node


def _is_float32(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) is torch.float32


def _refuse_idle_overrides(recipe: Recipe, layers: list[str]) -> None:
    for override in recipe.overrides:
        if not override.matches(layers):
            inside = f"{override.match}.*"
            if override.model_copy(update={"match": inside}).matches(layers):
                hint = f"For the layers inside that module, use '{override.match}[.:]*'."
            else:
                hint = did_you_mean(override.match, layers)
            raise InputError(f"the recipe's override '{override.match}' matches no layer. {hint}")
