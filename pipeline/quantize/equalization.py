"""Scales the channels that a layer reads, and its weights the other way. The result is the same,
but no channel sets the quantizer's range for all."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.models.graph import nodes
from pipeline.models.graph.operands import Operands, operands_of
from pipeline.models.graph.weights import weight_names
from pipeline.models.layer_graph import Kind
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.rescaling import Rescaling, Slot, pack, spread
from pipeline.quantize.layer_inputs import LayerInput
from pipeline.quantize.plan import Plan, Unit
from pipeline.quantize.simulator.products import Product

# A channel that was quiet in calibration may not stay so, and must not be scaled up without end.
_QUIETEST_CHANNEL = 1 / 8
_LIGHTEST_WEIGHTS = 1 / 1024


def channel_factors(
    peaks: Tensor, readers: Sequence[tuple[Product, Tensor]], strength: float
) -> Tensor:
    """What to multiply each channel by. A strength of 1 gives all channels one peak; 0.5 shares
    the unevenness between them and the readers' weights, as SmoothQuant does (Xiao et al., 2023).
    """
    loads = torch.stack([_load_by_channel(*reader) for reader in readers]).amax(0)
    peaks, loads = _relative(peaks, _QUIETEST_CHANNEL), _relative(loads, _LIGHTEST_WEIGHTS)
    return loads ** (1 - strength) / peaks**strength


def _load_by_channel(product: Product, weight: Tensor) -> Tensor:
    """How much of their outputs' ranges the weights of each input channel use."""
    matrix = product.matrix(weight).float()
    shares = (matrix / matrix.abs().amax(2, keepdim=True)).nan_to_num(0).square().mean(1)
    return shares.reshape(-1, torch.Size(product.kernel).numel()).mean(1).sqrt()


def _relative(values: Tensor, floor: float) -> Tensor:
    live = values[values > 0]
    if not len(live):
        return torch.ones_like(values)
    return torch.where(values > 0, values / live.median(), 1.0).clamp_min(floor)


def equalize(
    module: GraphModule, plan: Plan, inputs: Mapping[Node, LayerInput]
) -> tuple[list[Rescaling], dict[Node, Tensor]]:
    """Edits a fused graph. Also gives the factors by which each layer's input has changed."""
    if not any(unit.recipe.activations.equalize for unit in plan.units):
        return [], {}
    return _Equalizer(module, plan, inputs).run()


