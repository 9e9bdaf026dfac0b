"""The simulator of a float or QDQ ONNX file. It runs node by node, in float."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.models.layer_graph import WEIGHTED, Key, Kind, Tap
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant, qparams_of, stored_tensor
from pipeline.models.onnx.quantizers import meant_bounds
from pipeline.models.onnx.units import before_quantizers, stored_original, stored_source
from pipeline.models.onnx.weights import layer_weights_by_source, operand_weight, stored_weight
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.simulator.onnx_calls import NodeRunner, to_torch
from pipeline.quantize.simulator.onnx_functions import pads_of
from pipeline.quantize.simulator.parts import FloatWeights, Name, Op, Operands, Product, QuantSim
from pipeline.quantize.simulator.wiring import Rounding, Stored, wire

_SCALE_KEEPING = (
    "MaxPool",
    "Flatten",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Identity",
    "Slice",
)
_DYNAMIC = QuantParams.of("uint8", dynamic=True, divides=True)
_FUSED_AFTER = ("Add", "Relu", "Clip")
_KINDS = {
    "Conv": Kind.CONV,
    "ConvTranspose": Kind.CONV_TRANSPOSE,
    "Gemm": Kind.LINEAR,
    "MatMul": Kind.LINEAR,
    "Add": Kind.ADD,
    "Relu": Kind.RELU,
}


def onnx_sim(model: OnnxModel, float_weights: FloatWeights) -> QuantSim:
    model.require_onnx("a simulation")
    graph, weights = model.graph, model.stored_weights()
    may_lack_clips = not model.provenance.recipe
    _require_qdq(graph)
    runner, on_data = (
        NodeRunner(model.proto, model.on_onnxruntime().backend),
        dict(nodes.data_nodes(graph)),
    )
    named = {weight.source: (name, weight) for name, weight in list(weights.items())[::-1]}
    named = dict(layer_weights_by_source(graph)) | named

    def stored(value: Any) -> Stored | None:
        writer, array = value.producer(), constant(value)
        is_rounded = writer and writer.op_type == ops.DEQUANTIZE and writer not in on_data
        own = stored_weight(value) if is_rounded else None
        if packed := [n for n in value.consumers() if _is_packed(n) and n.inputs[1] is value]:
            own = operand_weight(packed[0], 1)
        if own is None and array is None:
            return None
        tensor = own.values if own else to_torch(array)
        qparams = own.qparams if own else None
        origin = constant(before_quantizers(value)) if own else None
        # A float weight, quantized at load time.
        if origin is not None and origin.dtype.kind == "f":
            return Stored(tensor, to_torch(origin), qparams)
        name, listed = named.get(stored_source(value), (None, None))
        exact = float_weights(name) if name and (own or tensor.ndim == 1) else None
        return Stored(tensor, None if exact is None else _laid_out(exact, listed, tensor), qparams)

    draft = QuantSim(
        source=graph,
        inputs=list(nodes.real_inputs(graph)),
        feed=model.flat_inputs,
        fixed_batch_size=model.fixed_batch_size,
        constants={},
        ops=[_op(node, runner, node in on_data) for node in graph],
        outputs=dict(zip(model.output_paths, nodes.real_outputs(graph), strict=True)),
        taps={
            value: Tap(*nodes.layer_id_of(node).key, path)
            for node in on_data
            for path, value in nodes.layer_outputs(node).items()
        },
        may_lack_clips=may_lack_clips,
    )
    pairs = ((node, _rounding(node, may_lack_clips)) for node in on_data if _ends_a_pair(node))
    sim = wire(draft, {node.outputs[0]: rounding for node, rounding in pairs}, stored)
    sim.real_kernel = partial(_real_kernels, sim, NodeRunner(model.proto, model.backend))
    return sim


def _require_qdq(graph: ir.Graph) -> None:
    for node in ir.traversal.RecursiveGraphIterator(graph):
        is_simulated = ops.is_quantizer(node) or (
            _is_packed(node) and node.graph is graph and operand_weight(node, 1)
        )
        if ops.involves_quantization(node) and not is_simulated:
            raise InputError(
                f"its {node.op_type} is an integer operator, so its quantizers cannot be switched "
                "off one by one. Quantize the model statically in the QDQ format, or use "
                "featuremap_similarity for each layer's own error."
            )
        if ops.is_quantizer(node) and node.graph is not graph:
            raise InputError(
                "it has quantizers inside an If, a Loop or a Scan, which cannot be switched off "
                "one by one. Use featuremap_similarity for each layer's own error."
            )


def _is_packed(node: ir.Node) -> bool:
    """Whether the node is a MatMul on float inputs that dequantizes its own low-bit weight."""
    return node.op_type in ops.PACKED_WEIGHTS and ops.plain_op(node) == "MatMul"


def _laid_out(exact: Tensor, listed: Any, own: Tensor) -> Tensor | None:
    """`exact` in the layout of `own`. It comes in that of `listed`, which is `own` as torch stores
    it."""
    if exact.shape != listed.shape or exact.numel() != own.numel():
        return None
    if own.ndim == 2 and own.T.shape == exact.shape:
        gaps = [(listed.values - each).norm() for each in (own.T, own) if each.shape == exact.shape]
        exact = exact.T if gaps[0] < min(gaps[1:], default=torch.inf) else exact
    return exact.reshape(own.shape).to(own.dtype).contiguous()


def _reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs read."""
    inner = ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]
    values = (value for part in inner for value in part.inputs)
    return list(dict.fromkeys(v for v in values if v is not None and v.graph is node.graph))


