"""Maps a runtime's kernels to layers and table rows, through the ONNX nodes that they compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from pipeline.models.layer_graph import Key, Member
from pipeline.models.layer_ids import LAYER_ID_KEY, LayerId
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import stored_tensor
from pipeline.models.onnx.raising import unpacking
from pipeline.models.onnx.units import is_stored, stored_original
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.readings import Cause, FloatKind, LayerKernel, NodeKernel

Kernel = TypeVar("Kernel")

# These operators select, rearrange or describe values, and compute nothing.
_FREE = """
    Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Gather
    GatherElements GatherND Identity Pad Range Reshape Shape Size Slice SpaceToDepth Split Squeeze
    Tile Transpose Unsqueeze Where
"""
FREE_OPS = frozenset(_FREE.split())
CONTROL_OPS = ("If", "Loop", "Scan", "SequenceMap")
SHARED_CAUSES = {
    "weight_axis": Cause(
        "the weights have scales by block, or along another axis than the output channels",
        "Quantize the weights per tensor or per output channel.",
    ),
    "unknown": Cause(
        "the cause is unknown",
        "The `nodes` table of `kernels` shows what runs around these layers.",
    ),
}


def own_layers(
    origins: Mapping[Kernel, Sequence[ir.Node]], sources: Iterable[ir.Node]
) -> dict[Kernel, tuple[Member, ...]]:
    """The layer calls that each kernel computes. `sources` is every node of the file."""
    holders = holders_of(sources)
    layer_ids: dict[Kernel, list[LayerId]] = {}
    homes: dict[Key, Kernel] = {}  # the node that holds each layer's conv or matrix product
    for node, own in origins.items():
        layer_ids[node] = []
        for source in [source for source in own if source.op_type not in FREE_OPS] or own[:1]:
            if layer_id := _layer_id(source, holders):
                layer_ids[node].append(layer_id)
                if ops.plain_op(source) in nodes.WEIGHTED_OPS:
                    homes.setdefault(layer_id.key, node)

    def members(node: Kernel) -> tuple[Member, ...]:
        # A norm that absorbs a linear's bias does not represent that linear.
        kept = [layer_id for layer_id in layer_ids[node] if homes.get(layer_id.key, node) is node]
        # A minor part of a layer takes the name of the layer's group.
        if layer_ids[node] and not kept:
            return members(homes[layer_ids[node][-1].key])
        # Deduplicate by key, since a layer's members differ in type once some nodes are quantized.
        return tuple({it.key: it for layer_id in kept for it in layer_id.members}.values())

    return {node: members(node) for node in origins}


def holders_of(everything: Iterable[ir.Node]) -> dict[Any, ir.Node]:
    """The node that each subgraph belongs to."""
    return {graph: node for node in everything for graph in nodes.subgraphs(node)}


def _layer_id(source: ir.Node | None, holders: Mapping[Any, ir.Node]) -> LayerId | None:
    """A subgraph's nodes belong to the layer of the node that holds it."""
    while source is not None and LAYER_ID_KEY not in source.metadata_props:
        source = holders.get(source.graph)
    return None if source is None else nodes.layer_id_of(source)


def _stored_bytes(waiting: list[ir.Node], counted: set[Any]) -> int:
    """The bytes of the stored tensors that these nodes read, directly or after unpacking. The
    search stops at the `counted` nodes and values, and adds the values that it visits to them."""
    size = 0
    while waiting:
        for value in {*filter(None, waiting.pop().inputs)} - counted:
            counted.add(value)
            if tensor := ir.convenience.get_const_tensor(value):
                size += tensor.nbytes
            elif (writer := value.producer()) and writer not in counted:
                waiting.append(writer)
    return size


class Verdict(NamedTuple):
    """Why a kernel is not an integer one."""

    reason: str | None = None
    kind: FloatKind | None = None
    causes: Sequence[str] = ()  # set only for a fallback; other reasons are harmless


def plain_verdict(node: ir.Node, role: Role, model: OnnxModel) -> Verdict | None:
    """The verdict for the cases that are the same on every runtime, or else None."""
    if role == "integer":
        return Verdict()
    if model.provenance.precision == "float":
        return Verdict("the model is float")
    if ops.plain_op(node) == "Gather":
        table = stored_tensor(node.inputs[0] and stored_original(node.inputs[0]))
        if table is not None and table.dtype.is_floating_point() and len(table.shape) > 1:
            return Verdict("the embedding table is not quantized", "left_float")
    if role != "float":
        return Verdict(
            "the layer only moves, selects or converts values, or works on indices and masks"
        )
    layer, call = nodes.layer_id_of(node).key
    is_left = call in model.provenance.float_layers.get(layer, ())
    return Verdict("the recipe leaves this layer in float", "left_float") if is_left else None


def float_product(weight: ir.Value, is_packed: bool = False) -> Verdict:
    """The verdict for a conv or a matrix product that the file does not ask to run in integers."""
    if is_packed or unpacking(ops.before(weight, ["Transpose"]).producer()):
        return Verdict("the layer stores integer weights and computes in float", "float_arithmetic")
    if is_stored(weight):
        return Verdict("its weights are not quantized", "left_float")
    return Verdict("an input is not quantized", "not_rounded")


def by_layer(kernels: Sequence[Any]) -> Iterable[list[Any]]:
    groups = defaultdict(list)
    for kernel in (it for it in kernels if it.members):
        groups[kernel.members[-1].key].append(kernel)
    return groups.values()


def node_kernel(item: Any) -> NodeKernel:
    layer, call = item.members[-1].key if item.members else (None, None)
    return NodeKernel(item.name, layer, call, item.kernel, item.role, item.provider)


def layer_kernel(
    main: Any, own: Sequence[Any], source: ir.Node, verdict: Verdict, counted: set[Any]
) -> LayerKernel:
    """A layer's row. `own` is all of its kernels, and `main` is the one that computes `source`."""
    scope, others = Scope.of(main.members), [it for it in own if it is not main]
    return LayerKernel(
        layer=main.members[-1].layer,
        covers=list(scope.covers),
        call=main.members[-1].call,
        type=scope.op,
        op=ops.plain_op(source),
        kernel=main.kernel,
        integer=main.role == "integer",
        provider=main.provider,
        causes=list(verdict.causes),
        reason=verdict.reason,
        other_kernels=[it.kernel for it in others if it.role in ("integer", "float")],
        conversions=[it.kernel for it in others if it.role == "conversion"],
        float_kind=verdict.kind,
        stored_bytes=_stored_bytes([node for it in own for node in it.sources], counted),
    )
