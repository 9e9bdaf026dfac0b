"""Turns a graph module into an `ExportedProgram` without tracing it again.

The graph came from `torch.export`, so its nodes still hold their shapes. Its stored tensors only
have to become inputs, and the quantizers that were inserted since then need shapes.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signature
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from pipeline.models.graph import nodes

_ORDER = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def can_lift(module: GraphModule) -> bool:
    """Whether the graph is pure arithmetic on plain tensors, with shapes from one trace on the
    CPU."""
    modes = set()
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op == "get_attr":
            is_plain = type(nodes.constant_value(node)) in (Tensor, nn.Parameter)
        elif node.op == "call_function":
            is_op = isinstance(node.target, torch._ops.OpOverload) and not nodes.mutates(node)
            is_python = getattr(node.target, "__module__", "") == operator.add.__module__
            is_plain = (is_op or is_python) and not node.meta.get("unbacked_bindings")
        elif node.op == "output":
            is_plain = not any(map(nodes.is_size, node.all_input_nodes))
        else:
            is_plain = node.op == "placeholder"
        if not is_plain or (isinstance(value, Tensor) and value.device.type != "cpu"):
            return False
        if isinstance(value, Tensor) and node.op != "get_attr":
            modes.add(getattr(value, "fake_mode", None))
    return len(modes) == 1 and None not in modes


def lift(module: GraphModule, example_inputs: Any) -> ExportedProgram:
    """Builds a program that shares the module's tensors. It has no guards on dynamic lengths."""
    # Imported late, since that takes two seconds.
    from torch._export.verifier import TrainingIRVerifier

    graph = Graph()
    inputs = module.graph.find_nodes(op="placeholder")
    fake_mode = inputs[0].meta["val"].fake_mode
    copies: dict[Node, Node] = {}
    specs: list[InputSpec] = []
    state: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    for target, (kind, persistent, readers) in _stored(module).items():
        tensor, name = nodes.constant_value(readers[0]), readers[0].name
        (state if persistent else constants)[target] = tensor
        placeholder = graph.placeholder(name)
        placeholder.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
        copies.update(dict.fromkeys(readers, placeholder))
        is_buffer = kind is InputKind.BUFFER
        specs.append(
            InputSpec(kind, _argument(placeholder), target, persistent if is_buffer else None)
        )
    for node in inputs:
        copies[node] = graph.node_copy(node)
        copies[node].target = copies[node].name
        specs.append(InputSpec(InputKind.USER_INPUT, _argument(copies[node]), None))
    with fake_mode, torch.no_grad():
        for node in module.graph.nodes:
            if node.op == "call_function":
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                copy.meta.setdefault("nn_module_stack", {})  # or the ONNX exporter warns
                if "val" not in copy.meta or nodes.is_quantizer_node(node):
                    copy.meta["val"] = _example_value(copy)
    outputs = map_arg(tuple(nodes.output_nodes(module.graph)), copies.__getitem__)
    graph.output(outputs)

    output_specs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(item), None) for item in outputs]
    names = module.graph._codegen.pytree_info.orig_args  # type: ignore[attr-defined]
    trees: Any = module._in_spec, module._out_spec
    call = ModuleCallSignature([], [], trees[0], trees[1], list(names))
    lengths = (length for node in inputs for length in node.meta["val"].shape)
    symbols = {s for n in lengths if isinstance(n, torch.SymInt) for s in n.node.expr.free_symbols}
    program = ExportedProgram(
        root=nn.Module(),
        graph=graph,
        graph_signature=signature.ExportGraphSignature(specs, output_specs),
        state_dict=state,
        range_constraints={symbol: ValueRanges(2, int_oo) for symbol in sorted(symbols, key=str)},
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=example_inputs,
        constants=constants,
        verifiers=[TrainingIRVerifier],
    )
    program._guards_code = []  # the trace's guards include some that proved harmless
    return program


def _example_value(node: Node) -> Any:
    given = node.all_input_nodes[0] if node.all_input_nodes else node
    if nodes.is_dequantize(node) and nodes.is_quantize(given) and not node.kwargs:
        before = given.all_input_nodes[0].meta["val"]
        if before.dtype is torch.float32:  # each call on fake tensors takes a millisecond
            return before
    args, kwargs = map_arg((node.args, node.kwargs), lambda read: read.meta["val"])
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _stored(module: GraphModule) -> dict[str, tuple[InputKind, bool, list[Node]]]:
    """Each stored tensor's kind, whether it is in the state_dict, and the nodes that fetch it."""
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    persistent = module.state_dict(keep_vars=True).keys()
    found: dict[str, tuple[InputKind, bool, list[Node]]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        name = str(node.target)
        kind = _ORDER[1 if name in buffers else 0 if name in persistent else 2]
        found.setdefault(name, (kind, name in persistent, []))[2].append(node)
    return dict(sorted(found.items(), key=lambda item: _ORDER.index(item[1][0])))


def _argument(item: Any) -> Any:
    if isinstance(item, Node):
        return signature.TensorArgument(item.name)
    return signature.ConstantArgument("", item)