class _Equalizer:
    def __init__(self, module: GraphModule, plan: Plan, inputs: Mapping[Node, LayerInput]) -> None:
        self._module, self._plan, self._inputs = module, plan, inputs
        self._results = {unit.result: unit for unit in plan.units}
        names = weight_names(module)
        self._names = {
            (reader, role): names[tensor, reader]
            for reader in inputs
            for role in ("weight", "bias")
            if (tensor := getattr(_operands(reader), role), reader) in names
        }
        self._uses = Counter(self._names.values())
        # Taken before any edit, so that a layer's factors do not depend on its neighbours'.
        self._weights = {n: nodes.constant_value(_operands(n).weight).detach() for n in inputs}

    def run(self) -> tuple[list[Rescaling], dict[Node, Tensor]]:
        by_tensor: dict[Node, list[Unit]] = defaultdict(list)
        for unit in self._plan.units:
            if unit.node in self._inputs:
                by_tensor[self._plan.carriers.get(unit.inputs[0], unit.inputs[0])].append(unit)
        done, factors = [], {}
        for tensor, units in by_tensor.items():
            strength = max(unit.recipe.activations.equalize for unit in units)
            readers = [unit.node for unit in units]
            if strength and (rescaling := self._equalize(tensor, readers, strength)):
                done.append(rescaling)
                factors.update(dict.fromkeys(readers, rescaling.factors))
        return done, factors

    def _equalize(self, tensor: Node, readers: list[Node], strength: float) -> Rescaling | None:
        products = [self._inputs[reader].product for reader in readers]
        axis, writer = products[0].channel_axis, self._results.get(tensor)
        if any(p.channel_axis != axis for p in products) or not all(map(self._is_own, readers)):
            return None
        carried = (
            self._carried(tensor, readers) if writer and self._can_take(writer, axis) else None
        )
        if carried is None and writer and writer.quantizes_output:
            return None  # it is rounded as it is written, before any multiplication
        peaks = torch.stack([self._inputs[reader].peaks for reader in readers]).amax(0)
        weights = [self._weights[reader] for reader in readers]
        factors = channel_factors(peaks, list(zip(products, weights, strict=True)), strength)
        multiplied = []
        if writer and carried:
            own_axis = self._inputs[writer.node].product.output_axis
            multiplied.append(self._scale(writer.node, "weight", factors, own_axis))
            if _operands(writer.node).bias:
                multiplied.append(self._scale(writer.node, "bias", factors, 0))
        else:
            self._multiply(tensor, readers, factors.reshape(-1, *[1] * (-1 - axis)))
        divided = [
            self._scale(reader, "weight", 1 / factors, 1 - product.output_axis, product.groups)
            for reader, product in zip(readers, products, strict=True)
        ]
        layers = dict.fromkeys(
            layer_id.key for node in carried or () if (layer_id := layer_id_of(node))
        )
        return Rescaling(pack(factors), axis, tuple(layers), tuple(multiplied), tuple(divided))

    def _is_own(self, node: Node) -> bool:
        """Weights that other calls share would no longer be one tensor."""
        given = _operands(node)
        roles = ("weight", "bias") if given.bias else ("weight",)
        stored = all(getattr(given, role).op == "get_attr" for role in roles)
        return stored and all(self._uses[self._names.get((node, role), "")] == 1 for role in roles)

    def _can_take(self, writer: Unit, axis: int) -> bool:
        """A factor passes through a ReLU, but not through a ReLU6."""
        if writer.node not in self._inputs or nodes.op_kind(writer.result) is Kind.RELU6:
            return False
        return self._inputs[writer.node].product.channel_axis == axis and self._is_own(writer.node)

    def _carried(self, tensor: Node, readers: list[Node]) -> list[Node] | None:
        """The tensor and its max pools, if nothing but these layers reads any of them."""
        found = [tensor]
        for user in (user for user in nodes.readers(tensor) if user not in readers):
            is_pool = nodes.op_name(user).startswith("max_pool")
            if not is_pool or (further := self._carried(user, readers)) is None:
                return None
            found += further
        return found

    def _scale(self, node: Node, role: str, factors: Tensor, axis: int, groups: int = 1) -> Slot:
        old, slot = getattr(_operands(node), role), Slot(self._names[node, role], axis, groups)
        value = nodes.constant_value(old).detach()
        value = value * spread(factors, slot, value)
        if sum(len(other.users) for other in self._holders(old)) == 1:  # it keeps its name
            owner, _, name = str(old.target).rpartition(".")
            setattr(self._module.get_submodule(owner), name, torch.nn.Parameter(value))
        else:
            new = nodes.store(self._module, node, f"{slot.name}_equalized", value)
            node.replace_input_with(old, new)
        return slot

    def _holders(self, stored: Node) -> list[Node]:
        return self._module.graph.find_nodes(op="get_attr", target=stored.target)

    def _multiply(self, tensor: Node, readers: list[Node], factors: Tensor) -> None:
        first, graph = readers[0], self._module.graph
        name = f"equalization_{first.name}"
        stored = nodes.store(self._module, first, name, factors, trains=False)
        with graph.inserting_before(first):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (tensor, stored))
        scaled.meta["val"] = tensor.meta["val"]
        for reader in readers:
            reader.replace_input_with(tensor, scaled)


def _operands(node: Node) -> Operands:
    given = operands_of(node)
    assert given is not None
    return given
