"""An ONNX graph's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.base import Weight
from pipeline.models.deferred import Deferred
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.naming import ROLES
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.packed import unpacked
from pipeline.models.onnx.quant_params import (
    constant,
    deferred,
    onnx_qparams,
    operand_qparams,
    qparams_of,
    qparams_of_integers,
    stored_tensor,
    widened,
)
from pipeline.models.onnx.units import (
    REWRITERS,
    Unit,
    after_quantizers,
    former_name,
    read_units,
    stored_original,
    stored_source,
)
from pipeline.models.quant_params import QuantParams
from pipeline.models.rescaling import FACTORS

_SEEN_THROUGH = {*REWRITERS, "Identity"} - {ops.DYNAMIC_QUANTIZE}


@dataclass(frozen=True)
class OnnxWeight(Weight):
    """A weight that is read from the file and dequantized only when its `values` are used."""

    tensor: Deferred
    layer: str | None = None  # the first layer that reads it
    source: ir.Value | None = None  # the tensor in the file
    is_transposed: bool = False  # it was transposed into torch's layout
    part: nodes.Part | None = None  # its part of the source, if that holds several linears

    @classmethod
    def of_levels(cls, levels: Deferred, qparams: QuantParams | None) -> OnnxWeight | None:
        """A weight from quantized values. For a float type it has no step, since steps vary in
        size."""
        if qparams is None:
            return None
        step = (lambda: qparams.scale_of(levels.like)) if qparams.is_integer else None
        return cls(levels.mapped(qparams.dequantize, torch.float32), step, qparams=qparams)

    @property
    def is_float(self) -> bool:
        return self.tensor.like.is_floating_point()

    def viewed(self, view: Callable[[Tensor], Tensor], **changes: Any) -> OnnxWeight:
        def step() -> Tensor:
            scale: Any = self.scale
            return view(scale) if scale.ndim else scale

        own = None if self.step is None else step
        return replace(self, tensor=self.tensor.viewed(view), step=own, **changes)

    def permuted(self, order: Sequence[int]) -> OnnxWeight:
        qparams = self.qparams and self.qparams.permuted(order)
        return self.viewed(lambda it: it.permute(*order), qparams=qparams)

    def transposed(self) -> OnnxWeight:
        *leading, rows, columns = range(len(self.shape))
        return replace(self.permuted([*leading, columns, rows]), is_transposed=True)

    def flattened(self) -> OnnxWeight:
        is_along = self.qparams and self.qparams.axis is not None
        qparams = replace(self.qparams, axis=0) if self.qparams and is_along else self.qparams
        return self.viewed(torch.flatten, qparams=qparams)

    def rows(self, part: nodes.Part) -> OnnxWeight:
        own = self.qparams
        if own and (own.block_size or own.axis == 0):
            ends: Any = own.scale, own.zero_point
            own = replace(own, scale=part.of(ends[0], 0), zero_point=part.of(ends[1], 0))
        return self.viewed(lambda it: part.of(it, 0), qparams=own, part=part)

    def times(self, factors: Tensor) -> OnnxWeight:
        """Multiplies by factors. It works in place, so only call it on a dequantized weight."""
        step = None if self.step is None else lambda: factors * self.scale  # type: ignore[operator]
        return replace(self, tensor=self.tensor.mapped(lambda it: it.mul_(factors)), step=step)


def onnx_weights(graph: ir.Graph, names: Mapping[str, bool] | None) -> dict[str, OnnxWeight]:
    """The graph's weights by name.

    `names` lists the constants that are weights, and says for each whether it is a buffer. Without
    it, every stored float tensor is a weight, except for scalars and quantizers' scales.
    """
    found: dict[str, OnnxWeight] = {}
    taken: set[ir.Value | None] = set()
    for unit in read_units(graph, with_subgraphs=True):
        for name, own in _unit_weights(unit):
            found.setdefault(_free_name(name, own.source, found), own)
            taken.add(own.source)
    scales = _quantizer_parameters(graph)
    for value in _stored_values(graph, "Constant", "Identity"):
        name = str(value.name) if names and value.name in names else former_name(value)
        readers = {node.op_type for node in value.consumers()}
        is_wanted = name in names if names is not None else value not in taken
        if value in taken and len(readers) == len(value.uses()) == 1:
            is_wanted = False  # its one reader has listed it, perhaps under a better name
        elif readers & {"GroupQueryAttention", "RotaryEmbedding"} and len(value.shape or ()) == 2:
            is_wanted = False  # the cosines or sines of the positions
        elif names is None and "Gather" in readers and name.endswith(".weight"):
            is_wanted = True  # a table that is tied to the head
        key = _free_name(name, value, found)
        if key in found or value in scales or not value.uses() or not is_wanted:
            continue
        weight = _as_first_used(value)
        if weight and weight.is_float and (names or len(weight.shape)):
            # The legacy exporter names a folded constant after its node.
            is_buffer = names[name] if names else name.startswith("/") or FACTORS in name
            found[key] = replace(weight, is_buffer=is_buffer, source=value)
    return found


def count_parameters(weights: Iterable[OnnxWeight]) -> int:
    """The number of parameters. A matrix that several layers read counts once.

    Equal vectors, such as zero biases, count separately, even if an exporter stored them once.
    """
    sizes = {
        (stored_original(it.source) if it.source and len(it.shape) > 1 else n, it.part): (
            it.shape.numel()
        )
        for n, it in enumerate(weights)
        if not it.is_buffer
    }
    return sum(sizes.values())


def stored_bytes(graph: ir.Graph) -> int:
    """The size of all tensors in the file, including those in Constant nodes and subgraphs."""
    tensors = map(ir.convenience.get_const_tensor, _stored_values(graph, "Constant"))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def layer_weights_by_source(
    graph: ir.Graph,
) -> Iterator[tuple[ir.Value | None, tuple[str, OnnxWeight]]]:
    """Yields (stored tensor, (name, weight)). A name repeats if each call has its own copy."""
    return ((it[1].source, it) for unit in read_units(graph) for it in _unit_weights(unit))


def stored_weight(value: ir.Value | None) -> OnnxWeight | None:
    """A stored tensor seen through any quantizers and transposes. None if it is not stored."""
    if tensor := deferred(value):
        return OnnxWeight(tensor)
    node = value.producer() if value else None
    source = stored_weight(node.inputs[0]) if node and node.op_type in _SEEN_THROUGH else None
    if node is None or source is None or node.op_type == "Identity":
        return source
    if node.op_type == "Transpose":
        return source.permuted(node.attributes.get_ints("perm", range(len(source.shape))[::-1]))
    if node.op_type == "Reshape":  # only a bias, which is read as a vector anyway
        return source if len(source.shape) == 1 else None
    if node.op_type == "Cast":
        return source if source.is_float else None
    qparams = qparams_of(node)
    if qparams is not None and node.op_type == ops.QUANTIZE:
        levels = source.tensor.mapped(qparams.quantize, torch.float32)
        return OnnxWeight(levels.mapped(Tensor.int, torch.int32) if qparams.is_integer else levels)
    weight, scale = OnnxWeight.of_levels(source.tensor, qparams), node.inputs[1]
    dtype = node.attributes.get_int("output_dtype") or (scale and scale.dtype)
    if weight and dtype == ir.DataType.FLOAT16:
        return replace(weight, tensor=weight.tensor.mapped(Tensor.half, torch.float16))
    return weight


def operand_weight(node: ir.Node, position: int) -> OnnxWeight | None:
    """A stored input of any operator, dequantized and as the float operator would take it."""
    operand = ops.operand(node, position)
    if ops.PACKED_WEIGHTS.get(node.op_type) == position:
        levels = unpacked(node, operand)
        weight = levels and OnnxWeight.of_levels(*levels)
        if weight and (stored := node.attributes.get_tensor(FACTORS)) is not None:
            return weight.times(widened(stored.numpy()).reshape((-1, 1) if position else -1))
        return weight
    weight = stored_weight(operand.value)
    if weight and position == 1 and (stored := node.attributes.get_tensor(FACTORS)) is not None:
        return weight.times(widened(stored.numpy()))
    if weight is None or (weight.is_float and operand.scale is None):
        return weight
    if node.op_type == "DynamicQuantizeLSTM":
        return _recurrent_kernel(weight.tensor, operand)
    if position == 2 and ops.plain_op(node) in nodes.WEIGHTED_OPS:
        return _integer_bias(weight.tensor, node)
    return OnnxWeight.of_levels(weight.tensor, operand_qparams(operand))


def _integer_bias(levels: Deferred, node: ir.Node) -> OnnxWeight | None:
    """Dequantizes an int32 bias, whose scale is the product of the operator's two scales."""
    first, second = (constant(ops.operand(node, position).scale) for position in (0, 1))
    if first is None or second is None:
        return None
    return OnnxWeight.of_levels(levels, onnx_qparams("int32", first * second.flatten(), None, -1))


