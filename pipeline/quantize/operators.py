"""What quantization needs to know of the operators without weights, by their names in ONNX."""

from __future__ import annotations

import math

from pipeline.models.layer_graph import Kind
from pipeline.quantize.simulator.parts import Name, Op, QuantSim

# These compute in integers if an input is quantized already.
JOINS = ("Add", "Mul", "Concat")
UNARY = ("Sigmoid", "HardSigmoid", "LeakyRelu", "AveragePool")
# These work on each channel separately, and pass a positive factor through unchanged.
BY_CHANNEL = ("Add", "LeakyRelu", "AveragePool", "MaxPool", "Pad", "Resize")
# Beyond this input on either side, a gate is 0 or 1 to within half a step. HardSigmoid gets some
# margin: a range that ends at exactly 3 has its last level inside, where hardswish is not 0.
GATES = {"Sigmoid": 8.0, "HardSigmoid": 3.25}


def data_inputs(sim: QuantSim, op: Op) -> tuple[Name, ...]:
    """The inputs that the op's integer kernel takes in quantized form."""
    if op.operands:
        return (sim.input_of(op),)
    return op.reads if op.type in (*JOINS, "MatMul") else op.reads[:1]


def gated_input(sim: QuantSim, op: Op) -> Name | None:
    """The input that a gate multiplies, as in SiLU, hardswish and squeeze-excite, or None."""
    others = [name for name in op.reads if _gate_behind(sim, name) is None]
    return others[0] if op.type == "Mul" and len(op.reads) == 2 == len(others) + 1 else None


def useful_range(sim: QuantSim, name: Name) -> tuple[float, float]:
    """The range beyond which a value's readers no longer respond to it."""
    readers = [op for op in sim.readers[name] if not op.reads_shape_only]
    gates = [op for op in readers if op.type in GATES]
    others = [op for op in readers if op not in gates]
    if not gates or name in sim.outputs.values():
        return -math.inf, math.inf
    end = max(GATES[op.type] for op in gates)
    if not others:
        return -end, end
    gate = gates[0].writes[0]
    own = {name, next((it.name for it in sim.activations if it.source == gate), gate)}
    is_gated = all(op.type == "Mul" and set(op.reads) == own for op in others)
    return -end if is_gated else -math.inf, math.inf


def is_relu6(sim: QuantSim, name: Name) -> bool:
    writer = sim.writers.get(name)
    return bool(writer and Kind.RELU6 in (writer.kind, *(it.kind for it in writer.members[-1:])))


def _gate_behind(sim: QuantSim, name: Name) -> Op | None:
    while (writer := sim.writers.get(name)) and writer.keeps_scale:
        name = writer.reads[0]
    return writer if writer and writer.type in GATES else None
