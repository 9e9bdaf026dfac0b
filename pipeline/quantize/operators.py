"""What quantization needs to know of the operators without weights, by their names in ONNX."""

from __future__ import annotations

import math

from pipeline.models.layer_graph import Kind
from pipeline.quantize.simulator.parts import Name, Op, QuantSim

# They compute on integers where an input is rounded already.
JOINS = ("Add", "Mul", "Concat")
UNARY = ("Sigmoid", "HardSigmoid", "LeakyRelu", "AveragePool")
# They work on each channel alone, and a positive factor on it comes out as it went in.
BY_CHANNEL = ("Add", "LeakyRelu", "AveragePool", "MaxPool", "Pad", "Resize")
# Past this on either side, a gate is 0 or 1 to within half a step. A hard one gets some room: a
# range that ends at 3 exactly has its last level inside, where hardswish is not 0.
GATES = {"Sigmoid": 8.0, "HardSigmoid": 3.25}


def data_inputs(sim: QuantSim, op: Op) -> tuple[Name, ...]:
    """Those that its integer kernel takes rounded."""
    if op.operands:
        return (sim.input_of(op),)
    return op.reads if op.type in (*JOINS, "MatMul") else op.reads[:1]


def gated_input(sim: QuantSim, op: Op) -> Name | None:
    """What a multiplication lets through, as in SiLU, hardswish and squeeze-excite."""
    others = [name for name in op.reads if _gate_behind(sim, name) is None]
    return others[0] if op.type == "Mul" and len(op.reads) == 2 == len(others) + 1 else None


def useful_range(sim: QuantSim, name: Name) -> tuple[float, float]:
    """Outside it, a value's readers give the same as at its end."""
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
