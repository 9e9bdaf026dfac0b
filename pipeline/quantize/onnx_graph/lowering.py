"""Rewrites a QDQ graph into the standard ONNX patterns that its runtime runs fastest."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from pipeline.models.base import Provenance
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant, store
from pipeline.models.onnx.units import is_stored, stored_source
from pipeline.models.onnx.weights import stored_weight
from pipeline.models.runtime_names import built_in
from pipeline.quantize.onnx_graph.edits import insert, rewrite
from pipeline.quantize.simulator.of_onnx import is_global_mean, type_of

OPSET_WITH_4_AND_16_BITS, _OPSET_WITH_HARDSWISH = 21, 14
# onnxruntime moves quantizers across these.
_MOVERS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity")


def lower(model: ir.Model, provenance: Provenance) -> None:
    graph, levels = model.graph, (provenance.recipe or {}).get("weights", {}).get("range")
    support = built_in(provenance.made_for or "onnxruntime").support
    if not support.saturates:
        for node in graph if levels == "auto" else ():
            if node.op_type in nodes.WEIGHTED_OPS and (weight := node.inputs[1]):
                _make_unsigned(graph, ops.before(weight, ["Transpose"]).producer())
    # Full-range weights may need session.x64quantprecision, which cannot load shared weights.
    if levels != "full":
        _store_once(graph)
    weights = [node.inputs[0] for node in graph if node.op_type == ops.DEQUANTIZE]
    is_accelerated = "accelerator" in (provenance.recipe or {})
    for node in [node for node in graph if node.op_type == "Gather" and not is_accelerated]:
        _unpack_after_lookup(graph, node)
    if is_accelerated:
        _for_an_accelerator(graph, provenance)
    elif support.needs_onnxruntime_patterns:
        _for_onnxruntime(graph, provenance)
    elif model.opset_imports[""] >= _OPSET_WITH_HARDSWISH:
        for node in [node for node in graph if node.op_type == "Mul"]:
            _join_hardswish(node)
    for value in (
        dict.fromkeys(weights) if model.opset_imports[""] >= OPSET_WITH_4_AND_16_BITS else ()
    ):
        _store_in_four_bits(graph, value)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _for_onnxruntime(graph: ir.Graph, provenance: Provenance) -> None:
    for node in list(graph):
        if node.op_type in nodes.WEIGHTED_OPS:
            key = nodes.layer_id_of(node).key
            if key in provenance.float_arithmetic or not _reads_integers(node):
                _unpack_at_load(graph, node)
        elif is_global_mean(node):  # only the pool has an integer kernel, and it is faster
            rewrite(node, "GlobalAveragePool", node.inputs[0])
    for node in list(graph):
        if node.op_type not in nodes.WEIGHTED_OPS or not _reads_integers(node, _MOVERS):
            continue
        if not nodes.has_quantized_weights(node):
            if _is_rounded_next(node.outputs[0]):  # or onnxruntime quantizes its weights
                _hide_input(node, 0)
        elif node.op_type in ("Gemm", "MatMul") and is_stored(node.inputs[1]):
            _keep_integer(graph, node)
    for node in [node for node in graph if node.op_type == ops.QUANTIZE]:
        _dequantize_once(node)
    if any(map(ops.is_quantizer, graph)):
        for node in (node for node in graph if node.op_type == "Add"):
            _keep_from_the_norm(node)


def _make_unsigned(graph: ir.Graph, weight: ir.Node | None) -> None:
    """Stores int8 weights as uint8. They were made for kernels that add in 32 bits, and as int8
    they would saturate in onnxruntime."""
    if weight and weight.op_type == ops.DEQUANTIZE:
        levels, scale = (constant(it) for it in weight.inputs[:2])
        if levels is not None and scale is not None and levels.dtype == np.int8:
            name, shifted = weight.outputs[0].name, levels.view(np.uint8) ^ np.uint8(128)
            zero_point = store(graph, f"{name}_zero_point", np.full(scale.shape, 128, np.uint8))
            weight.resize_inputs(3)
            weight.replace_input_with(0, store(graph, f"{name}_unsigned", shifted))
            weight.replace_input_with(2, zero_point)


def _for_an_accelerator(graph: ir.Graph, provenance: Provenance) -> None:
    """Leaves only plain QDQ groups. Other weights are dequantized by constant folding, before the
    accelerator sees them."""
    on_floats = provenance.float_arithmetic
    for node in list(graph):
        if node.op_type == "Gather" and (parts := _stored_levels(graph, node.inputs[0])):
            _rescale(node.inputs[0].producer(), *parts)  # type: ignore[union-attr]
        elif node.op_type in nodes.WEIGHTED_OPS and nodes.layer_id_of(node).key in on_floats:
            _unpack_at_load(graph, node)
        elif node.op_type in ("Relu", "Clip"):
            _round_before(node)


def _round_before(clamp: Any) -> None:
    """Repeats a ReLU's quantizer in front of it, which changes no value. onnxruntime turns a MatMul
    and its bias into a Gemm between reshapes, and can move only a quantizer back across those."""
    add, after = clamp.inputs[0].producer(), ops.sole_reader(clamp.outputs[0])
    is_linear = add and add.op_type == "Add" and any(map(is_stored, add.inputs))
    if is_linear and after and after.op_type == ops.QUANTIZE:
        levels = insert(clamp, ops.QUANTIZE, clamp.inputs[0], *after.inputs[1:])
        clamp.replace_input_with(0, insert(clamp, ops.DEQUANTIZE, levels, *after.inputs[1:]))


def fix_batch(graph: ir.Graph) -> None:
    """Fixes a dynamic batch axis at 1."""
    inputs = [it for it in nodes.real_inputs(graph) if it.shape and it.shape.is_dynamic(0)]
    names = {str(it.shape[0]) for it in inputs if it.shape} - {"None"}
    for value in (*graph.inputs, *(it for node in graph.all_nodes() for it in node.outputs)):
        if value.shape is not None:
            lengths = [1 if str(n) in names else n for n in value.shape]
            value.shape = ir.Shape([1, *lengths[1:]] if value in inputs else lengths)


def _join_hardswish(product: Any) -> None:
    """Rejoins a gate and its product with no quantizer between them, so that a conv can fuse
    them."""
    for x, other in (product.inputs, product.inputs[::-1]):
        gate = other.producer()
        if gate and type_of(gate) == "HardSigmoid" and gate.inputs[0] is x:
            if abs(gate.attributes.get_float("alpha", 0.2) - 1 / 6) < 1e-6:
                rewrite(product, "HardSwish", x)
            return


def _store_in_four_bits(graph: ir.Graph, value: Any) -> None:
    """Stores a weight in 4 bits if its levels fit. onnxruntime folds the Cast as it loads, so its
    8-bit kernels still run."""
    levels = value.const_value.numpy() if value.is_initializer() else None
    if levels is None or levels.ndim < 2 or levels.dtype.name not in ("int8", "uint8"):
        return
    narrow, uses = levels.astype(levels.dtype.name.replace("8", "4")), value.uses()
    if levels.any() and np.array_equal(narrow.astype(levels.dtype), levels):
        cast = ir.node("Cast", [value], {"to": value.dtype}, name=f"{value.name}_Cast")
        cast.outputs[0].name = f"{value.name}_widened"
        graph.insert_before(graph[0], cast)
        value.const_value = ir.tensor(narrow, name=value.name)
        value.dtype = value.const_value.dtype
        for reader, position in uses:
            reader.replace_input_with(position, cast.outputs[0])


def _store_once(graph: ir.Graph) -> None:
    """Stores equal integer weights once. Each call of a layer has its own quantizer for them."""
    seen: dict[Any, ir.Value | None] = {}
    for node in (node for node in graph if node.op_type == ops.DEQUANTIZE):
        if (levels := constant(node.inputs[0])) is not None and levels.ndim > 1:
            key = levels.dtype, levels.shape, hashlib.sha256(levels.tobytes()).digest()
            node.replace_input_with(0, seen.setdefault(key, node.inputs[0]))


def _reads_integers(node: ir.Node, through: Collection[str] = ()) -> bool:
    source = ops.before(node.inputs[0], through).producer() if node.inputs[0] else None
    return source is not None and source.op_type == ops.DEQUANTIZE


def _is_rounded_next(value: ir.Value) -> bool:
    passing = (*_MOVERS, "Relu", "Clip")
    return any(
        _is_rounded_next(node.outputs[0])
        if node.op_type in passing or (node.op_type == "Add" and any(map(is_stored, node.inputs)))
        else node.op_type == ops.QUANTIZE
        for node in value.consumers()
    )


def _unpack_at_load(graph: ir.Graph, node: ir.Node) -> None:
    """Dequantizes a weight by Cast and Mul, which onnxruntime folds as it loads. It would run a
    DequantizeLinear in every call."""
    weight = ops.before(node.inputs[1], ["Transpose"]) if node.inputs[1] else None
    if parts := _stored_levels(graph, weight):
        assert weight is not None
        _rescale(weight.producer(), *parts)


def _unpack_after_lookup(graph: ir.Graph, node: ir.Node) -> None:
    """Dequantizes an embedding after the lookup, so that the table stays in integers in memory."""
    if node.attributes.get_int("axis", 0) or not (parts := _stored_levels(graph, node.inputs[0])):
        return
    rows = [
        insert(node, "Gather", part, node.inputs[1]) if part and len(part.shape or ()) else part
        for part in parts
    ]
    _rescale(node, *rows)


def _stored_levels(graph: ir.Graph, value: ir.Value | None) -> list[Any]:
    """A dequantized weight's levels, scales and any zero points, shaped to broadcast."""
    node = value.producer() if value else None
    if node is None or node.op_type != ops.DEQUANTIZE or node.attributes.get_int("block_size"):
        return []
    levels, scale, zero_point = (constant(ops.input_of(node, n)) for n in range(3))
    if levels is None or scale is None:
        return []
    shape = [1] * levels.ndim
    shape[node.attributes.get_int("axis", 1) % levels.ndim] = -1
    found: list[Any] = [node.inputs[0], None, None]
    for position, array in ((1, scale), (2, zero_point)):
        if array is not None and array.any():
            array = array.astype(np.float32).reshape(shape if array.size > 1 else ())
            found[position] = store(graph, f"{node.outputs[0].name}_{position}", array)
    return found


