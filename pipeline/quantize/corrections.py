"""Writes bias correction and compensated rounding into a fake-quantized graph.

The float weights stay as they are. Each correction is an offset on the way to the quantizer.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from pipeline.core import progress
from pipeline.models.graph import nodes
from pipeline.models.graph.operands import operands_of
from pipeline.models.graph.rounding import qparams_at
from pipeline.quantize.layer_inputs import LayerInput
from pipeline.quantize.recipe import Weights
from pipeline.quantize.weight_rounding import round_weight

Wanted = tuple[Weights, LayerInput, Tensor | None]  # and the factors that equalised the input


@torch.no_grad()
def correct_weights(module: GraphModule, wanted: Mapping[Node, Wanted]) -> None:
    constants = nodes.constant_nodes(module.graph)
    for node in progress.track(wanted, "rounding weights", len(wanted)):
        options, layer_input, factors = wanted[node]
        given = operands_of(node)
        assert given is not None
        weight, qparams = (
            nodes.constant_value(nodes.source_of(given.weight)),
            qparams_at(given.weight, constants),
        )
        assert qparams is not None
        rounded, error = round_weight(weight, qparams, options, layer_input, factors)
        if options.rounding == "compensated":
            _add_offset(module, node, given.weight, rounded - weight)
        if options.bias_correction and given.bias:
            _add_offset(module, node, given.bias, -error)
    module.recompile()


def _add_offset(module: GraphModule, layer: Node, operand: Node, offset: Tensor) -> None:
    reader = layer
    while nodes.is_quantizer_node(operand):
        reader, operand = operand, operand.all_input_nodes[0]
    name = f"{nodes.OFFSET_PREFIX}{reader.name}"
    stored = nodes.store(module, reader, name, offset, trains=False)
    with module.graph.inserting_before(reader):
        corrected = module.graph.call_function(torch.ops.aten.add.Tensor, (operand, stored))
    reader.replace_input_with(operand, corrected)
