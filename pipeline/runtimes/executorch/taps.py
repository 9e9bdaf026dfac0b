"""Reads and replaces the tensors of a program, by lowering copies of its source graph."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo

from pipeline.models.base import Trace
from pipeline.models.graph import nodes
from pipeline.models.graph.layer_graph import read_layer_graph
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import is_dynamic
from pipeline.models.graph.quantizers import rounded_from
from pipeline.models.layer_graph import ACTIVATIONS, Kind, Tap
from pipeline.models.nested import flatten
from pipeline.runtimes.executorch.library import Method
from pipeline.runtimes.executorch.lowering import Shapes, lower


class Tapper:
    """Lowering is slow, so one copy of the program outputs every layer. Each set of forced layers
    needs another copy."""

    def __init__(self, graph: GraphModel, shapes: Shapes) -> None:
        self._module, self._shapes = graph.module, shapes
        self._copies: dict[tuple[Node, ...], Method] = {}
        self._bounds: dict[object, int] = {}  # the upper bound of each dynamic length
        inputs = graph.module.graph.find_nodes(op="placeholder")
        for node, largest in zip(inputs, shapes, strict=True):
            lengths = zip(node.meta["val"].shape, largest, strict=True)
            self._bounds |= {n.node.expr: most for n, most in lengths if is_dynamic(n)}

    def trace(
        self, inputs: Sequence[Tensor], taps: Collection[Tap], forced: Mapping[Tap, Tensor]
    ) -> Trace:
        """A tensor that never leaves its kernel can be neither read nor forced, and is left out."""
        given = {
            node: filled
            for node, own in self._points.items()
            for tap in own
            if tap in forced and (filled := self._filled(node, forced[tap])) is not None
        }
        if (key := tuple(given)) not in self._copies:
            shapes = [*self._shapes, *(tuple(it.shape) for it in given.values())]
            self._copies[key] = Method(lower(self._tapped(given), shapes).content)
        flat = self._copies[key]([*inputs, *given.values()])
        count, wanted = len(flat) - len(self._points), frozenset(taps)
        read = zip(self._points.values(), flat[count:], strict=True)
        layers = {tap: tensor for own, tensor in read for tap in own if tap in wanted}
        return Trace(layers, flatten(self._module.graph.process_outputs(flat[:count])))

    @cached_property
    def _points(self) -> dict[Node, list[Tap]]:
        return _tap_points(self._module)

    def _filled(self, node: Node, tensor: Tensor) -> Tensor | None:
        """The tensor, padded to the layer's largest shape. None for indices, which are never
        forced."""
        own = nodes.source_of(node).meta["val"]
        if not own.is_floating_point() or own.ndim != tensor.ndim:
            return None
        shape = []
        for length, given in zip(own.shape, tensor.shape, strict=True):
            if is_dynamic(length):
                # Not a number if the length depends on the data's values.
                most = length.node.expr.subs(self._bounds)
                shape.append(int(most) if most.is_number and given <= most else -1)
            else:
                shape.append(given if given == length else -1)
        if -1 in shape:
            return None
        filled = torch.zeros(shape, dtype=own.dtype)
        filled[tuple(map(slice, tensor.shape))] = tensor
        return filled

    def _tapped(self, given: Mapping[Node, Tensor]) -> GraphModule:
        """A copy of the graph with an output for each tap point, and an input for each forced
        one."""
        module = _copy_of(self._module)
        graph, by_name = module.graph, {node.name: node for node in module.graph.nodes}
        taps = []
        for point in self._points:
            node = by_name[point.name]
            readers = [user for user in node.users if not nodes.is_size(user)]
            before = node.next if node.op != "placeholder" else _after_inputs(module)
            if point in given:
                with graph.inserting_before(_after_inputs(module)):
                    new = graph.placeholder(f"forced_{node.name}")
                new.meta["val"] = given[point].to("meta")
            with graph.inserting_before(before):
                # XNNPACK merges a dequantize node into its reader, so the tap gets its own.
                taps.append(_dequantized(node) if nodes.is_quantize(node) else node)
                if point in given:
                    new = graph.call_function(_cut_like, (new, node))
                    if nodes.is_quantize(node):
                        new = graph.call_function(node.target, (new, *node.args[1:]))
                    for reader in readers:
                        reader.replace_input_with(node, new)
        graph.output_node().args = (outputs := (*nodes.output_nodes(graph), *taps),)
        names = [node.name for node in graph.find_nodes(op="placeholder")]
        specs = map(pytree.tree_structure, [(tuple(names), {}), outputs])
        graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, *specs)))
        module.recompile()
        return module


def simulation(graph: GraphModel) -> GraphModel:
    """The graph with XNNPACK's dynamic quantization, which finds a range for each row or image."""
    module = _copy_of(graph.module)
    for node in filter(_is_dynamic_rounding, list(module.graph.nodes)):
        source = node.all_input_nodes[0].all_input_nodes[0]
        for reader in list(node.users):
            # If the weights have a single scale, XNNPACK leaves the layer to ExecuTorch.
            is_taken = any("per_channel" in nodes.op_name(it) for it in reader.all_input_nodes)
            axis = 0 if not is_taken else -1 if nodes.op_kind(reader) is Kind.LINEAR else 1
            with module.graph.inserting_before(reader):
                rounded = module.graph.call_function(rounded_from, (source, axis))
            rounded.meta["val"] = nodes.source_of(node).meta["val"]
            reader.replace_input_with(node, rounded)
    module.graph.eliminate_dead_code()
    module.recompile()
    return GraphModel(module, graph.provenance)