def _op(node: ir.Node, runner: NodeRunner, is_on_data: bool) -> Op:
    reads = _reads(node)
    has_layer = is_on_data and not ops.is_quantizer(node) and LAYER_ID_KEY in node.metadata_props
    operands = _operands(node) if is_on_data else None
    call: Any = None
    if _is_packed(node):
        reads = list(filter(None, (ops.operand(node, position).value for position in range(3))))
        call = lambda x, weight, bias=0: [x @ weight.to(x.dtype) + bias]  # noqa: E731

    def lazily(*values: Any) -> list[Any]:  # most nodes on constants are never run
        nonlocal call
        call = call or (runner.differentiable if is_on_data else runner.of_node)(node, reads)
        return call(*values)

    return Op(
        tuple(reads),
        tuple(value for value in node.outputs if value.name),
        lazily,
        members=nodes.layer_id_of(node).members if has_layer else (),
        kind=kind_of(node),
        operands=operands,
        product=_product(node, operands) if operands else None,
        is_float32=node.outputs[0].dtype in (None, ir.DataType.FLOAT),
        keeps_scale=node.op_type in _SCALE_KEEPING
        or (node.op_type, len(node.inputs)) == ("Sum", 1)
        or type_of(node) in ("Pad", "Resize"),
        type=type_of(node),
        table=0 if _is_lookup(node) else None,
        reads_shape_only=node.op_type in ops.SHAPE_READERS,
        node_name=node.name,
    )


def type_of(node: ir.Node) -> str:
    """The node's type. Empty for variants that have no integer kernel, or that create new
    values."""
    options, name = node.attributes, "" if node.domain else node.op_type
    if name == "GlobalAveragePool" or is_global_mean(node):
        return "AveragePool"
    if name == "Pad":
        fill, mode = ops.input_of(node, 2), options.get_string("mode", "constant")
        is_plain = mode == "constant" and not (fill and np.any(constant(fill) != 0))
    elif name == "Resize":
        is_plain = options.get_string("mode", "nearest") == "nearest"
    elif name == "AveragePool":
        is_plain = not any(options.get_ints("pads", [])) and not options.get_int("ceil_mode")
    elif name == "HardSigmoid":
        is_plain = options.get_float("alpha", 0.2) > 0.166 and options.get_float("beta", 0.5) == 0.5
    else:
        is_plain = True
    return name if is_plain else ""


def is_global_mean(node: ir.Node) -> bool:
    """A ReduceMean that does the work of a GlobalAveragePool."""
    if node.op_type != "ReduceMean" or not node.attributes.get_int("keepdims", 1):
        return False
    axes: Any = constant(ops.input_of(node, 1))
    axes = node.attributes.get_ints("axes", []) if axes is None else axes.tolist()
    shapes = (value.shape for value in (node.inputs[0], node.outputs[0]) if value)
    rank = next((len(shape) for shape in shapes if shape is not None), 0)
    return rank == 4 and sorted(axis % rank for axis in axes) == [2, 3]


