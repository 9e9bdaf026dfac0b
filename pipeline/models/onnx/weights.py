"""An ONNX graph's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.base import Weight
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.naming import ROLES
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import (
    constant,
    dequantized,
    onnx_qparams,
    operand_qparams,
    qparams_of,
    qparams_of_integers,
    widened,
)
from pipeline.models.onnx.units import (
    Unit,
    after_quantizers,
    former_name,
    read_units,
    stored_original,
    stored_source,
)
from pipeline.models.quant_params import QuantParams

_SEEN_THROUGH = (ops.QUANTIZE, ops.DEQUANTIZE, "Transpose", "Reshape", "Cast", "Identity")


@dataclass(frozen=True)
class OnnxWeight(Weight):
    qparams: QuantParams | None = None
    layer: str | None = None  # the first that reads it
    source: ir.Value | None = None  # the tensor in the file

    def rearranged(self, move: Callable[[Tensor], Tensor]) -> OnnxWeight:
        scale = move(self.scale) if self.scale is not None and self.scale.ndim else self.scale
        return replace(self, values=move(self.values), scale=scale)


def onnx_weights(graph: ir.Graph, names: Mapping[str, bool] | None) -> dict[str, OnnxWeight]:
    """`names` tells weights from other constants, and says of each whether it is a buffer.

    Without it, every stored float tensor but a lone number or a quantizer's scale is a weight.
    """
    found: dict[str, OnnxWeight] = {}
    taken: set[ir.Value] = set()
    for unit in read_units(graph, with_subgraphs=True):
        layer = nodes.layer_id_of(unit.main).key.layer
        for name, value, own in _unit_weights(unit):
            source = stored_source(value)
            found.setdefault(
                _free_name(name, source, found), replace(own, layer=layer, source=source)
            )
            taken.add(source)
    scales = _quantizer_parameters(graph)
    for value in _stored_values(graph, "Constant", "Identity"):
        name = former_name(value) if names is None else str(value.name)
        is_wanted = name in names if names is not None else value not in taken
        key = _free_name(name, value, found)
        if key in found or value in scales or not value.uses() or not is_wanted:
            continue
        weight = _as_first_used(value)
        if weight and weight.values.is_floating_point() and (names or weight.values.ndim):
            # The legacy exporter names a folded constant after its node.
            is_buffer = names[name] if names else name.startswith("/")
            found[key] = replace(weight, is_buffer=is_buffer, source=value)
    return found


def count_parameters(weights: Iterable[OnnxWeight]) -> int:
    """A matrix that several layers read counts once.

    Equal vectors, such as biases of zeros, are no tie, though an exporter may store them once.
    """
    sizes = {
        stored_original(it.source) if it.source and it.values.ndim > 1 else n: it.values.numel()
        for n, it in enumerate(weights)
        if not it.is_buffer
    }
    return sum(sizes.values())


def stored_bytes(graph: ir.Graph) -> int:
    """Of every tensor in the file, wherever in it they are."""
    tensors = map(ir.convenience.get_const_tensor, _stored_values(graph, "Constant"))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def layer_weights_by_source(
    graph: ir.Graph,
) -> Iterator[tuple[ir.Value | None, tuple[str, OnnxWeight]]]:
    """A name comes more than once where each call of a module has a rounded copy of its own."""
    for unit in read_units(graph):
        for name, value, weight in _unit_weights(unit):
            yield stored_source(value), (name, weight)


def stored_weight(value: ir.Value | None) -> OnnxWeight | None:
    """A stored tensor seen through any quantizers and transposes. None if it is not stored."""
    array = constant(value)
    if array is not None:
        return OnnxWeight(widened(array))
    node = value.producer() if value else None
    source = stored_weight(node.inputs[0]) if node and node.op_type in _SEEN_THROUGH else None
    if node is None or source is None:
        return None
    if node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm", range(source.values.ndim)[::-1]))
        return source.rearranged(lambda tensor: tensor.permute(order))
    if node.op_type == "Reshape":  # only a bias, which is read as a vector anyway
        return source if source.values.ndim == 1 else None
    if node.op_type == "Identity":
        return source
    if node.op_type == "Cast":
        return source if source.values.is_floating_point() else None
    qparams = qparams_of(node)
    if qparams is not None and node.op_type == ops.QUANTIZE:
        return OnnxWeight(qparams.quantize(source.values))
    return _dequantized(source.values.numpy(), qparams)


def _stored_values(graph: ir.Graph, *op_types: str) -> Iterator[ir.Value]:
    """The initializers, and what nodes of these types write, in subgraphs too."""
    for own in nodes.all_graphs(graph):
        yield from own.initializers.values()
        yield from (node.outputs[0] for node in own if node.op_type in op_types)


def _free_name(name: str, source: ir.Value, found: Mapping[str, OnnxWeight]) -> str:
    """Two subgraphs may each store a tensor under one name."""
    while name in found and (other := found[name].source) and other.graph is not source.graph:
        name += "'"
    return name


def _unit_weights(unit: Unit) -> Iterator[tuple[str, ir.Value, OnnxWeight]]:
    """Those whose layout or name differs from the file's, under the names that stamps keep."""
    layer_id = nodes.layer_id_of(unit.main)
    parts: dict[str, tuple[ir.Value | None, OnnxWeight | None]] = {}
    if unit.op in nodes.WEIGHTED_OPS:
        weight = _kernel(unit)
        parts = {"weight": (unit.weight.value, weight), "bias": (unit.bias, _bias(unit, weight))}
    elif unit.op == "Add" and layer_id.parameters:
        addend = next((o for o in ops.operands(unit.main) if o.value is unit.stored_addend), None)
        parts = {"bias": (addend.value, _operand_weight(addend, 0))} if addend else {}
    elif unit.op == "BatchNormalization":
        parts = {
            r: (v, stored_weight(v)) for r, v in zip(ROLES, unit.main.inputs[1:], strict=False)
        }
    elif unit.main.op_type == "DynamicQuantizeLSTM":  # it stores both matrices transposed
        for position in (1, 2):
            operand = ops.operand(unit.main, position)
            parts[str(position)] = operand.value, _recurrent_kernel(operand)
    for role, (value, weight) in parts.items():
        if value is None or weight is None or not weight.values.ndim:
            continue
        name = getattr(layer_id.parameters, role, None)
        if role == "bias" and not name and not weight.values.any():
            continue  # the exporter's stand-in for no bias
        if role == "weight" and _is_transposed(unit, by_layer=bool(name)):
            weight = weight.rearranged(lambda tensor: tensor.transpose(-2, -1))
        if role == "bias":
            weight = weight.rearranged(torch.flatten)
        is_statistic = role in ("mean", "var")
        yield (
            name or former_name(stored_source(value)),
            value,
            replace(weight, is_buffer=is_statistic),
        )