def _rescale(old: Any, levels: ir.Value, scale: Any, zero_point: Any) -> None:
    """Replaces the node `old` with Cast, Sub and Mul. The Mul keeps its name and metadata."""
    value = insert(old, "Cast", levels, to=ir.DataType.FLOAT)
    if zero_point is not None:
        value = insert(old, "Sub", value, zero_point)
    rewrite(old, "Mul", value, scale)


def _keep_integer(graph: ir.Graph, node: ir.Node) -> None:
    """Keeps a linear layer on an integer kernel.

    onnxruntime runs a Gemm in float if its bias is float, or if a ReLU follows it without a
    quantizer. It turns a MatMul and an Add into a Gemm when it knows the number of rows.
    """
    given: Any = ops.before(node.inputs[0], _MOVERS)  # type: ignore[arg-type]
    is_dynamic = constant(given.producer().inputs[1]) is None
    if is_dynamic and node.op_type == "Gemm" and ops.input_of(node, 2):
        product = insert(node, "Gemm", *node.inputs[:2]).producer()
        product.attributes.update(node.attributes)
        if LAYER_ID_KEY in node.metadata_props:
            product.metadata_props[LAYER_ID_KEY] = node.metadata_props[LAYER_ID_KEY]
        product.name, node.name = node.name, f"{node.name}_bias_add"
        rewrite(node, "Add", product.outputs[0], node.inputs[2])
        return
    add = ops.sole_reader(node.outputs[0]) if node.op_type == "MatMul" else None
    if add and add.op_type == "Add":
        at = add.inputs.index(node.outputs[0])
        bias, shape = stored_weight(add.inputs[1 - at]), node.outputs[0].shape
        is_fixed = all(it.shape and it.shape.is_static() for it in nodes.real_inputs(graph))
        if not is_fixed and shape and len(shape) > 2 and not shape.is_static():
            if bias and bias.qparams:  # or each run would dequantize it
                name = f"{stored_source(add.inputs[1 - at]).name}_float"  # type: ignore[arg-type]
                add.replace_input_with(1 - at, store(graph, name, bias.values.numpy()))
            return
        if not (bias and bias.qparams):
            _hide_input(add, at)
            return
        node = add
    reader = ops.sole_reader(node.outputs[0])
    if reader and reader.op_type in ("Relu", "Clip"):
        users = [user.op_type for user in nodes.readers(reader.outputs[0])]
        if users != [ops.QUANTIZE] or reader.outputs[0].is_graph_output():
            _hide_input(reader, 0)


