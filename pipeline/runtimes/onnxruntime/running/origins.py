"""Traces each node of the optimised graph back to the file's nodes that it computes."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.file_nodes import holders_of
from pipeline.runtimes.onnxruntime.running.roles import COPIES, REORDERS

_TAG = re.compile(r"@([nt])(\d+)@")
# The runtime moves, merges and drops these freely, so they say nothing of where a layer ends.
_PASSING = "Cast Dropout Expand Flatten Identity Pad Reshape Squeeze Transpose Unsqueeze"
_PASSES_ON = frozenset((*_PASSING.split(), *REORDERS, *COPIES, *ops.QUANTIZERS))


class Tags:
    """Tags the nodes and tensors in a copy of a file, so that optimised nodes show their origin.

    The runtime drops node metadata, but it builds most new names around old ones: `relu_nchwc`,
    `fc/MatMulAddFusion`. A file's own names may be empty, repeated or part of one another.
    """

    def __init__(self, file: OnnxFile, graph: ir.Graph) -> None:
        self.nodes = list(graph.all_nodes())  # each is followed by those of its subgraphs
        self._values: list[ir.Value] = []
        copy = file.editable()
        for number, (own, node) in enumerate(zip(self.nodes, copy.graph.all_nodes(), strict=True)):
            node.name = f"@n{number}@"
            for own_value, value in zip(own.outputs, node.outputs, strict=True):
                if value.name:  # an optional output that is left out has none
                    value.name = f"@t{len(self._values)}@"
                    self._values.append(own_value)
        self.file = replace(file, proto=ir.to_proto(copy))

    def node_in(self, name: str | None) -> ir.Node | None:
        found = _TAG.search(name or "")
        return self.nodes[int(found[2])] if found and found[1] == "n" else None

    def value_in(self, name: str | None) -> ir.Value | None:
        found = _TAG.search(name or "")
        return self._values[int(found[2])] if found and found[1] == "t" else None

    def untagged(self, name: str | None) -> str:
        """The name that the runtime gives when it runs the file itself."""

        def own_name(found: re.Match[str]) -> str:
            if found[1] == "t":
                return str(self._values[int(found[2])].name)
            node = self.nodes[int(found[2])]
            return node.name or str(node.outputs[0].name)

        return _TAG.sub(own_name, name or "")


def find_origins(
    run: Sequence[ir.Node], roles: Mapping[ir.Node, Role], tags: Tags
) -> dict[ir.Node, list[ir.Node]]:
    """The source nodes of each node, in the file's order. Quantizers and inserted nodes have
    none."""
    owners = _named_owners(run, roles, tags)
    _add_expanded(owners, run, roles)
    _add_fused(owners, run, tags)
    origins: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for source in tags.nodes:
        if source in owners:
            origins[owners[source]].append(source)
    return {node: origins[node] for node in run}


def _named_owners(
    run: Sequence[ir.Node], roles: Mapping[ir.Node, Role], tags: Tags
) -> dict[ir.Node, ir.Node]:
    """For each node of the file, the optimised node that is named after it or after its output."""
    owners: dict[ir.Node, ir.Node] = {}
    # A quantizer or a reshape that the runtime adds may be named after the layer that it serves.
    candidates = sorted((node for node in run if not ops.is_quantizer(node)), key=_passes_on)
    for node in candidates:
        source = tags.node_in(node.name)
        if source is not None and not ops.is_quantizer(source):
            owners.setdefault(source, node)
    named = set(owners.values())
    renamed: list[tuple[ir.Node, ir.Node]] = []
    for node in candidates:
        if node in named or roles[node] == "conversion" or _passes_on(node):
            continue
        names = (node.name, *(value.name for out in node.outputs for value in _later(out)))
        written = next(filter(None, map(tags.value_in, names)), None)
        source = None if written is None else _earliest(written).producer()
        if source is not None and owners.setdefault(source, node) is node:
            renamed.append((source, node))
    for source, node in renamed:  # `relu_nchwc` is a Conv, named after the ReLU that it absorbed
        owners.update(dict.fromkeys(_way_back(source, ops.plain_op(node), owners), node))
    return owners


def _add_expanded(
    owners: dict[ir.Node, ir.Node], run: Sequence[ir.Node], roles: Mapping[ir.Node, Role]
) -> None:
    """Match a kernel that kept no name to the file's node that writes what its reader reads."""
    first_source = {node: source for source, node in reversed(owners.items())}
    for node in reversed(run):
        if node in first_source or roles[node] not in ("integer", "float"):
            continue
        for reader in _readers(node.outputs[0]) & first_source.keys():
            pairs = zip(ops.operands(reader), ops.operands(first_source[reader]), strict=False)
            for own, theirs in pairs:
                if own.value and theirs.value and _earliest(own.value).producer() is node:
                    source = _earliest(theirs.value).producer()
                    if source is not None and owners.setdefault(source, node) is node:
                        first_source[node] = source