def _is_lookup(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis"):
        return False
    table = stored_tensor(stored_original(node.inputs[0])) if node.inputs[0] else None
    return table is not None and len(table.shape) == 2


def kind_of(node: ir.Node) -> Kind:
    if node.op_type != "Clip":
        return Kind.OTHER if node.domain else _KINDS.get(node.op_type, Kind.OTHER)
    bounds = (constant(value) if value else None for value in node.inputs[1:])
    return Kind.RELU6 if [None if b is None else b.item() for b in bounds] == [0, 6] else Kind.OTHER


def _operands(node: ir.Node) -> Operands | None:
    kind, options = kind_of(node), node.attributes
    if kind not in WEIGHTED or options.get_int("transA"):
        return None
    stored = list(filter(None, node.inputs[1:]))
    weight, *bias = map(stored_weight, stored)
    is_scaled = any(options.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if weight is None or None in bias or is_scaled:
        return None
    axis: int | None = 0
    if kind is Kind.CONV_TRANSPOSE:
        axis = 1 if options.get_int("group", 1) == 1 else None
    elif kind is Kind.LINEAR:
        if len(weight.shape) != 2:
            return None
        axis = int(not options.get_int("transB"))
    own = nodes.layer_id_of(node).parameters
    names = [own.weight, *filter(None, [own.bias])] if own else [v.name for v in stored]
    has_bias = bool(bias and bias[0] and len(bias[0].shape) == 1)
    return Operands(0, 1, 2 if has_bias else None, axis, tuple(names))


def _product(node: ir.Node, operands: Operands) -> Product | None:
    options = node.attributes
    if node.op_type in ("Gemm", "MatMul"):
        return Product(inputs_first=operands.output_axis == 1)
    if node.op_type != "Conv":
        return None
    weight: Any = stored_weight(node.inputs[1])
    kernel = tuple(weight.shape[2:])
    rank = len(kernel)
    stride, dilation = (tuple(options.get_ints(n, [1] * rank)) for n in ("strides", "dilations"))
    shape = before_quantizers(node.inputs[0]).shape  # type: ignore[arg-type]
    given = {name: item.value for name, item in options.items()}
    pads = pads_of(shape[2:] if shape else [None] * rank, kernel, given)
    if pads is None:
        return None
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return Product(kernel, stride, dilation, padding, options.get_int("group", 1))


def _ends_a_pair(node: ir.Node | None) -> bool:
    if node is None or node.op_type != ops.DEQUANTIZE or node.inputs[0] is None:
        return False
    writer = node.inputs[0].producer()
    if writer and writer.op_type == ops.DYNAMIC_QUANTIZE:
        return tuple(node.inputs) == tuple(writer.outputs)
    return (
        writer is not None
        and writer.op_type == ops.QUANTIZE
        and all(map(qparams_of, (writer, node)))
    )


def _rounding(dequantize: ir.Node, may_lack_clips: bool) -> Rounding:
    quantize: Any = dequantize.inputs[0].producer()  # type: ignore[union-attr]
    if quantize.op_type == ops.DYNAMIC_QUANTIZE:
        return Rounding(quantize.inputs[0], _DYNAMIC.fake_quantize, None, quantize)
    there, back = qparams_of(quantize), qparams_of(dequantize)
    assert there is not None and back is not None

    def on(x: Tensor) -> Tensor:
        return back.dequantize(there.quantize(x)).to(x.dtype)

    identity = tuple(
        (*(end.numpy().tobytes() for end in qparams.ends), qparams.dtype)
        for qparams in (there, back)
    )
    is_plain = there.axis is None and there.is_integer
    source = quantize.inputs[0]
    bounds = meant_bounds(before_quantizers(source), there)
    writer = source.producer()
    if not may_lack_clips or (writer is not None and writer.op_type in ("Relu", "Clip")):
        bounds = None, None
    return Rounding(source, on, there if is_plain else None, identity, bounds=bounds)


def _real_kernels(sim: QuantSim, runner: NodeRunner, key: Key) -> dict[Name, Op]:
    """Ops that run a layer on onnxruntime's real kernels. Each conv or linear is cut out together
    with its quantizers, so that onnxruntime fuses them."""
    switches = {switch.source: switch for switch in sim.activations if switch.by_writer}
    changes: dict[Name, Op] = {}
    for op in (op for op in sim.products if op.key == key):
        end: Any = op.writes[0]
        first = end.producer().inputs[0].producer()
        if not _ends_a_pair(first):
            continue
        while len(readers := nodes.readers(end)) == 1 and _joins(readers[0], op):
            end = readers[0].outputs[0]
        name = switches[end].name if end in switches else end
        if end in switches:
            end = nodes.readers(nodes.readers(end)[0].outputs[0])[0].outputs[0]
        start = first.inputs[0].producer().inputs[0]
        call = runner.of_graph(*_between(start, end), [start.name], [end.name])
        changes[name] = Op(op.reads[:1], (name,), call)
    return changes


def _joins(node: ir.Node, product: Op) -> bool:
    takes_constants = sum(stored_weight(value) is None for value in node.inputs if value) == 1
    keys = [member.key for member in product.members]
    return node.op_type in _FUSED_AFTER and takes_constants and nodes.layer_id_of(node).key in keys


def _between(start: ir.Value, end: ir.Value) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    found: dict[ir.Node, onnx.NodeProto] = {}
    stored: dict[ir.Value, onnx.TensorProto] = {}

    def take(value: ir.Value) -> None:
        if (array := constant(value)) is not None:
            stored[value] = onnx.numpy_helper.from_array(array, value.name)
        elif value is not start and (node := value.producer()) and node not in found:
            for operand in filter(None, node.inputs):
                take(operand)
            found[node] = ir.serde.serialize_node(node)

    take(end)
    return list(found.values()), list(stored.values())