def _recurrent_kernel(levels: Deferred, operand: ops.Operand) -> OnnxWeight | None:
    """Dequantizes an LSTM weight, which is stored transposed, with scales for each direction."""
    scale, zero_point = constant(operand.scale), constant(operand.zero_point)
    if scale is None or zero_point is None:
        return None
    scale, zero_point = (part.reshape(levels.shape[0], -1, 1) for part in (scale, zero_point))
    qparams = onnx_qparams(
        zero_point.dtype.name, scale, zero_point, axis=2, block_size=levels.shape[1]
    )
    return OnnxWeight.of_levels(levels.viewed(lambda it: it.mT), qparams)


def _stored_values(graph: ir.Graph, *op_types: str) -> Iterator[ir.Value]:
    """The initializers, and what nodes of these types write, in subgraphs too."""
    for own in nodes.all_graphs(graph):
        yield from own.initializers.values()
        yield from (node.outputs[0] for node in own if node.op_type in op_types)


def _free_name(name: str, source: ir.Value | None, found: Mapping[str, OnnxWeight]) -> str:
    """Makes a name unique, since two subgraphs may each store a tensor under the same name."""
    while source and name in found and (other := found[name].source):
        if other.graph is source.graph:
            break
        name += "'"
    return name


def _unit_weights(unit: Unit) -> Iterator[tuple[str, OnnxWeight]]:
    """An operator's weights in torch's layout, under the names that its layer id holds."""
    layer_id, positions = nodes.layer_id_of(unit.main), dict[str, int]()
    values = [operand.value for operand in ops.operands(unit.main)]
    is_joined = nodes.SHARES_KEY in unit.main.metadata_props
    if unit.op in nodes.WEIGHTED_OPS:
        positions = {"weight": 1, "bias": 2}
    elif unit.op == "Add" and (layer_id.parameters or is_joined) and unit.stored_addend:
        positions = {"bias": values.index(unit.stored_addend)}
    elif unit.op == "BatchNormalization":
        positions = {role: position for position, role in enumerate(ROLES, start=1)}
    elif unit.main.op_type in ("DynamicQuantizeLSTM", "GatherBlockQuantized"):
        positions = {"input": 1, "state": 2} if unit.op == "LSTM" else {"table": 0}
    held = _held_elsewhere(unit)
    positions |= held
    for role, position in positions.items():
        value, weight = ops.operand(unit.main, position).value, operand_weight(unit.main, position)
        if role == "bias" and value is None:  # a tool has moved the bias to an Add
            value, weight = unit.bias, stored_weight(unit.bias)
        if value is None or weight is None or len(weight.shape) < 1 + (role == "weight"):
            continue
        name, source = getattr(layer_id.parameters, role, None), stored_source(value)
        if role in held and weight.is_float:
            name = f"{layer_id.key.layer}.{'bias' if role == 'shift' else 'weight'}"
        elif role in held:
            continue
        if role == "bias" and not (name or is_joined) and not weight.values.any():
            continue  # the exporter writes zeros where there is no bias
        if role == "weight" and _is_transposed(unit, by_layer=bool(name) or is_joined):
            weight = weight.transposed()
        weight = weight.flattened() if role == "bias" else weight
        place = replace(weight, layer=layer_id.key.layer, source=source)
        place = replace(place, is_buffer=role in ("mean", "var"))
        for own, part in nodes.parts_of(unit.main):
            if part is None:
                yield name or former_name(source), place
            else:
                yield getattr(own.parameters, role), replace(place.rows(part), layer=own.key.layer)