def _add_fused(owners: dict[ir.Node, ir.Node], run: Sequence[ir.Node], tags: Tags) -> None:
    """Assign each vanished node to the kernel before or after it that absorbed it, if there is
    one."""
    position = {node: number for number, node in enumerate(run)}
    writers = {  # the writer of each of the file's tensors that still exists
        _earliest(own): _earliest(value).producer()
        for node in run
        for value in node.outputs
        if (own := tags.value_in(value.name)) is not None
    }
    fusions = {node for source, node in owners.items() if source.op_type != node.op_type}
    gone = [node for node in tags.nodes if node not in owners and not _passes_on(node)]
    for source in gone:
        writer = next(filter(None, map(writers.get, source.outputs)), None)
        inputs = [_earliest(value) for value in source.inputs if value is not None]
        merged = (value for value in inputs if value not in writers and value.producer() in owners)
        before = [owners[value.producer()] for value in merged if len(_readers(value)) == 1]  # type: ignore[index]
        # If two convs feed an Add, the one that runs later absorbs it.
        if owner := writer or max(before, key=position.__getitem__, default=None):
            owners[source] = owner
    for source in reversed(gone):
        after = {owners.get(reader) for value in source.outputs for reader in _readers(value)}
        if source not in owners and len(after) == 1 and (owner := after.pop()):
            is_fusion = owner in fusions or tags.node_in(owner.name) is None
            # A node that computes a constant, or duplicates another, is simply dropped.
            if is_fusion and _is_merged_into(source, owner, owners, writers):
                owners[source] = owner


def _is_merged_into(
    source: ir.Node,
    owner: ir.Node,
    owners: Mapping[ir.Node, ir.Node],
    writers: Mapping[ir.Value, ir.Node | None],
) -> bool:
    """Whether `source` is connected to the owner's inputs through merged nodes only."""
    feeders = {_earliest(value).producer() for value in owner.inputs if value is not None}
    waiting, seen = [source], {source}
    while waiting:
        for value in (_earliest(value) for value in waiting.pop().inputs if value is not None):
            maker = value.producer()
            if maker is None:
                if not value.is_initializer() and None in feeders:
                    return True
            elif value in writers or maker in owners:
                if (writers.get(value) or owners.get(maker)) in {owner, *feeders} - {None}:
                    return True
            elif maker not in seen:
                seen.add(maker)
                waiting.append(maker)
    return False


def _way_back(start: ir.Node, op: str, owners: Mapping[ir.Node, ir.Node]) -> list[ir.Node]:
    """The path from `start` back to the nearest unassigned node with this operator, if there is
    one."""
    ways = [[start]]
    for way in ways:
        if ops.plain_op(way[-1]) == op:
            return way
        for value in (_earliest(value) for value in way[-1].inputs if value is not None):
            maker = value.producer()
            if maker is not None and maker not in owners and len(_readers(value)) == 1:
                ways.append([*way, maker])
    return []


def _passes_on(node: ir.Node) -> bool:
    return node.op_type in _PASSES_ON


def _earliest(value: ir.Value) -> ir.Value:
    return ops.before(value, _PASSES_ON)


def _later(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    for node, position in value.uses():
        if _passes_on(node) and position == 0:
            yield from _later(node.outputs[0])


def _readers(value: ir.Value) -> set[ir.Node]:
    return {node for each in _later(value) for node in nodes.readers(each) if not _passes_on(node)}


def served_nodes(
    roles: Mapping[ir.Node, Role], named: Collection[ir.Node]
) -> dict[ir.Node, ir.Node]:
    """For each conversion, and each node that works on shapes or constants, the named node it
    serves."""
    holders, known = holders_of(roles), {node: roles[node] for node in named}
    served = {}
    for node in roles:
        reader = _nearest(node, ir.Node.successors, known)
        writer = _nearest(node, ir.Node.predecessors, known)
        feeds_integers = reader is not None and roles[reader] == "integer"
        sides = (writer, reader) if _serves_writer(node, feeds_integers) else (reader, writer)
        if chosen := next(filter(None, (*sides, holders.get(node.graph))), None):
            served[node] = chosen
    return served


def _serves_writer(node: ir.Node, feeds_integers: bool) -> bool:
    """A quantizer serves the integer kernel after it, or else the layer whose output it
    quantizes."""
    if node.op_type == ops.QUANTIZE:
        return not feeds_integers
    if node.op_type == "Transpose":
        return any(
            ops.rounded_result(writer) or writer.op_type.startswith("Nhwc")
            for writer in node.predecessors()
        )
    return node.op_type == "ReorderOutput"


def _nearest(
    start: ir.Node,
    neighbours: Callable[[ir.Node], Sequence[ir.Node]],
    known: Mapping[ir.Node, Role],
) -> ir.Node | None:
    """The nearest named node on one side. A quantizer looks past reshapes and the like."""
    waiting, seen, passed = deque([start]), {start}, None
    while waiting:
        for node in neighbours(waiting.popleft()):
            if node in known:
                if known[node] != "other" or not ops.is_quantizer(start):
                    return node
                passed = passed or node
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return passed
