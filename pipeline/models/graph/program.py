"""Converts between `ExportedProgram`s and our graph modules, which have layer ids."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from pipeline.models.graph import nodes
from pipeline.models.graph.foreign import is_prepared, recompose, settle_prepared
from pipeline.models.graph.lifting import can_lift, lift
from pipeline.models.graph.naming import marked_outputs, name_layers, settle_outputs
from pipeline.models.layer_graph import Kind
from pipeline.models.layer_ids import layer_id_of

_HALF = (torch.float16, torch.bfloat16)
_WITH_PURE_FORM = frozenset(
    "add sub mul div clamp relu hardtanh leaky_relu elu silu hardswish hardsigmoid sigmoid".split()  # noqa: SIM905
)


def is_exported_graph(module: nn.Module) -> bool:
    """True for what `torch.export` gives, false for a symbolically traced FX module."""
    if not isinstance(module, GraphModule) or not hasattr(module, "_in_spec"):
        return False
    return any("val" in node.meta for node in module.graph.find_nodes(op="placeholder"))


def module_from_program(
    program: ExportedProgram, aliases: Mapping[str, str] | None = None
) -> GraphModule:
    """Makes a module with layer ids and no in-place ops. It edits the program, so pass a copy."""
    if not _has_layer_ids(program.graph):
        recompose(program.graph)
        if is_prepared(program.graph):
            return adopt_module(program.module(check_guards=False))
        signature = program.graph_signature
        names = {
            **signature.inputs_to_parameters,
            **signature.inputs_to_buffers,
            **signature.inputs_to_lifted_tensor_constants,
        }
        inputs = program.graph.find_nodes(op="placeholder")
        name_layers(
            program.graph, {n: names[n.name] for n in inputs if n.name in names}, aliases or {}
        )
    _for_inference(program.graph)
    _out_of_place(program.graph)
    program.graph_module.recompile()
    ops_before = marked_outputs(program.graph)
    # Quantizers copy their input, which would break a later write through a view.
    if any(map(nodes.mutates, program.graph.nodes)):
        program = program.run_decompositions({})
    module = program.module(check_guards=False)
    _drop_write_backs(module.graph)
    settle_outputs(module.graph, ops_before)
    module = copy.deepcopy(module)
    _keep_tensor_inputs(module)
    return nodes.tidy(module)


def adopt_module(module: GraphModule) -> GraphModule:
    """Copies a graph module that was made elsewhere, and gives it layer ids."""
    module = copy.deepcopy(module)
    for node in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module.graph.erase_node(node)  # inputs are checked by `conform`, with a clearer message
    _keep_tensor_inputs(module)
    if not _has_layer_ids(module.graph):
        recompose(module.graph)
        if is_prepared(module.graph):
            settle_prepared(module)
        stored = {node: str(node.target) for node in module.graph.find_nodes(op="get_attr")}
        name_layers(module.graph, stored, {})
    _for_inference(module.graph)
    module.recompile()
    return module


def program_of(module: GraphModule, small_example: bool = False) -> ExportedProgram:
    """A new program that shares the module's tensors. It is traced again only if necessary."""
    if not can_lift(module):
        return traced_again(module)
    return lift(module, call_structure(module, list(examples_of(module, small_example))))


def traced_again(module: GraphModule) -> ExportedProgram:
    """Exports the module again with the same dynamic axes, which recomputes shapes and guards."""
    examples = examples_of(module)
    return export(module, *call_structure(module, list(examples)), examples)


def examples_of(module: GraphModule, small: bool = False) -> dict[Tensor, list[int]]:
    """A tensor of zeros for each input, with its dynamic axes. With `small`, a batch of two."""
    examples = {}
    for node in module.graph.find_nodes(op="placeholder"):
        shape = node.meta["val"].shape
        lengths = [n if isinstance(n, int) else n.node.hint or 2 for n in shape]
        dynamic = [axis for axis, n in enumerate(shape) if is_dynamic(n)]
        if small and 0 in dynamic:
            lengths[0] = 2
        examples[torch.zeros(lengths, dtype=node.meta["val"].dtype)] = dynamic
    return examples


def drop_history(root: GraphModule) -> None:
    """Removes stack traces and pass history from the nodes, before saving.

    Stack traces would put this computer's paths into the file. The history would make its size
    depend on whether a stage came from the cache.
    """
    for module in root.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
            notes = node.meta.pop("custom", {})
            if kept := {key: note for key, note in notes.items() if "_torchdynamo" not in key}:
                node.meta["custom"] = kept


def half_types(module: GraphModule) -> set[torch.dtype]:
    """The half-precision types among the module's stored tensors."""
    stored = map(nodes.constant_value, module.graph.find_nodes(op="get_attr"))
    return {item.dtype for item in stored if isinstance(item, Tensor)}.intersection(_HALF)


