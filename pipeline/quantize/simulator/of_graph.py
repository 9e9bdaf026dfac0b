"""The simulator of a `torch.export` graph. Gradients flow through it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from pipeline.models.graph import nodes
from pipeline.models.graph.layer_graph import output_paths
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import is_dynamic, module_from_program, traced_again
from pipeline.models.graph.quantizers import qparams_at, with_observers_lowered
from pipeline.models.graph.weights import weight_names
from pipeline.models.layer_graph import WEIGHTED, Kind, Tap
from pipeline.models.layer_ids import layer_id_of, set_layer_id
from pipeline.quantize.simulator.parts import FloatWeights, Name, Op, Operands, Product, QuantSim
from pipeline.quantize.simulator.wiring import Rounding, Stored, wire

_Names = Mapping[tuple[Node, Node], str]  # a stored tensor's name, for one of its readers
_SCALE_KEEPING = frozenset(
    "max_pool1d max_pool2d max_pool3d flatten view reshape unsafe_view permute transpose "  # noqa: SIM905
    "squeeze unsqueeze clone contiguous slice".split()
)
_TYPES = {
    "cat": "Concat",
    "concat": "Concat",
    "sigmoid": "Sigmoid",
    "hardsigmoid": "HardSigmoid",
    "leaky_relu": "LeakyRelu",
    "matmul": "MatMul",
    "bmm": "MatMul",
    "relu": "Relu",
    "upsample_nearest2d": "Resize",
}
_aten = torch.ops.aten
_GATES = {"silu": _aten.sigmoid.default, "hardswish": _aten.hardsigmoid.default}
_FOR_ANY_LAYOUT: dict[Any, Callable[..., Tensor]] = {
    _aten.view.default: _aten.reshape.default,
    _aten._unsafe_view.default: _aten.reshape.default,
    _aten.view_as.default: _aten.reshape_as.default,
}
_BOUND_TO_A_LAYOUT = ("view", "strid", "reshape_alias", "storage", "resize", "3d")


def graph_sim(model: GraphModel, float_weights: FloatWeights) -> QuantSim:
    model = model.on("cpu")
    module = with_observers_lowered(model.module)
    if any(map(_writes_where_others_read, module.graph.nodes)):
        module = module_from_program(traced_again(module), {})
    if model.provenance.precision == "float":
        module = _with_gates_apart(module)
    graph, constants = module.graph, nodes.constant_nodes(module.graph)
    inputs = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    by_use, is_channels_last = weight_names(module), _allows_channels_last(graph)
    names = {source: name for (source, _), name in reversed(by_use.items())}

    def stored(node: Any) -> Stored | None:
        if node not in constants or not (node.op == "get_attr" or nodes.is_quantizer_node(node)):
            return None
        value, origin = _constant(node), _constant(nodes.source_of(node))
        qparams = qparams_at(node, constants) if nodes.is_dequantize(node) else None
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return Stored(value)
        exact = origin if node.op != "get_attr" and origin.is_floating_point() else None
        if exact is None and node in names and (qparams or value.ndim == 1):
            exact = float_weights(names[node])
        if exact is not None and exact.shape != value.shape:
            exact = None
        if is_channels_last and value.ndim == 4:  # otherwise each conv call would copy it
            value, exact = (t if t is None else _laid_out(t) for t in (value, exact))
        return Stored(value, exact, qparams)

    draft = QuantSim(
        source=module,
        inputs=list(inputs),
        feed=model.flat_inputs,
        fixed_batch_size=model.fixed_batch_size,
        constants={},
        ops=[_op(node, constants, by_use, is_channels_last) for node in calls],
        outputs=dict(output_paths(module)),
        taps={
            n: Tap(*s.key, s.output)
            for n in calls
            if (s := layer_id_of(n)) and s.output is not None
        },
        differentiable=True,
        sample_axes=_sample_axes(graph.nodes, inputs),
    )
    pairs = [n for n in calls if nodes.is_dequantize(n) and nodes.is_quantize(n.all_input_nodes[0])]
    return wire(draft, {n: _rounding(n, constants) for n in pairs if n not in constants}, stored)


def _constant(node: Node) -> Any:
    with torch.no_grad():
        value = nodes.constant_value(node)
    return value.detach() if isinstance(value, Tensor) else value


def _writes_where_others_read(node: Node) -> bool:
    if not nodes.mutates(node):
        return False
    target = node.all_input_nodes[0]
    return len(nodes.readers(target)) > 1 or nodes.op_kind(target) is Kind.MOVE


def _caller(node: Node, is_channels_last: bool = False) -> Callable[..., Any]:
    """The node as a function of its inputs' values, in their order."""
    function: Any = node.target
    if node.op == "call_module":
        function = nodes.attribute(node, function)
    elif node.op == "call_method":
        function = getattr(Tensor, function)
    elif function is torch.ops.aten.copy.default:
        function = nodes.differentiable_copy
    elif is_channels_last:
        function = _channels_last(node, function)
    reads, mutates = node.all_input_nodes, nodes.mutates(node)

    def call(*values: Any) -> Any:
        if mutates:
            values = (values[0].clone(), *values[1:])
        given = dict(zip(reads, values, strict=True)).__getitem__
        return function(*map_arg(node.args, given), **map_arg(node.kwargs, given))

    return call


