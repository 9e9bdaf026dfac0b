"""Finds the nodes of a module in a graph that no longer has modules, and cuts them out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.eager.layout import ancestors
from pipeline.models.layer_graph import Key, Kind
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel

Node = TypeVar("Node", bound=Hashable)


class NoSuchModuleError(InputError):
    def __init__(self, path: str, known: Iterable[str]) -> None:
        choices = {name for name in known if name}
        # A path without its first parts is too far from the right one for a spelling match.
        longer = sorted(name for name in choices if name.endswith(f".{path}"))
        hint = f"Did you mean '{longer[0]}'?" if longer else did_you_mean(path, choices)
        super().__init__(f"the model has no module '{path}'. {hint}".strip())


def require_call(path: str, call: int, calls: int) -> None:
    if not calls:
        raise InputError(
            f"'{path}' is never called as a module. Name a module inside it or around it that is "
            "called."
        )
    if call >= calls:
        raise InputError(f"'{path}' is called {calls} time(s), and `call` counts from 0")


def layers_under(model: Model, path: str, call: int, batch: Batch) -> set[Key]:
    """The steps that one call of a module consists of. `path` is the float model's."""
    layer_graph, own_keys = model.name_map.rename_layer_graph(model.layer_graph(batch))

    def is_under(layer: str) -> bool:
        return layer == path or layer.startswith((f"{path}.", f"{path}:"))

    members = [member for member in layer_graph.members() if is_under(member.layer)]
    if not members:
        layers = (
            m.layer.partition(":")[0] for m in layer_graph.members() if m.kind is not Kind.INPUT
        )
        raise NoSuchModuleError(path, (p for layer in layers for p in (*ancestors(layer), layer)))
    counts = Counter(member.layer for member in members)
    # The module's own operations are numbered by its calls, but its children's are not.
    own = [member.call + 1 for member in members if member.layer.partition(":")[0] == path]
    calls = max(own, default=1)
    if (not own and min(counts.values()) > 1) or any(count % calls for count in counts.values()):
        raise InputError(
            f"the layers of '{path}' run several times, and this graph does not show which call of "
            "the module each run belongs to. Name one of its layers, or the module around it."
        )
    require_call(path, call, calls)
    chosen = {
        member.key for member in members if member.call * calls // counts[member.layer] == call
    }
    steps = {
        key: step
        for key, step in layer_graph.steps.items()
        if not chosen.isdisjoint(m.key for m in step.members)
    }
    for step in steps.values():
        if outside := [member.layer for member in step.members if member.key not in chosen]:
            raise InputError(
                f"'{path}' is fused with '{outside[0]}' in this model. Name the module around both."
            )
    if strays := between(
        list(layer_graph.steps), lambda key: layer_graph.steps[key].inputs, steps.keys()
    ):
        raise InputError(
            f"'{strays[0].layer}' runs in the middle of '{path}' without being part of it, so the "
            "module cannot be cut out of this graph. Name the module around both."
        )
    return {own_keys[key] for key in steps}


def between(
    order: Sequence[Node], sources: Callable[[Node], Iterable[Node]], inside: Collection[Node]
) -> list[Node]:
    """The nodes outside a set that lie on a path between two of its nodes."""
    after, before = set(inside), set(inside)
    for node in order:
        if not after.isdisjoint(sources(node)):
            after.add(node)
    for node in reversed(order):
        if node in before:
            before.update(sources(node))
    return [node for node in order if node in after and node in before and node not in inside]


def with_helpers(
    order: Sequence[Node],
    sources: Callable[[Node], Iterable[Node]],
    inside: Collection[Node],
    feeds: Callable[[Node], bool],
    rounds: Callable[[Node], bool],
) -> list[Node]:
    """A module's nodes in running order, with the constants and quantizers that they need.

    The quantizers at both edges are included, since a runtime picks its kernels by them.
    """
    found = {*inside, *between(order, sources, inside)}
    for node in order:
        if rounds(node) and not found.isdisjoint(sources(node)):
            found.add(node)
    for node in reversed(order):
        if node in found:
            found.update(filter(feeds, sources(node)))
    return [node for node in order if node in found]


class Cut(NamedTuple):
    """The edges of a part, as tensor names, which stay valid in another process."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def find_cut(model: OnnxModel, path: str, call: int, batch: Batch) -> Cut:
    graph, layers = model.written_graph, layers_under(model, path, call, batch)
    constants: set[ir.Node] = set()
    for node in graph:
        if all(value.is_initializer() or value.producer() in constants for value in _reads(node)):
            constants.add(node)
    inside = [
        node
        for node in graph
        if not ops.is_quantizer(node) and nodes.layer_id_of(node).key in layers
    ]
    order = with_helpers(
        list(graph),
        lambda node: filter(None, (value.producer() for value in _reads(node))),
        inside,
        feeds=lambda node: node in constants or ops.is_quantizer(node),
        rounds=lambda node: node.op_type in (ops.QUANTIZE, ops.DEQUANTIZE),
    )
    chosen = set(order)
    read = dict.fromkeys(value for node in order for value in _reads(node))
    wanted = {*graph.outputs, *(v for node in graph if node not in chosen for v in _reads(node))}
    inputs = (v for v in read if not v.is_initializer() and v.producer() not in chosen)
    outputs = (v for node in order if node not in constants for v in node.outputs if v in wanted)
    return Cut(tuple(str(v.name) for v in inputs), tuple(str(v.name) for v in outputs))


def cut_out(cut: Cut, model: OnnxModel, batch: Batch) -> tuple[OnnxModel, Batch]:
    """The part as a model, and the inputs that it receives when the whole model runs the batch."""
    tensors, part = model.read_tensors(batch, cut.inputs), model.file.editable()
    part.graph = ir.convenience.extract(part.graph, *cut)
    # Kernels are chosen by what is known of shapes, so the part must know as much as the whole.
    for value, tensor in zip(part.graph.inputs, tensors, strict=True):
        value.dtype = ir.DataType.from_numpy(tensor.numpy().dtype)
        value.shape = ir.Shape([None] * tensor.ndim) if value.shape is None else value.shape
    part.metadata_props.clear()  # the metadata describes the whole model
    alone = type(model)(replace(model.file, proto=ir.to_proto(part))).with_runtime(model.backend)
    return alone.on(model.device), Batch(tuple(tensors), cut.inputs)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """The values that a node reads, including those that its subgraphs read from outside."""
    for inner in (node, *nodes.inner_nodes(node)):
        yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)
