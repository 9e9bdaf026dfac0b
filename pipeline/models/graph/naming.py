"""Gives the nodes of an exported graph their layer ids, from the module stacks torch records."""

from __future__ import annotations

import copy
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Graph, GraphModule, Node

from pipeline.models.graph.nodes import (
    FOLDED_PREFIX,
    arguments,
    called_function,
    data_nodes,
    gives_tensors,
    is_quantizer_node,
    op_kind,
    op_name,
    readers,
    source_of,
)
from pipeline.models.layer_graph import WEIGHTED, Key, Kind, Member, Parameters
from pipeline.models.layer_ids import LayerId, layer_id_of, mark_output, set_layer_id
from pipeline.models.naming import Frame, Naming, Operation, kind_of, parameters_of
from pipeline.models.source_lines import traced_line

_LSTM_OUTPUTS = ("0", "1.0", "1.1")
_REWRITE_WRAPPER = "pt2e.export_utils.WrapperModule"
# The names that folding and conversion give to a tensor in place of its own.
_LOST_NAME = re.compile(rf"^(_frozen_param|{FOLDED_PREFIX})|weight_bias$")
_Call = tuple[tuple[Frame, ...], object]  # the module stack, and torch's id of the function call


def name_layers(graph: Graph, stored: Mapping[Node, str], aliases: Mapping[str, str]) -> None:
    """Sets the layer id of each node.

    `stored` has the names of the nodes that are weights. `aliases` maps a shared module's later
    paths to its first.
    """
    inputs = [node for node in graph.find_nodes(op="placeholder") if node not in stored]
    data = data_nodes(graph, inputs)
    calls = _function_calls(graph, stored, aliases)
    operations = {}
    for (stack, _), nodes in calls.items():
        function = called_function(nodes[0])
        kind = kind_of(function, nodes[0].args, nodes[0].kwargs)
        operations[Operation(stack, function, kind, not data.isdisjoint(nodes))] = nodes
    naming = Naming(list(operations))
    layers: dict[Member, list[Node]] = defaultdict(list)
    frames: dict[Node, Frame] = {}
    for operation, nodes in operations.items():
        layers[naming.member_of(operation)] += nodes
        frames.update(dict.fromkeys(nodes, operation.stack[-1]))
    for member, nodes in layers.items():
        _bypass_casts_of_inputs(nodes)
        for node in nodes:
            parameters = _parameters(node, member, frames[node], stored) if node in data else None
            is_own = member.is_module and not frames[node].type.startswith("torch.")
            line = traced_line(node.meta.get("stack_trace") or "", is_own)
            source = str(line) if line else None
            set_layer_id(node, LayerId((member,), parameters=parameters, source=source))
        for node, path in _output_paths(member, nodes).items():
            mark_output(node, path)


def marked_outputs(graph: Graph) -> dict[tuple[Key, str], str]:
    """Notes which op gives each layer's output. Call it before a pass that may split ops."""
    layer_ids = ((layer_id_of(node), node) for node in graph.nodes)
    return {(s.key, s.output): op_name(node) for s, node in layer_ids if s and s.output is not None}


def settle_outputs(graph: Graph, ops_before: Mapping[tuple[Key, str], str]) -> None:
    """Keeps the output mark only on the right piece of a split op, since every piece inherits
    it."""
    pieces: dict[tuple[Key, str], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        layer_id = layer_id_of(node)
        if layer_id and layer_id.output is not None:
            pieces[layer_id.key, layer_id.output].append(node)
    for (key, path), marked in pieces.items():
        tensors = [tensor for node in marked for tensor in _first_tensor(node)]
        # An in-place op on a view is followed by pieces that write the result back.
        same_op = [node for node in tensors if op_name(node) == ops_before.get((key, path))]
        for node in marked:
            mark_output(node, None)
        for node in (same_op or tensors)[-1:]:
            mark_output(node, path)


def _first_tensor(node: Node) -> list[Node]:
    """batch_norm and others become ops that return their result first, and statistics after."""
    if _is_lone_tensor(node):
        return [node]
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]