def _op(node: Node, constants: set[Node], names: _Names, is_channels_last: bool) -> Op:
    layer_id, call, name = layer_id_of(node), _caller(node, is_channels_last), nodes.op_name(node)
    kind = Kind.LINEAR if name == "addmm" else nodes.op_kind(node)
    is_scaled_add = kind is Kind.ADD and node.kwargs.get("alpha", 1) != 1
    if is_scaled_add or (kind is Kind.ADD and not all(map(_is_float32, node.args[:2]))):
        kind = Kind.OTHER
    operands = _operands(node, kind, constants, names) if kind in WEIGHTED else None
    return Op(
        tuple(node.all_input_nodes),
        (node,),
        lambda *values: [call(*values)],
        members=layer_id.members if layer_id else (),
        kind=kind,
        operands=operands,
        product=_product(node, kind, operands) if operands else None,
        is_float32=_is_float32(node),
        keeps_scale=name in _SCALE_KEEPING or _type(node, kind) in ("Pad", "Resize"),
        type=_type(node, kind),
        table=0 if name == "embedding" and node.args[0] in constants else None,
        reads_shape_only=nodes.is_size(node),
    )


def _type(node: Node, kind: Kind) -> str:
    """The op's ONNX name. Empty for variants that have no integer kernel, or that create new
    values."""
    name = nodes.op_name(node)
    given = nodes.arguments(node) if hasattr(node.target, "_schema") else {}
    if kind is Kind.ADD or (name == "mul" and all(map(_is_float32, node.args))):
        return name.capitalize()
    if name in ("pad", "constant_pad_nd"):
        return (
            "Pad" if given.get("mode", "constant") == "constant" and not given.get("value") else ""
        )
    if name in ("max_pool1d", "max_pool2d", "max_pool3d"):  # with an axis less, it pools channels
        return "MaxPool" if node.meta["val"].ndim == int(name[-2]) + 2 else ""
    if name == "mean":
        axes = sorted(axis % 4 for axis in given.get("dim") or ())
        is_pool = given.get("keepdim") and node.meta["val"].ndim == 4 and axes == [2, 3]
    elif name == "adaptive_avg_pool2d":
        is_pool = set(given["output_size"]) == {1} and node.meta["val"].ndim == 4
    else:
        is_uneven = any(given.get("padding", ())) if name == "avg_pool2d" else True
        is_pool = not is_uneven and not given.get("ceil_mode") and not given.get("divisor_override")
    return "AveragePool" if is_pool else _TYPES.get(name, "")


def _with_gates_apart(module: GraphModule) -> GraphModule:
    """Splits SiLU and hardswish into a gate and a multiplication, each of which can be
    quantized."""
    if not any(nodes.op_name(node) in _GATES for node in module.graph.nodes):
        return module
    module = copy.deepcopy(module)
    for node in [node for node in module.graph.nodes if nodes.op_name(node) in _GATES]:
        with module.graph.inserting_before(node):
            gate = module.graph.call_function(_GATES[nodes.op_name(node)], node.args[:1])
        gate.meta = dict(node.meta)
        if layer_id := layer_id_of(node):
            set_layer_id(gate, replace(layer_id, output=None))
        node.target, node.args, node.kwargs = _aten.mul.Tensor, (node.args[0], gate), {}
    return nodes.tidy(module)


def _is_float32(node: Any) -> bool:
    value = nodes.source_of(node).meta.get("val") if isinstance(node, Node) else None
    return getattr(value, "dtype", None) is torch.float32


