"""Reads the nodes of an exported graph: which op, which quantizer, which constant."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from pipeline.models.base import along
from pipeline.models.layer_graph import Kind
from pipeline.models.naming import function_name, kind_of
from pipeline.models.state import fake_quantizer_scale, is_quantizer

FOLDED_PREFIX = "_folded_"  # marks a stored tensor that replaces a layer's own
OFFSET_PREFIX = "_rounding_offset_"  # marks a correction to a weight or bias


def op_name(node: Node) -> str:
    """`add` for aten.add.Tensor and aten.add_.Tensor. Empty for a node that calls no function."""
    return function_name(getattr(node.target, "__name__", "")) if node.op == "call_function" else ""


def called_function(node: Node) -> str:
    """The torch function that the model's code called. It may have become several ops."""
    if "torch_fn" not in node.meta:
        return op_name(node)
    return function_name(node.meta["torch_fn"][0].rpartition("_")[0])


def op_kind(node: Node) -> Kind:
    return kind_of(op_name(node), node.args, node.kwargs)


def arguments(node: Node) -> dict[str, Any]:
    """An aten call's arguments under the names in its schema."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def mutates(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def is_composite(op: Any) -> bool:
    """Whether torch defines the op by other ops. If so, it may return its input as an undeclared
    alias."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def writes_in_place(module: GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return any(mutates(node) for graph in graphs for node in graph.nodes)


def gives_tensors(node: Node) -> bool:
    """Whether a node yields data. Size arithmetic, assertions and dynamic scales do not."""
    origin = node.all_input_nodes[0] if node.target is operator.getitem else node
    if op_name(origin).startswith("choose_qparams"):
        return False
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(item, Tensor) for item in values)


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def is_quantize(node: Node) -> bool:
    return op_name(node) in ("quantize_per_tensor", "quantize_per_channel")


def is_dequantize(node: Node) -> bool:
    return op_name(node) in ("dequantize_per_tensor", "dequantize_per_channel")


def is_quantizer_node(node: Node) -> bool:
    if node.op == "call_module":
        return is_quantizer(_module_of(node))
    return is_quantize(node) or is_dequantize(node) or is_offset(node)


def is_offset(node: Node) -> bool:
    """Whether the node corrects a weight or bias. It counts as a quantizer, and is removed with
    them."""
    if node.target is not torch.ops.aten.add.Tensor or not isinstance(node.args[1], Node):
        return False
    return node.args[1].op == "get_attr" and str(node.args[1].target).startswith(OFFSET_PREFIX)


def source_of(node: Node) -> Node:
    """The node that a chain of quantizers starts from."""
    while is_quantizer_node(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> list[Node]:
    """The nodes that read this node's values, and not just its shape."""
    return [
        user
        for user in node.users
        if user.op == "output" or is_quantizer_node(user) or gives_tensors(user)
    ]


def after_quantizer(node: Node) -> list[Node]:
    """The nodes that hold this value once quantized, if one quantizer feeds every reader."""
    users = readers(node)
    if not users or not all(map(is_quantizer_node, users)):
        return [node]
    if len({(_module_of(u) if u.op == "call_module" else u.args[1:]) for u in users}) > 1:
        return [node]
    results = [result for u in users for result in (readers(u) if is_quantize(u) else [u])]
    return results or [node]


def scale_at(node: Node) -> Tensor | None:
    """The scale of a dequantize or fake-quantize node, unless it is computed at run time."""
    if node.op == "call_module":
        return fake_quantizer_scale(_module_of(node))
    if not is_dequantize(node):
        return None
    scale = node.args[1]
    if isinstance(scale, Node):
        return attribute(node, str(scale.target)) if scale.op == "get_attr" else None
    return torch.tensor(scale, dtype=torch.float64)


def broadcast_scale(node: Node, values: Tensor) -> Tensor | None:
    scale = scale_at(node)
    if scale is None or scale.numel() == 1:
        return scale
    axis = _module_of(node).ch_axis if node.op == "call_module" else arguments(node)["axis"]
    return along(scale, values, axis)


def data_nodes(graph: Graph, inputs: Iterable[Node]) -> set[Node]:
    """The nodes whose values depend on the model's inputs."""
    data = set(inputs)
    for node in graph.nodes:
        carries_values = gives_tensors(node) or is_quantizer_node(node)
        if carries_values and data.intersection(node.all_input_nodes):
            data.add(node)
            target = node.all_input_nodes[0] if mutates(node) else None
            while target is not None:  # a write through a view reaches the viewed tensor
                data.add(target)
                is_view = op_kind(target) is Kind.MOVE and target.all_input_nodes
                target = target.all_input_nodes[0] if is_view else None
    return data


def constant_nodes(graph: Graph) -> set[Node]:
    """The nodes that can be computed from stored tensors alone."""
    constants: set[Node] = set()
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    return constants


def constant_value(node: Node) -> Any:
    if node.op == "get_attr":
        return attribute(node, str(node.target))
    function = _module_of(node) if node.op == "call_module" else node.target
    assert callable(function)
    return function(*map_arg(node.args, constant_value), **map_arg(node.kwargs, constant_value))


def attribute(node: Node, name: str) -> Any:
    return operator.attrgetter(name)(node.graph.owning_module)


def output_nodes(graph: Graph) -> list[Any]:
    """The graph's flat outputs. Some may be None or other constants."""
    outputs = graph.output_node().args[0]
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def tidy(module: GraphModule) -> GraphModule:
    """Drop dead nodes and the stored tensors that nothing reads any more."""
    module.graph.eliminate_dead_code()
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for path, owner in module.named_modules():
        if is_quantizer(owner) or (path and isinstance(owner, GraphModule)):
            continue
        stored = [*owner.named_parameters(recurse=False, remove_duplicate=False)]
        stored += owner.named_buffers(recurse=False, remove_duplicate=False)
        for name, _ in stored:
            if (f"{path}.{name}" if path else name) not in read:
                delattr(owner, name)
    module.recompile()
    return module


def differentiable_copy(target: Tensor, source: Tensor, *_: Any) -> Tensor:
    """`aten.copy`, which an assignment to a slice becomes, has no derivative of its own."""
    return source.to(target.dtype).expand_as(target).clone()


def store(module: GraphModule, reader: Node, name: str, value: Tensor, trains: bool = True) -> Node:
    """Stores a new tensor and returns its node. An old one is never edited, as it may be tied."""
    target = name.replace(".", "_")
    while hasattr(module, target) and not getattr(module, target).equal(value):
        target += "_"
    if trains:
        module.register_parameter(target, torch.nn.Parameter(value))
    else:
        module.register_buffer(target, value)
    with module.graph.inserting_before(reader):
        node = module.graph.get_attr(target)
    if "val" in reader.meta:
        node.meta["val"] = reader.meta["val"].fake_mode.from_tensor(value, static_shapes=True)
    return node


def _module_of(node: Node) -> Any:
    return attribute(node, str(node.target))
