"""The kernels that OpenVINO runs for a file, each with the file's nodes that it computes.

A kernel lists the names of its operations. But a rewrite keeps at most one name of the operations
that it replaces, so nodes that no kernel lists are placed by their neighbours.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from pipeline.models.layer_graph import Member
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.file_nodes import FREE_OPS, own_layers
from pipeline.runtimes.openvino import library
from pipeline.runtimes.readings import is_heavy

Item = TypeVar("Item")
_TAG = re.compile(r"@(\d+)@")
_BYTES, _INDICES = ("u8", "i8"), ("i32", "i64")
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_BLOCKS = ("Subgraph", "ScaledDotProductAttention", "LLMMLP", "QKVProjection", "RNNSeq", "RNNCell")
_CONVERSIONS = ("Reorder", "Convert", "FakeQuantize")
_MOVES = """Broadcast Concatenation DepthToSpace Gather GatherElements GatherND Pad Reshape
    ShuffleChannels SpaceToDepth Split StridedSlice Tile Transpose""".split()  # noqa: SIM905


@dataclass(eq=False)
class Kernel:
    op: Any  # an operation of OpenVINO's runtime model
    type: str
    inputs: list[Kernel]
    provider: str
    sources: list[ir.Node] = field(default_factory=list)
    readers: list[Kernel] = field(default_factory=list)
    has_data: bool = False  # False if it works only on shapes
    gives_indices: bool = False  # or u8 values that are not quantized, such as a mask or pixels
    role: Role = "other"
    members: tuple[Member, ...] = ()

    @property
    def name(self) -> str:
        return _TAG.sub("", self.op.friendly_name)

    @property
    def has_bodies(self) -> bool:
        return self.type in ("If", "TensorIterator")  # TensorIterator runs a Loop too

    @property
    def input_types(self) -> list[str]:
        return [port.get_element_type().get_type_name() for port in self.op.inputs()]

    @property
    def kernel(self) -> str:
        """The kernel's name with its input type. OpenVINO's `primitiveType` is not set before a
        run, and its `runtimePrecision` is i8 even where a float kernel only unpacks int8
        weights."""
        names = [it.op_type for it in self.work if self.type not in (*_PRODUCTS, it.op_type)]
        return f"{self.type}.{self.input_types[0]}" + (f" ({names[0]})" if len(names) == 1 else "")

    @property
    def work(self) -> list[ir.Node]:
        return list(filter(_computes, self.sources))

    @property
    def products(self) -> list[ir.Node]:
        return [node for node in self.sources if is_heavy(ops.plain_op(node))]


class RunGraph:
    """`source` is the file as OpenVINO has read it, with a number before each operation's name."""

    def __init__(
        self, model: OnnxModel, threads: int | None = None, feed: Any = None, **properties: Any
    ) -> None:
        if model.is_large:
            model.unload()
        self.source, self._graph = library.read(model.file), model.written_graph
        self.ops = self.source.get_ordered_ops()
        self._owners = _owners(self.ops, self._graph)
        # The numbers of each node's operations.
        self.numbers: dict[ir.Node, list[int]] = defaultdict(list)
        for number, node in sorted(self._owners.items()):
            self.numbers[node].append(number)
        runtime: Any = model.backend
        feed = feed or _one_sample(model)
        self.compiled = runtime.compiled(self.source, threads, feed, **properties)
        self.provider = library.provider(self.compiled)
        self._running = self.compiled.get_runtime_model()
        self.kernels = list(self._read())
        self._place_the_rest()
        self._name_layers()

    def operations_at(self, feed: Mapping[str, np.ndarray]) -> dict[ir.Node, list[Any]]:
        """Each node's operations, with the shapes of this batch."""
        fixed = library.reshaped(self.source.clone(), feed)
        by_name = {op.friendly_name: op for op in fixed.get_ops()}
        return {
            node: [by_name[self.ops[number].friendly_name] for number in numbers]
            for node, numbers in self.numbers.items()
        }

    def _read(self) -> Iterator[Kernel]:
        """The kernels in running order. Constants are computed before any run, and are left out."""
        found: dict[int, Kernel] = {}
        every = self._running.get_ordered_ops()
        for op in sorted(every, key=lambda op: int(op.rt_info["execOrder"].astype(str))):
            kind, names = (
                op.rt_info[it].astype(str) for it in ("layerType", "originalLayersNames")
            )
            writers = (value.get_node().get_instance_id() for value in op.input_values())
            inputs = [found[it] for it in writers if it in found]
            if not inputs and kind != "Input":
                continue
            found[op.get_instance_id()] = kernel = Kernel(op, kind, inputs, self.provider)
            kernel.has_data = kind != "ShapeOf" and any([it.has_data for it in inputs] or [True])
            numbers = sorted(map(int, _TAG.findall(names)))
            kernel.sources = [*dict.fromkeys(filter(None, map(self._owners.get, numbers)))]
            types = [self.ops[it].get_output_element_type(0).get_type_name() for it in numbers[-1:]]
            written = op.rt_info["outputPrecisions"].astype(str)
            rounds = kernel.products or any(map(ops.is_quantizer, kernel.sources))
            is_plain = types == ["boolean"] or all([not rounds, *(n.gives_indices for n in inputs)])
            kernel.gives_indices = written in _INDICES or (written == "u8" and is_plain)
            if inputs and kind != "Output":
                for writer in inputs:
                    writer.readers.append(kernel)
                yield kernel

    def _place_the_rest(self) -> None:
        data = [node for node, _ in nodes.data_nodes(self._graph)]
        order = {node: number for number, node in enumerate(self._graph)}
        homes: dict[ir.Node, list[Kernel]] = defaultdict(list)
        for kernel in (it for it in self.kernels if it.has_data):
            # A node's name may be left on a kernel that only follows it: a reshape, or a rescaling.
            lesser = kernel.products if kernel.type in ("Eltwise", *_CONVERSIONS) else []
            lesser = kernel.work if kernel.type in _MOVES else lesser
            kernel.sources = [it for it in kernel.sources if it not in lesser]
            for node in kernel.sources:
                homes[node].append(kernel)
        unnamed = {it for it in self.kernels if it.has_data and not it.work}
        rest = [it for it in reversed(data) if it not in homes and _computes(it)]
        for node in sorted(rest, key=lambda it: not is_heavy(ops.plain_op(it))):
            before = {homes[it][-1] for it in _nearest(node, ir.Node.predecessors, homes.get)}
            after = [homes[it][0] for it in _nearest(node, ir.Node.successors, homes.get)]
            for home in _homes(node, before, after or self.kernels[-1:], unnamed):
                homes[node].insert(0, home)
                home.sources = sorted([*home.sources, node], key=order.__getitem__)

    def _name_layers(self) -> None:
        origins = {it: [n for n in it.sources if not ops.is_quantizer(n)] for it in self.kernels}
        for kernel, members in own_layers(origins, self._graph).items():
            kernel.members, kernel.role = members, _role(kernel)
        named = {it for it in self.kernels if it.members}
        for kernel in (it for it in self.kernels if it not in named):
            # Leftover float arithmetic joins the layer before it. Other kernels serve the next
            # layer.
            rest_of = [it for it in kernel.inputs if it.work and kernel.role == "float"]
            sides = (lambda it: it.readers), (lambda it: it.inputs)
            near = (
                found
                for wanted in (lambda it: it.work, named.__contains__)[kernel.type in _MOVES :]
                for side in sides
                for found in _nearest(kernel, side, wanted)
            )
            kernel.members = (rest_of or [next(near, kernel)])[0].members


