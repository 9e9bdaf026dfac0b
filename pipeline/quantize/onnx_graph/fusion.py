"""Rewrites a float ONNX graph into the forms that quantize well. Its results stay the same."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from pipeline.models.base import along
from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Kind
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant, store, widened
from pipeline.models.onnx.units import is_stored
from pipeline.models.onnx.weights import stored_weight
from pipeline.models.patterns import bias_name
from pipeline.quantize.onnx_graph.edits import insert, join_layers, rewrite
from pipeline.quantize.simulator.of_onnx import kind_of, type_of


def fuse_nodes(graph: ir.Graph) -> None:
    for op_types, rule in (
        (["Clip"], _spelled_gate),  # first, or its Add would be mistaken for a bias
        (["HardSwish"], _part_the_gate),
        (["Erf"], _reorder_gelu),
        (["Reshape"], _plain_transpose),
        (["IsNaN"], _drop_nan_guard),
        (["Pad"], _fold_pad),
        (["Gemm"], _plain_gemm),
        (["Conv", "ConvTranspose", "Gemm"], _fold_affine),
        (["MatMul"], _join_bias),
        (["Relu", "Clip"], _join_activation),
    ):
        for node in [node for node, _ in nodes.data_nodes(graph) if node.op_type in op_types]:
            if not node.domain and node.inputs[0].dtype in (None, ir.DataType.FLOAT):  # type: ignore[union-attr]
                rule(node)


def _spelled_gate(clip: Any) -> None:
    """Finds hardswish written out as x * Clip(x + 3, 0, 6) / 6, as it is before opset 14."""
    add, after = clip.inputs[0].producer(), _next(clip)
    x, is_clipped = _operand(add, "Add", 3), kind_of(clip) is Kind.RELU6
    if not (x and is_clipped and _next(add) is clip and after):
        return
    last = _next(after) if after.op_type == "Mul" and not _is_sixth(after) else after
    if _is_sixth(last) and len(set(after.inputs)) > 1:
        chain = list(dict.fromkeys([add, clip, after, last]))
        for before, node in itertools.pairwise(chain):
            join_layers(before, node)
        if last is after:
            rewrite(last, "HardSigmoid", x, alpha=1 / 6)
        else:
            rewrite(clip, "HardSigmoid", x, alpha=1 / 6)
            rewrite(last, "Mul", *after.inputs)


def _is_sixth(node: Any) -> bool:
    return bool(_operand(node, "Div", 6) or _operand(node, "Mul", 1 / 6))


def _part_the_gate(node: Any) -> None:
    """Splits HardSwish into HardSigmoid and Mul. Only the Mul has an integer kernel, and
    onnxruntime can still fuse both into a float conv."""
    rewrite(node, "Mul", node.inputs[0], insert(node, "HardSigmoid", node.inputs[0], alpha=1 / 6))


def _reorder_gelu(erf: Any) -> None:
    """Reorders x * (0.5 * (1 + erf)) into the form that onnxruntime runs as one GELU kernel."""
    half, scaled = _next(add := _next(erf)), erf.inputs[0].producer()
    if _operand(half, "Mul", 0.5) and scaled and (last := _next(half)) and last.op_type == "Mul":
        x, factor = _other(last, half.outputs[0]), _other(half, add.outputs[0])
        if x in scaled.inputs:
            join_layers(half, last)
            rewrite(half, "Mul", x, factor)
            rewrite(last, "Mul", half.outputs[0], add.outputs[0])


def _plain_transpose(last: Any) -> None:
    """Replaces the Reshape, Transpose and Reshape with which torch's attention transposes the
    keys."""
    swap = _writer(last.inputs[0], "Transpose")
    first = swap and _writer(swap.inputs[0], "Reshape")
    if first and list(swap.attributes.get_ints("perm", [])) == [0, 2, 1]:
        given, flat, made = (it.shape for it in (first.inputs[0], swap.inputs[0], last.outputs[0]))
        is_known = given and flat and made and len(given) == 4 and not given.has_unknown_dim()
        if is_known and made[:] == (*given[:2], given[3], given[2]) and flat[1:] == given[2:]:
            rewrite(last, "Transpose", first.inputs[0], perm=[0, 1, 3, 2])


def _drop_nan_guard(node: Any) -> None:
    """Drops the NaN check that torch's attention puts after the softmax, if the mask is finite."""
    softmax, where = _writer(node.inputs[0], "Softmax"), _next(node)
    add = softmax and _writer(softmax.inputs[0], "Add")
    mask = add and _writer(add.inputs[0], "MatMul") and _writer(add.inputs[1], "Where")
    if mask and where and where.op_type == "Where" and where.inputs[2] is node.inputs[0]:
        fills = map(constant, mask.inputs[1:])
        is_finite = all(fill is not None and np.isfinite(fill).all() for fill in fills)
        if is_finite and not where.outputs[0].is_graph_output():
            where.outputs[0].replace_all_uses_with(node.inputs[0])