def _dequantize_once(quantize: ir.Node) -> None:
    """Gives all float readers one dequantized value. With one for each reader, onnxruntime no
    longer recognises a float GELU, SiLU or norm, whose parts must read the same tensor."""
    results = (node.outputs[0] for node in quantize.successors() if node.op_type == ops.DEQUANTIZE)
    uses = [use for value in results for use in value.uses() if _takes_floats(use.node, quantize)]
    if len(uses) > 1:
        first, position = min(uses, key=lambda use: quantize.graph.index(use.node))  # type: ignore[union-attr]
        _hide_input(first, position)
        for node, at in uses:
            node.replace_input_with(at, first.inputs[position])


def _takes_floats(node: ir.Node, quantize: ir.Node) -> bool:
    if node.graph is not quantize.graph or node.op_type in (*ops.SHAPE_READERS, "Sum"):
        return False
    if node.op_type in nodes.WEIGHTED_OPS:
        return not nodes.has_quantized_weights(node)
    writers = (value.producer() for value in node.inputs if value and constant(value) is None)
    is_rounded = all(writer and writer.op_type == ops.DEQUANTIZE for writer in writers)
    return not (is_rounded and _is_rounded_next(node.outputs[0]))


def _keep_from_the_norm(add: ir.Node) -> None:
    """Stops onnxruntime from fusing a residual add with its layer norm, which is three times
    slower. It fuses only if both terms' dynamic axes have the same names, so one term's are
    renamed."""
    value: Any = add.inputs[0]
    is_normed = any(it.op_type in ("LayerNormalization", "ReduceMean") for it in add.successors())
    if is_normed and value.producer() and value.shape and not value.is_graph_output():
        value.shape = ir.Shape(
            [n if isinstance(n, int) else n.value and f"{n}'" for n in value.shape]
        )


def _hide_input(node: ir.Node, position: int) -> None:
    """Inserts a Sum of one tensor, which changes no value but stops onnxruntime from fusing across
    it."""
    given: Any = node.inputs[position]
    barrier = insert(node, "Sum", given)
    barrier.type, barrier.shape = given.type, given.shape
    node.replace_input_with(position, barrier)