def _one_sample(model: OnnxModel) -> dict[str, Any] | None:
    """A batch of one for `static_shapes`, or None if an axis other than the batch is dynamic."""
    if any(it.shape is None or None in it.shape[1:] for it in model.inputs):
        return None
    return {it.name: np.empty([n or 1 for n in it.shape or ()]) for it in model.inputs}


def _role(kernel: Kernel) -> Role:
    if kernel.type in _PRODUCTS:
        return "integer" if {*kernel.input_types[:2]} <= {*_BYTES} else "float"
    takes_indices = all(it.gives_indices for it in kernel.inputs)
    if not kernel.has_data or kernel.type in _MOVES or (takes_indices and kernel.gives_indices):
        return "other"
    levels = sum(map(_gives_levels, kernel.inputs))
    if kernel.products:  # a block, such as attention
        return "integer" if levels > 1 and kernel.type == "Subgraph" else "float"
    rounds = levels or any(map(ops.is_quantizer, kernel.sources))
    if kernel.type in _CONVERSIONS or (rounds and not kernel.work):
        return "conversion"
    return "integer" if levels else "float"


def _gives_levels(kernel: Kernel) -> bool:
    return (
        kernel.op.get_output_element_type(0).get_type_name() in _BYTES and not kernel.gives_indices
    )


