"""The operands of a graph's convs and linears."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import WEIGHTED, Kind

# These only pick or rearrange values, so their output can stay on their input's grid.
GRID_KEEPING = frozenset(
    "max_pool1d max_pool2d max_pool3d flatten view reshape unsafe_view permute transpose "  # noqa: SIM905
    "squeeze unsqueeze clone contiguous".split()
)


@dataclass(frozen=True)
class Operands:
    """Of a conv or a linear."""

    input: Node
    weight: Node
    bias: Node | None
    output_axis: int | None  # of the weight; a grouped transposed conv has none
    is_linear: bool


def operands_of(node: Node) -> Operands | None:
    kind = nodes.op_kind(node)
    if kind not in WEIGHTED and nodes.op_name(node) != "addmm":
        return None
    given = nodes.arguments(node)
    if kind not in WEIGHTED:  # GPT-2 writes its linears so, with the weight transposed
        is_plain = not node.kwargs and _rank(given["self"]) == 1
        return Operands(given["mat1"], given["mat2"], given["self"], 1, True) if is_plain else None
    axis = 0 if kind is not Kind.CONV_TRANSPOSE else 1 if given.get("groups", 1) == 1 else None
    return Operands(given["input"], given["weight"], given.get("bias"), axis, kind is Kind.LINEAR)


def _rank(node: Node) -> int:
    """Nodes that were put in after export, such as quantizers, have no example value."""
    while "val" not in node.meta and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return int((node.meta["val"] if "val" in node.meta else nodes.constant_value(node)).ndim)