def _fold_pad(pad: Any) -> None:
    """Folds a Pad, which has no integer kernel, into the conv after it."""
    conv, sides = _next(pad), constant(pad.inputs[1])
    if not (conv and conv.op_type == "Conv" and type_of(pad) and sides is not None):
        return
    sides, is_stated = sides.reshape(2, -1), conv.attributes.get_string("auto_pad", "NOTSET")
    is_spatial = not (sides[:, :2].any() or (sides < 0).any() or ops.input_of(pad, 3))
    if is_spatial and is_stated == "NOTSET" and conv.inputs[0] is pad.outputs[0]:
        sides = sides[:, 2:].flatten() + conv.attributes.get_ints("pads", 0)
        conv.attributes["pads"] = ir.AttrInt64s("pads", sides.tolist())
        conv.replace_input_with(0, pad.inputs[0])


def _plain_gemm(node: Any) -> None:
    """Folds alpha and beta into the weights and makes the bias a vector, as integer kernels
    require."""
    weight, bias = (stored_weight(ops.input_of(node, n)) for n in (1, 2))
    if weight is None or (ops.input_of(node, 2) and bias is None):
        return
    outputs = weight.values.shape[_output_axis(node)]
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if bias and bias.values.shape[:-1].numel() > 1:
        return
    if alpha != 1:
        _replace(node, "weight", weight.values * alpha)
    if bias and (beta != 1 or bias.values.shape != (outputs,)):
        _replace(node, "bias", bias.values.flatten().expand(outputs) * beta, is_new=beta != 1)
    for name in ("alpha", "beta"):
        node.attributes.pop(name, None)


def _fold_affine(node: Any) -> None:
    """Folds a following BatchNorm, or a per-channel multiplication or addition, into the
    weights."""
    while (after := _next(node)) and (weight := stored_weight(node.inputs[1])):
        values, axis, given = weight.values, _output_axis(node), ops.input_of(node, 2)
        bias, count = stored_weight(given), values.shape[axis]
        is_grouped = node.op_type == "ConvTranspose" and node.attributes.get_int("group", 1) > 1
        if is_grouped or (given and (bias is None or bias.values.shape != (count,))):
            return
        if not (found := _affine(after, node.outputs[0], values.ndim, count)):
            return
        (gain, shift), is_new = found, after.op_type != "BatchNormalization"
        # After the last layer it may set units, as for boxes and scores, that one scale cannot
        # cover.
        if (is_new and not _feeds_a_layer(after)) or not (gain + shift).isfinite().all():
            return
        join_layers(node, after)
        if (gain != 1).any():
            _replace(node, "weight", values * along(gain, values, axis).float(), is_new)
        if bias or shift.any():
            _replace(
                node, "bias", (bias.values if bias else 0) * gain + shift, is_new and bool(bias)
            )
        result, name = node.outputs[0], after.outputs[0].name
        if marks := after.metadata_props.get(nodes.OUTPUTS_KEY):
            node.metadata_props[nodes.OUTPUTS_KEY] = marks
        result.shape = after.outputs[0].shape
        after.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        node.graph.remove(after, safe=True)
        result.name = name


def _feeds_a_layer(node: ir.Node) -> bool:
    later = [node]
    for each in later:
        if each.op_type in nodes.WEIGHTED_OPS:
            return True
        later += [it for it in each.successors() if it not in later]
    return False