def in_float32(module: GraphModule) -> GraphModule:
    """A copy with every float16 or bfloat16 weight, input and cast changed to float32."""
    module = copy.deepcopy(module)

    def widened(item: Any) -> Any:
        return torch.float32 if isinstance(item, torch.dtype) and item in _HALF else item

    for part in [each for each in module.modules() if isinstance(each, GraphModule)]:
        for node in part.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), widened)
            value = nodes.constant_value(node) if node.op == "get_attr" else node.meta.get("val")
            if isinstance(value, Tensor) and value.dtype in _HALF:
                if node.op == "get_attr":
                    value.data = value.data.float()
                elif node.op == "placeholder":
                    node.meta["val"] = value.float()
        part.recompile()
    return module_from_program(traced_again(module))


def export(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_axes: Mapping[Tensor, Sequence[int]],
) -> ExportedProgram:
    shapes = ShapesCollection()
    for tensor, axes in dynamic_axes.items():
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    with torch.no_grad():
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)


def call_structure(
    module: GraphModule, flat: Sequence[Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Flat inputs as the positional and keyword arguments that the module was exported with."""
    return pytree.tree_unflatten(flat, module._in_spec)


def is_dynamic(length: int | torch.SymInt) -> bool:
    return isinstance(length, torch.SymInt) and not length.node.expr.is_number


def _keep_tensor_inputs(module: GraphModule) -> None:
    """Fixes the inputs that are not tensors at the values that they were exported with.

    The tensor inputs, which the data supplies, become plain positional arguments.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if nodes.gives_tensors(node)]
    if len(tensors) == len(inputs):
        return
    for node in inputs:
        if node not in tensors:
            value = node.meta.get("val")
            value = value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
            node.replace_all_uses_with(value)
            module.graph.erase_node(node)
    codegen: Any = copy.copy(module.graph._codegen)
    in_spec = pytree.tree_structure(((0,) * len(tensors), {}))
    names = [node.name for node in tensors]
    codegen.pytree_info = codegen.pytree_info._replace(orig_args=names, in_spec=in_spec)
    module.graph.set_codegen(codegen)
    module.recompile()


def _drop_write_backs(graph: Graph) -> None:
    """Removes the final copies by which a model updates its input or a buffer.

    We never keep such changes, and in ONNX they would become extra outputs.
    """
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if node.all_input_nodes[0].op in ("placeholder", "get_attr"):
            node.replace_all_uses_with(node.all_input_nodes[-1])
            graph.erase_node(node)


def _out_of_place(graph: Graph) -> None:
    """Makes in-place ops pure without tracing, where nothing reads the overwritten tensor later."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        name = nodes.op_name(node)
        if not nodes.mutates(node) or name not in _WITH_PURE_FORM or "out" in node.kwargs:
            continue
        written = node.all_input_nodes[0]
        others = [user for user in nodes.readers(written) if user is not node]
        values = [read.meta["val"] for read in node.all_input_nodes if nodes.gives_tensors(read)]
        if (
            all(map(_makes_new_tensor, (written, *others)))
            and all(position[user] < position[node] for user in others)
            and all(value.dtype == node.meta["val"].dtype for value in values)
        ):
            node.target = getattr(getattr(torch.ops.aten, name), node.target._overloadname)


def _makes_new_tensor(node: Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.is_view or nodes.mutates(node):
        return False
    may_pass_on = nodes.op_kind(node) in (Kind.MOVE, Kind.IDENTITY, Kind.OTHER)
    return not (may_pass_on and nodes.is_composite(op)) or "norm" in nodes.op_name(node)


def _has_layer_ids(graph: Graph) -> bool:
    return any(layer_id_of(node) for node in graph.nodes)


def _for_inference(graph: Graph) -> None:
    """Drops dropout and switches BatchNorm to eval mode. Export writes the mode into the nodes."""
    node: Node
    for node in list(graph.nodes):
        if nodes.is_quantizer_node(node) or node.op != "call_function":
            continue
        if nodes.op_kind(node) is Kind.IDENTITY:
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
        elif node.target is torch.ops.aten.squeeze.default:
            # Without explicit axes it would also drop a batch axis of 1, and break the next op.
            shape = node.all_input_nodes[0].meta["val"].shape
            axes = [axis for axis, n in enumerate(shape) if not is_dynamic(n) and n == 1]
            node.target, node.args = torch.ops.aten.squeeze.dims, (node.args[0], axes)
        elif nodes.op_name(node) == "batch_norm":
            given = nodes.arguments(node)
            if given.get("training") and given["running_mean"] is not None:
                node.update_arg(list(given).index("training"), False)
