"""Writes encodings as changes to their simulator, so that no model has to be built.

Equalisation's factors are undone after each quantizer. So every value keeps its float scale, and
any subset of the changes is valid on its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from pipeline.quantize.blocks import Blocks
from pipeline.quantize.encodings import ActivationEncoding, Encodings
from pipeline.quantize.simulator.parts import Name, Op

_Rounding = Callable[[Tensor], Tensor]


def to_changes(encodings: Encodings) -> dict[Name, Tensor | Op]:
    sim = encodings.sim
    changes: dict[Name, Tensor | Op] = {}
    for op, layer in encodings.layers.items():
        weight, factors = layer.quantized_weight(), layer.output_factors
        if layer.input_factors is not None or factors is not None:
            undone = None if factors is None else 1 / factors
            weight = op.as_product.scaled(weight, layer.input_factors, undone)
        changes[sim.weight_of(op)] = weight
        if layer.bias is not None:
            changes[sim.bias_of(op)] = layer.quantized_bias() / (1 if factors is None else factors)
    ops: dict[Op, Op] = {}  # a float model has no switches, so its ops quantize
    for shared, blocks in encodings.blocks.items():
        for op in shared.ops:  # dequantized in each run, to avoid a second float model in memory
            ops[op] = op.with_input(sim.weight_of(op), partial(_unpacked, op, blocks))
    for tensor, own in encodings.activations.items():
        rounding = _rounding(own)
        if tensor.switches:
            changes |= {it.name: _rounding_output(it.off, rounding) for it in tensor.switches}
        elif tensor.by_writer:
            writer = sim.writers[tensor.name]
            ops[writer] = _rounding_output(ops.get(writer, writer), rounding)
        else:
            for op in tensor.consumers:
                ops[op] = ops.get(op, op).with_input(tensor.name, rounding)
    return changes | {op.writes[0]: op for op in ops.values()}


def _unpacked(op: Op, blocks: Blocks, _: Tensor) -> Tensor:
    return blocks.matrix().T if op.product and op.product.inputs_first else blocks.matrix()


def _rounding(own: ActivationEncoding) -> _Rounding:
    plain, factors = own.qparams.fake_quantize, own.factors
    return plain if factors is None else lambda x: plain(x * factors).div_(factors)


def _rounding_output(op: Op, rounding: _Rounding) -> Op:
    return replace(op, call=lambda *values: [rounding(*op.call(*values))])