def _held_elsewhere(unit: Unit) -> dict[str, int]:
    """The positions of a norm's or embedding's tensors that are stored under another module's
    name."""
    member, first = nodes.layer_id_of(unit.main).members[0], 1 + unit.op.startswith("Skip")
    is_norm = unit.op.endswith(("LayerNormalization", "RMSNormalization"))
    positions = {"gain": first, "shift": first + 1} if is_norm else {"table": 0}
    if not (is_norm or unit.op == "Gather") or not member.is_module or member.layer == unit.name:
        return {}
    values = {role: ops.operand(unit.main, position).value for role, position in positions.items()}
    names = {role: former_name(stored_source(it)) for role, it in values.items() if it}
    return {
        role: positions[role]
        for role, name in names.items()
        if name.endswith((".weight", ".bias")) and not name.startswith(f"{member.layer}.")
    }


def _is_transposed(unit: Unit, by_layer: bool) -> bool:
    """Whether the file stores the weight as (inputs, outputs), while torch has the reverse."""
    is_gemm = ops.plain_op(unit.main) == "Gemm"
    if unit.op not in ("Gemm", "MatMul") or (is_gemm and unit.main.attributes.get_int("transB")):
        return False
    if nodes.layer_id_of(unit.main).members[0].stores_inputs_first:
        return False
    # Older quantization tools transpose a Gemm's weight without renaming it.
    name = former_name(stored_source(unit.weight.value)) if unit.weight.value else ""
    was_gemm = unit.op == "Gemm" and not is_gemm and name.endswith("weight")
    return by_layer or unit.is_transposed or was_gemm


