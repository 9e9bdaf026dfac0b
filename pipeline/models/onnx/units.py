"""Regroups the nodes into which onnxruntime's tools split an operator, under its original name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import stored_tensor

# Operators that only change a stored tensor's form.
REWRITERS = (*ops.QUANTIZERS, "Transpose", "Reshape", "Cast")
_ADDED_TO_NODES = re.compile(
    r"(/MatMulAddFusion/?(_token_\d+)?)?(_quant|(_matmul)?_Q[248]|_Bnb4)?$"
)
_ADDED_TO_TENSORS = re.compile(
    r"(_Transposed)?(_quantized|_QuantizeLinear_Input|(_DQ)?_Q[248]|_Bnb4)?$"
)


@dataclass(eq=False)
class Unit:
    """One operator of the float file."""

    main: ir.Node
    nodes: list[ir.Node]
    name: str
    op: str
    weight: ops.Operand
    bias: ir.Value | None = None
    # Quantizers between units are skipped. A writer of None is the model's input.
    writers: list[Unit | None] = field(default_factory=list)
    readers: list[Unit] = field(default_factory=list)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_transposed(self) -> bool:
        """Whether a quantization tool has transposed its stored weight."""
        value = self.weight.value
        return value is not None and "_Transposed" in str(stored_source(value).name)

    @property
    def stored_addend(self) -> ir.Value | None:
        """The stored tensor that an Add adds, if it has one."""
        values = [item.value for item in ops.operands(self.main)] if self.op == "Add" else []
        return next(filter(is_stored, values), None)


def read_units(graph: ir.Graph, with_subgraphs: bool = False) -> list[Unit]:
    """The graph's units, in execution order."""
    reads = dict(nodes.data_nodes(graph, with_subgraphs))
    owners: dict[ir.Node, Unit] = {}
    for node in reads:
        if ops.plain_op(node) in nodes.WEIGHTED_OPS:
            unit = _weighted_unit(node)
            owners.update(dict.fromkeys(unit.nodes, unit))
    for node in reads:
        if node not in owners and not ops.is_quantizer(node):
            owners[node] = Unit(node, [node], "", ops.plain_op(node), ops.operand(node, 1))
    units = [owners[node] for node in reads if node in owners and owners[node].nodes[-1] is node]
    taken: set[str] = set()
    for unit in units:
        unit.name = unit.name or _ADDED_TO_NODES.sub("", unit.main.name or "", count=1)
        if not unit.name or unit.name in taken:
            unit.name = former_name(unit.result)
        taken.add(unit.name)
        for value in (value for node in unit.nodes for value in reads.get(node, ())):
            writer = owners.get(before_quantizers(value).producer())  # type: ignore[arg-type]
            if writer is not unit and writer not in unit.writers:
                unit.writers.append(writer)
                if writer is not None:
                    writer.readers.append(unit)
    return units


def former_name(value: ir.Value) -> str:
    """A tensor's name in the float file."""
    return _ADDED_TO_TENSORS.sub("", str(value.name), count=1)


def before_quantizers(value: ir.Value) -> ir.Value:
    return ops.before(value, ops.QUANTIZERS)


def after_quantizers(value: ir.Value) -> Iterator[ir.Value]:
    """Yields the value, and each value that is derived from it by quantizers alone."""
    yield value
    for node, position in value.uses():
        if ops.is_quantizer(node) and position == 0:
            yield from after_quantizers(node.outputs[0])


def stored_source(value: ir.Value) -> ir.Value:
    """The tensor in the file that quantizers, casts and reshapes turn into this one."""
    return ops.before(value, REWRITERS)


def stored_original(value: ir.Value) -> ir.Value:
    """Like `stored_source`, but also looks through the Identity nodes of tied weights."""
    return ops.before(value, (*REWRITERS, "Identity"))


def is_stored(value: ir.Value | None) -> bool:
    """Whether the value is a tensor stored in the file, other than a scalar."""
    tensor = None if value is None else stored_tensor(stored_original(value))
    return tensor is not None and len(tensor.shape) > 0


def _weighted_unit(node: ir.Node) -> Unit:
    name = _ADDED_TO_NODES.sub("", node.name or "", count=1)
    weight, bias = ops.operand(node, 1), ops.operand(node, 2).value
    unit = Unit(node, [node], name, ops.plain_op(node), weight, bias)
    unit.nodes += filter(None, ops.rescaling(node))
    adder = ops.sole_reader(unit.result)
    if adder is not None and adder.op_type == "Add" and unit.bias is None:
        is_gemms = unit.result.name == f"{adder.outputs[0].name}_MatMul"
        if is_gemms or (adder.name or "").endswith("_bias_add"):
            unit.bias = next(value for value in adder.inputs if value is not unit.result)
            unit.nodes.append(adder)
    # Dynamic quantization first turns each Gemm into a MatMul and, for a bias, an Add.
    is_split = len(unit.nodes) > 1 and name.endswith("_MatMul")
    if unit.op == "MatMul" and is_split and (unit.bias or "Gemm" in name or unit.is_transposed):
        unit.name, unit.op = _ADDED_TO_NODES.sub("", name.removesuffix("_MatMul"), count=1), "Gemm"
    if "/MatMulAddFusion" in (node.name or ""):
        _take_reshapes(unit)
    return unit


def _take_reshapes(unit: Unit) -> None:
    """Adds to the unit the Reshape on each side of a Gemm that was made from a MatMul and an
    Add."""
    source = unit.main.inputs[0]
    before = before_quantizers(source).producer() if source else None
    if before is not None and _is_reshape(before, "gemm_input") and len(before.successors()) == 1:
        unit.nodes.insert(0, before)
    following = (node for value in after_quantizers(unit.result) for node in value.consumers())
    unit.nodes += [node for node in following if _is_reshape(node, "gemm_output")][:1]


def _is_reshape(node: ir.Node, prefix: str) -> bool:
    return node.op_type == "Reshape" and (node.name or "").startswith(prefix)