def _computes(node: ir.Node) -> bool:
    return node.op_type not in (*FREE_OPS, "Cast") and not ops.is_quantizer(node)


def _owners(operations: list[Any], graph: ir.Graph) -> dict[int, ir.Node]:
    """Number the operations, and find each one's node by the tensor that it writes, since node
    names may be empty or repeated. An operation that writes no named tensor joins its reader."""
    writers = {value.name: (n, node) for n, node in enumerate(graph) for value in node.outputs}
    named = {
        name: node
        for node in graph
        for name in json.loads(node.metadata_props.get(nodes.COVERS_KEY, "[]"))
    }
    names = {node.name: node for node in graph} | named
    found: dict[int, ir.Node] = {}
    for number, op in reversed([*enumerate(operations)]):
        name, ports = op.friendly_name, op.outputs()
        op.friendly_name = f"@{number}@{name}"
        if op.get_type_name() in ("Parameter", "Constant", "Result"):
            continue
        written = [writers[it] for port in ports for it in port.names if it in writers]
        readers = (it.get_node().friendly_name for port in ports for it in port.get_target_inputs())
        later = sorted(int(it.split("@")[1]) for it in readers if _TAG.match(it))
        owner = named.get(name) or (min(written, key=lambda it: it[0])[1] if written else None)
        if owner := owner or names.get(name) or next(filter(None, map(found.get, later)), None):
            found[number] = owner
    return found


def _homes(
    node: ir.Node, before: set[Kernel], after: list[Kernel], unnamed: set[Kernel]
) -> list[Kernel]:
    """The kernels that compute an unlisted node, searched backwards from `after` to `before`."""
    between = list(after)
    for kernel in between:
        earlier = [] if kernel in before else kernel.inputs
        between += [it for it in earlier if it in unnamed and it not in (*before, *between)]
    working = [it for it in between if it.type not in (*_CONVERSIONS, *_MOVES)]
    if is_heavy(ops.plain_op(node)):
        free = [it for it in working if it.type in _PRODUCTS and not it.products]
        return (free or [it for it in working if it.type in _BLOCKS])[:1]
    own = [it for it in working if it not in after and not any(map(_gives_levels, it.inputs))]
    if own := [it for it in own if not it.products]:
        return own
    # Otherwise it is fused with the next node, or folded into weights, or was not needed.
    is_fused = {*working} == {*after} == {after[0]}
    return after[:1] if is_fused and (after[0] in before or after[0].type not in _PRODUCTS) else []


def _nearest(
    start: Item, neighbours: Callable[[Item], Iterable[Item]], wanted: Callable[[Item], Any]
) -> Iterator[Item]:
    waiting, seen = [start], {start}
    for item in waiting:
        for other in [it for it in neighbours(item) if it not in seen]:
            seen.add(other)
            if getattr(other, "op_type", None) in ops.SHAPE_READERS:
                continue
            if wanted(other):
                yield other
            else:
                waiting.append(other)