def _operands(node: Node, kind: Kind, constants: set[Node], names: _Names) -> Operands | None:
    """The positions of the op's operands. None unless it applies stored weights to the data."""
    given = nodes.arguments(node)
    roles, axis = ("input", "weight", "bias"), 0
    if "mat2" in given:  # GPT-2 writes its linears as an addmm, with the weight transposed
        roles, axis = ("mat1", "mat2", "self"), 1
    x, *stored = (given[role] for role in roles if given.get(role))
    if x in constants or not constants.issuperset(stored):
        return None
    if "mat2" in given and (node.kwargs or _constant(given["self"]).ndim != 1):
        return None
    place = node.all_input_nodes.index
    return Operands(
        place(x),
        place(stored[0]),
        place(stored[1]) if stored[1:] else None,
        axis if kind is not Kind.CONV_TRANSPOSE else 1 if given.get("groups", 1) == 1 else None,
        tuple(
            names.get((n, node)) if nodes.source_of(n).op == "get_attr" else None for n in stored
        ),
    )


def _product(node: Node, kind: Kind, operands: Operands) -> Product | None:
    if kind is not Kind.CONV:
        return Product(inputs_first=operands.output_axis == 1) if kind is Kind.LINEAR else None
    options = nodes.arguments(node)
    kernel = tuple(_constant(nodes.source_of(options["weight"])).shape[2:])

    def per_axis(option: str, default: int) -> tuple[int, ...]:
        value = options.get(option, [default])
        return tuple(value) * (len(kernel) // len(value))

    dilation = per_axis("dilation", 1)
    if isinstance(word := options.get("padding"), str):
        spans = [d * (k - 1) * (word == "same") for d, k in zip(dilation, kernel, strict=True)]
        padding = tuple((span // 2, span - span // 2) for span in spans)
    else:
        padding = tuple((side, side) for side in per_axis("padding", 0))
    return Product(kernel, per_axis("stride", 1), dilation, padding, options.get("groups", 1))


def _rounding(dequantize: Node, constants: set[Node]) -> Rounding:
    quantize = dequantize.all_input_nodes[0]
    source, qparams = quantize.all_input_nodes[0], qparams_at(quantize, constants)
    identity: Any = quantize.args[1:], dequantize.args[1:]
    if qparams and qparams.low is not None and qparams.scale is not None and qparams.axis is None:
        if identity[0] == identity[1]:
            return Rounding(source, qparams.fake_quantize, qparams, identity)
    else:
        qparams = None
    there, back = _caller(quantize), _caller(dequantize)
    count = len(quantize.all_input_nodes) - 1

    def on(x: Tensor, *parameters: Any) -> Tensor:
        return back(there(x, *parameters[:count]), *parameters[count:])

    parameters = (*quantize.all_input_nodes[1:], *dequantize.all_input_nodes[1:])
    return Rounding(source, on, qparams, identity, parameters)


def _sample_axes(graph_nodes: Iterable[Node], inputs: Sequence[Node]) -> dict[Name, int]:
    """The batch axis of each tensor, where the export has a dynamic batch size."""
    lengths = [node.meta["val"].shape[0] for node in inputs if node.meta["val"].ndim]
    batch = {length.node.expr for length in lengths if is_dynamic(length)}
    found: dict[Name, int] = {}
    for node in graph_nodes:
        shape = getattr(node.meta.get("val"), "shape", ())
        axes = [axis for axis, n in enumerate(shape) if is_dynamic(n) and n.node.expr in batch]
        if len(axes) == 1:
            found[node] = axes[0]
    return found


def _allows_channels_last(graph: Graph) -> bool:
    """Whether no result depends on the memory layout. Channels-last makes 2-D convs a third
    faster."""
    calls = [node for node in graph.nodes if node.op.startswith("call_")]
    if not all(map(_is_transparent, calls)):
        return False
    others = (nodes.op_name(node) for node in calls if node.target not in _FOR_ANY_LAYOUT)
    return not any(part in name for name in others for part in _BOUND_TO_A_LAYOUT)


def _is_transparent(node: Node) -> bool:
    """Whether the op is a known one. A submodule, a branch or a user's operator may depend on the
    layout."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in ("aten", "quantized_decomposed")
    return node.op == "call_function" and node.target.__module__ in ("_operator", "math")


def _channels_last(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function to call for this node when tensors are channels-last."""
    if node.target not in (_aten.conv2d.default, _aten.conv2d.padding):
        return _FOR_ANY_LAYOUT.get(function, function)

    def conv(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(_laid_out(x) if x.ndim == 4 else x, *args, **kwargs)

    return conv


def _laid_out(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