def _tap_points(module: GraphModule) -> dict[Node, list[Tap]]:
    """The node to read for each tap: the quantize node of a quantized output, or else the layer's
    own node.

    Reshapes get no tap unless they are modules, since XNNPACK drops some and then refuses the
    output.
    """
    points: dict[Node, dict[Tap, None]] = {}
    graph, holders = read_layer_graph(module)
    for node, taps in holders.items():
        member = graph.steps[taps[0].key].members[-1]
        if member.kind is Kind.MOVE and not member.is_module:
            continue
        if _is_dynamic_rounding(node):
            node = nodes.source_of(node)
        elif nodes.is_dequantize(node):
            node = node.all_input_nodes[0]
        if not _is_inside_kernel(node):
            points.setdefault(node, {}).update(dict.fromkeys(taps))
    return {node: list(taps) for node, taps in points.items()}


def _is_inside_kernel(node: Node) -> bool:
    """An integer kernel includes the ReLU after it. A tap between them would make it run in
    float."""
    first, *others = nodes.readers(node) or [node]
    is_clamped = not others and nodes.op_kind(first) in ACTIVATIONS
    reads_integers = any(map(nodes.is_dequantize, node.all_input_nodes))
    return is_clamped and reads_integers and nodes.after_quantizer(first) != [first]


def _is_dynamic_rounding(node: Node) -> bool:
    return nodes.is_dequantize(node) and nodes.scale_at(node) is None


def _dequantized(quantize: Node) -> Node:
    own = next(filter(nodes.is_dequantize, quantize.users))
    return quantize.graph.call_function(own.target, own.args, own.kwargs)  # type: ignore[arg-type]


def _cut_like(forced: Tensor, own: Tensor) -> Tensor:
    for axis, length in enumerate(own.shape):
        forced = forced.narrow(axis, 0, length) if is_dynamic(length) else forced
    return forced


def _copy_of(module: GraphModule) -> GraphModule:
    """A copy of the graph that shares the stored tensors."""
    return GraphModule(module, copy.deepcopy(module.graph))


def _after_inputs(module: GraphModule) -> Node:
    return module.graph.find_nodes(op="placeholder")[-1].next