def _function_calls(
    graph: Graph, stored: Mapping[Node, str], aliases: Mapping[str, str]
) -> dict[_Call, list[Node]]:
    """Nodes grouped by the Python-level torch call that made them."""
    seen_calls: dict[str, dict[str, int]] = defaultdict(dict)
    calls: dict[_Call, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op != "call_function" or is_quantizer_node(node) or not gives_tensors(node):
            continue
        origin = node.all_input_nodes[0] if node.target is operator.getitem else node
        modules = _module_stack(origin, stored)
        if modules is None:
            continue
        stack = [Frame("", "", 0)]
        for key, (path, type_name) in modules.items():
            if path:
                path = aliases.get(path, path)
                # Repeated calls are keyed `path@1`, `path@2`, but each alias counts on its own.
                suffix = key.rpartition("@")[2] if "@" in key else ""
                call = max(len(seen_calls[path]), int(suffix) if suffix.isdigit() else 0)
                stack.append(Frame(path, str(type_name), seen_calls[path].setdefault(key, call)))
        calls[tuple(stack), origin.meta.get("torch_fn", origin)].append(node)
    return calls


def _module_stack(node: Node, stored: Mapping[Node, str]) -> dict[str, tuple[str, str]] | None:
    """The node's module stack, or None for a node that torchao added, which belongs to no layer."""
    stack = node.meta.get("nn_module_stack", {})
    if not any(str(type_name).endswith(_REWRITE_WRAPPER) for _, type_name in stack.values()):
        return stack
    # train() and eval() rewrite the node, but its buffers keep their names.
    if op_kind(node) is Kind.BATCH_NORM:
        path = stored.get(arguments(node)["running_mean"], "").rpartition(".")[0]
        return {node.name: (path, "BatchNorm")}
    return None


def _bypass_casts_of_inputs(nodes: list[Node]) -> None:
    """Points later readers of a no-op cast back to the cast's input.

    A cast to a tensor's own type returns that tensor. Export then gives the cast to later readers
    too, so a layer that begins with one would seem to have a second output.
    """
    for cast in (node for node in nodes[:-1] if op_name(node) == "to"):
        source = cast.all_input_nodes[0]
        given = source_of(source).meta.get("val")
        is_same = getattr(given, "dtype", None) == cast.meta["val"].dtype
        if is_same and source not in nodes and not arguments(cast).get("copy"):
            cast.replace_all_uses_with(
                source, lambda user: gives_tensors(user) and user not in nodes
            )


def _output_paths(member: Member, nodes: list[Node]) -> dict[Node, str]:
    """The nodes that a layer returns, under the paths that its eager output has."""
    inside = set(nodes)
    leaving = [node for node in nodes if _is_lone_tensor(node) and _leaves(node, inside)]
    if member.type == "MultiheadAttention":
        return {node: "0" if _last_real_op(node) is Kind.LINEAR else "1" for node in leaving}
    if _ran_in_place(nodes[0]) and (own := [n for n in nodes if op_name(n) == member.type]):
        return {own[-1]: ""}  # the pieces after it write the result back through a view
    is_recurrent = member.type in ("LSTM", "GRU", "RNN")
    if (is_recurrent or not member.is_module) and any(
        n.target is operator.getitem for n in leaving
    ):
        indices = {n: int(str(n.args[1])) for n in leaving if n.target is operator.getitem}
        if member.type == "LSTM":
            return {node: _LSTM_OUTPUTS[index] for node, index in indices.items()}
        if is_recurrent or member.type in ("max", "min", "topk", "sort"):
            return {node: str(index) for node, index in indices.items()}
    if not leaving and member.kind is not Kind.MOVE and _is_lone_tensor(nodes[-1]):
        return {nodes[-1]: ""}  # an in-place op whose result is read through another view
    return {leaving[0]: ""} if len(leaving) == 1 else {}


def _ran_in_place(node: Node) -> bool:
    called = node.meta.get("torch_fn", ("",))[0].rpartition("_")[0].split(".")[0]
    return bool(called.endswith("_") and not called.endswith("__"))


def _leaves(node: Node, inside: set[Node]) -> bool:
    return any(
        _leaves(user, inside) if is_quantizer_node(user) else user not in inside
        for user in readers(node)
    )


def _is_lone_tensor(node: Node) -> bool:
    return gives_tensors(node) and not isinstance(node.meta["val"], tuple | list)


def _last_real_op(node: Node) -> Kind:
    while op_kind(node) is Kind.MOVE:
        node = source_of(node.all_input_nodes[0])
    return Kind.LINEAR if op_name(node) in ("addmm", "mm") else op_kind(node)


def _parameters(
    node: Node, member: Member, frame: Frame, stored: Mapping[Node, str]
) -> Parameters | None:
    if op_name(node) == "addmm" and member.stores_inputs_first:
        return Parameters.of_module(member.layer)
    if op_kind(node) not in WEIGHTED | {Kind.BATCH_NORM}:
        return None
    found = parameters_of(frame, arguments(node), lambda read: stored.get(source_of(read)))
    if member.is_module and member.kind in WEIGHTED:
        for role in ("weight", "bias"):
            if _LOST_NAME.search(getattr(found, role) or ""):
                found = replace(found, **{role: f"{member.layer}.{role}"})  # type: ignore[arg-type]
    return found


def under_first_paths(module: GraphModule, aliases: Mapping[str, str]) -> GraphModule:
    """Renames each shared module to its first path, since export records whichever path a call
    used.

    Returns a renamed copy, or the module itself if it uses none of the aliases.
    """

    def layer_name(layer: str) -> str:
        path, colon, function = layer.partition(":")
        return aliases.get(path, path) + colon + function

    def tensor_name(name: str) -> str:
        path, dot, own = name.rpartition(".")
        return aliases.get(path, path) + dot + own

    layer_ids = filter(None, map(layer_id_of, module.graph.nodes))
    members = {member.key: member for layer_id in layer_ids for member in layer_id.members}
    shared = {layer_name(key.layer) for key in members if layer_name(key.layer) != key.layer}
    if not shared:
        return module
    calls: Counter[str] = Counter()
    renamed: dict[Key, Member] = {}
    for key, member in members.items():
        if (layer := layer_name(key.layer)) in shared:
            renamed[key] = replace(member, layer=layer, call=calls[layer])
            calls[layer] += 1
    module = copy.deepcopy(module)
    for node in module.graph.nodes:
        if node.meta.get("custom") and (layer_id := layer_id_of(node)):
            own = tuple(renamed.get(member.key, member) for member in layer_id.members)
            parameters = layer_id.parameters and layer_id.parameters.renamed(tensor_name)
            set_layer_id(node, replace(layer_id, members=own, parameters=parameters))
    return module