def _as_first_used(value: ir.Value) -> OnnxWeight | None:
    weight, reader = stored_weight(value), value.consumers()[0]
    if weight is None or stored_tensor(value) is None:
        return None
    ends = reader.successors() if reader.op_type == ops.QUANTIZE else [reader]
    dequantizer = next((node for node in ends if node.op_type == ops.DEQUANTIZE), None)
    if dequantizer is not None:
        weight = stored_weight(dequantizer.outputs[0]) or weight
    elif qparams := qparams_of_integers(value):
        weight = OnnxWeight.of_levels(weight.tensor, qparams)
    readers = [n for form in after_quantizers(value) for n in form.consumers()]
    working = [node for node in readers if not ops.is_quantizer(node)] or readers
    first = next((node for node in working if LAYER_ID_KEY in node.metadata_props), working[0])
    return weight and replace(weight, layer=nodes.layer_id_of(first).key.layer)


def _quantizer_parameters(graph: ir.Graph) -> set[ir.Value | None]:
    found: set[ir.Value | None] = set()
    for node in graph.all_nodes():
        if ops.is_quantizer(node):
            found.update(node.inputs[1:])
        elif ops.is_integer_op(node):
            operands = ops.operands(node)
            found.update({*node.inputs} - {operand.value for operand in operands})
            found.update(operand.scale for operand in operands)
    return found