def _affine(node: ir.Node, x: ir.Value, rank: int, count: int) -> Any:
    """The per-channel gain and shift that the node applies, or None if it does anything else."""
    arrays = [constant(value) for value in node.inputs if value is not x]
    if not arrays or any(array is None or array.dtype != np.float32 for array in arrays):
        return None
    given = [widened(array).double() for array in arrays]  # type: ignore[arg-type]
    if node.op_type == "BatchNormalization" and not node.attributes.get_int("training_mode"):
        gain = given[0] * (given[3] + node.attributes.get_float("epsilon", 1e-5)).rsqrt()
        return gain, given[1] - given[2] * gain
    shape, own = (1,) * (rank - given[0].ndim) + given[0].shape, given[0].flatten()
    if len(shape) > rank or len(own) not in {1, count} & {shape[1]}:
        return None
    one, zero = torch.ones(count), torch.zeros(count)
    found = {"Mul": (one * own, zero), "Add": (one, zero + own)}
    if node.inputs[0] is x:
        found |= {"Div": (one / own, zero), "Sub": (one, zero - own)}
    return found.get(node.op_type)


def _replace(node: Any, role: str, values: torch.Tensor, is_new: bool = True) -> None:
    """Replaces a weight or a bias. If `is_new`, it loses its name in the source, so that
    `compare_weights` does not pair the two."""
    position, layer_id = 1 + (role == "bias"), nodes.layer_id_of(node)
    own, old = layer_id.parameters, ops.input_of(node, position)
    name = f"{old.name if old else node.name}_folded"
    node.resize_inputs(max(len(node.inputs), position + 1))
    node.replace_input_with(position, store(node.graph, name, values.float().contiguous().numpy()))
    if own:
        own = None if is_new else replace(own, bias=bias_name(own))
        node.metadata_props[LAYER_ID_KEY] = replace(layer_id, parameters=own).to_json()


def _join_bias(node: Any) -> None:
    """Joins a MatMul and the bias Add after it into one layer, if the file does not already."""
    add, own = _next(node), nodes.layer_id_of(node).parameters
    if own and not own.bias and add and add.op_type == "Add" and is_stored(node.inputs[1]):
        bias = _other(add, node.outputs[0])
        if (array := constant(bias)) is not None and array.ndim == 1 and array.size > 1:
            join_layers(node, add)
            layer_id = replace(nodes.layer_id_of(node), parameters=replace(own, bias=bias.name))
            node.metadata_props[LAYER_ID_KEY] = add.metadata_props[LAYER_ID_KEY] = (
                layer_id.to_json()
            )


def _join_activation(node: Any) -> None:
    """Joins an activation to its layer. They run as one integer kernel, which a tap would
    prevent."""
    before = node.inputs[0].producer()
    if (
        kind_of(node) in ACTIVATIONS
        and _next(before) is node
        and kind_of(before) in (*WEIGHTED, Kind.ADD)
    ):
        join_layers(before, node)


def _output_axis(node: ir.Node) -> int:
    is_transposed = node.op_type == "Gemm" and not node.attributes.get_int("transB")
    return int(is_transposed or node.op_type == "ConvTranspose")


def _next(node: ir.Node | None) -> Any:
    """The only reader of this node's output, if it is a standard operator in the same graph."""
    after = ops.sole_reader(node.outputs[0]) if node else None
    return after if node and after and after.graph is node.graph and not after.domain else None


def _writer(value: ir.Value, op_type: str) -> Any:
    node = value.producer()
    return node if node and node.op_identifier()[:2] == ("", op_type) else None


def _other(node: ir.Node, value: ir.Value) -> Any:
    return node.inputs[node.inputs[0] is value]


def _operand(node: ir.Node | None, op_type: str, number: float) -> Any:
    """The node's other input, if it has this type and one of its inputs is that number."""
    for at in (0, 1)[op_type == "Div" :] if node and node.op_type == op_type else ():
        array = constant(node.inputs[at])  # type: ignore[union-attr]
        if (
            array is not None
            and array.size == 1
            and math.isclose(array.item(), number, rel_tol=1e-5)
        ):
            return node.inputs[1 - at]  # type: ignore[union-attr]
    return None