def _is_transposed(unit: Unit, by_layer: bool) -> bool:
    """Whether the file holds (inputs, outputs) where the tensor's name promises the reverse."""
    is_gemm = ops.plain_op(unit.main) == "Gemm"
    has_inputs_first = not unit.main.attributes.get_int("transB", 0) if is_gemm else True
    if unit.op not in ("Gemm", "MatMul") or not has_inputs_first:
        return False
    if nodes.layer_id_of(unit.main).members[0].type == "Conv1D":  # GPT-2 stores it that way too
        return False
    # Older quantizers transpose a Gemm's weight and leave it its name.
    is_named = unit.weight.value and former_name(stored_source(unit.weight.value)).endswith(
        "weight"
    )
    return by_layer or unit.is_transposed or bool(unit.op == "Gemm" and not is_gemm and is_named)


def _kernel(unit: Unit) -> OnnxWeight | None:
    if unit.main.op_type == "MatMulNBits":
        return _unpacked(unit.main)
    has_outputs_first = unit.op == "Conv" or bool(unit.main.attributes.get_int("transB"))
    weight = _operand_weight(unit.weight, 0 if has_outputs_first else 1)
    return weight if weight and weight.values.ndim > 1 else None


def _bias(unit: Unit, kernel: OnnxWeight | None) -> OnnxWeight | None:
    """An integer operator's bias counts in steps of the product of its two scales."""
    bias, scale = stored_weight(unit.bias), constant(ops.operand(unit.main, 0).scale)
    if bias is None or bias.values.is_floating_point():
        return bias
    if scale is None or kernel is None or kernel.scale is None:
        return None
    qparams = onnx_qparams(scale * kernel.scale.flatten().numpy(), np.zeros((), np.int32), axis=-1)
    return _dequantized(bias.values.numpy(), qparams)


def _operand_weight(operand: ops.Operand, axis: int) -> OnnxWeight | None:
    weight = stored_weight(operand.value)
    if weight is None or weight.values.is_floating_point():
        return weight
    return _dequantized(weight.values.numpy(), operand_qparams(operand, axis))


def _recurrent_kernel(operand: ops.Operand) -> OnnxWeight | None:
    values, scale, zero_point = map(constant, operand)
    if values is None or scale is None or zero_point is None:
        return None
    shape = (len(values), -1, 1)  # for each direction, and perhaps for each output
    qparams = onnx_qparams(
        scale.reshape(shape), zero_point.reshape(shape), axis=2, block_size=values.shape[1]
    )
    return _dequantized(values.transpose(0, 2, 1), qparams)


def _unpacked(node: ir.Node) -> OnnxWeight | None:
    """MatMulNBits packs each output's weights in blocks, low bits first."""
    packed, scale, zero_point = map(constant, ops.operand(node, 1))
    settings = (node.attributes.get_int(name, 0) for name in ("bits", "K", "N", "block_size"))
    bits, inputs, outputs, block = settings
    if packed is None or scale is None or bits not in (4, 8) or not (inputs and outputs and block):
        return None

    def unpack(array: np.ndarray) -> np.ndarray:
        rows = array.reshape(outputs, -1)
        return rows if bits == 8 else np.stack([rows & 15, rows >> 4], -1).reshape(outputs, -1)

    scale = scale.reshape(outputs, -1)
    if zero_point is not None and zero_point.dtype != np.uint8:
        return None
    zeros = np.full(scale.shape, 2 ** (bits - 1)) if zero_point is None else unpack(zero_point)
    dtype = (ir.DataType.UINT4 if bits == 4 else ir.DataType.UINT8).numpy()
    qparams = onnx_qparams(
        scale.T, zeros[:, : scale.shape[1]].T.astype(dtype), axis=0, block_size=block
    )
    return _dequantized(unpack(packed)[:, :inputs].T, qparams)


def _as_first_used(value: ir.Value) -> OnnxWeight | None:
    array, reader = constant(value), value.uses()[0].node  # type: ignore[index]
    if array is None:
        return None
    weight: OnnxWeight | None = OnnxWeight(widened(array))
    if reader.op_type == ops.QUANTIZE:
        rounded = (node for node in reader.successors() if node.op_type == ops.DEQUANTIZE)
        weight = next((stored_weight(node.outputs[0]) for node in rounded), weight)
    elif qparams := qparams_of_integers(value):
        weight = _dequantized(array, qparams)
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


def _dequantized(array: np.ndarray, qparams: QuantParams | None) -> OnnxWeight | None:
    if qparams is None:
        return None
    values = dequantized(array, qparams)
    return OnnxWeight(values, qparams.broadcast(values)[0], qparams=qparams)
