"""Finds, for each layer of a float simulator, the corresponding weight matrix in another model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.models.base import Model, Weight
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.units import is_stored
from pipeline.models.onnx.weights import operand_weight
from pipeline.quantize.blocks import matrix_of
from pipeline.quantize.simulator.parts import Op, QuantSim, is_float

_ALIKE = 0.5  # the least cosine similarity. Even 2-bit weights keep 0.8
_ROWS_COMPARED = 64
_WEIGHT_POSITIONS = {"MatMul": 1, "Gemm": 1, "Gather": 0}


class WeightPairs:
    """Reads each matrix on demand, so that a second model is never held in memory."""

    def __init__(self, sim: QuantSim, reference: Model, model: Model) -> None:
        self._sim, self._theirs = sim, dict(_stored(model))
        self.names = {
            op: reference.name_map(op.covers[0])
            for op in sim.ops
            if op.members
            and (op.operands or (op.table is not None and self._is_trained(op)))
            and is_float(sim.constants.get(sim.weight_of(op)))
        }

    def matrix(self, op: Op) -> Weight | None:
        """The other model's weight for this layer, with its values laid out as by `matrix_of`. A
        tensor under another name counts only if it is in the same block and has similar values."""
        name, own = self.names[op], matrix_of(self._sim, op)
        others = (it for it in self._theirs if _numbers(it) == _numbers(name))
        read = (self._theirs[it]() for it in ([name] if name in self._theirs else others))
        layouts = [
            replace(it, tensor=values)
            for it in read
            if it and len(it.shape) == 2
            for stored in [it.values.float()]
            for values in (stored, stored.T)
            if values.shape[1] == own.shape[1] and len(values) >= len(own)
        ]
        parts = [replace(it, tensor=part) for it in layouts for part in self._part(op, it.values)]
        best = max(parts, key=partial(_likeness, own), default=None)
        if best and _likeness(own, best) > _ALIKE:
            return best
        # An exporter may regroup the rows of a fused layer, from head by head to q, k and v.
        for it in layouts if len(own) <= 3 * own.shape[1] else ():
            rows = torch.cdist(own, it.values).argmin(1)
            moved = replace(it, tensor=it.values[rows])
            if _likeness(own, moved) > _ALIKE and len(rows.unique()) > len(rows) * 0.9:
                return moved
        return best if name in self._theirs else None

    def _is_trained(self, lookup: Op) -> bool:
        """Whether a lookup reads a trained embedding, and not an exporter's table of rotary
        angles."""
        return lookup.members[0].type == "Embedding" or lookup.covers[0] in self._theirs

    def _part(self, op: Op, values: Tensor) -> Iterator[Tensor]:
        """The whole matrix or, if it joins several layers that read one input, this layer's
        rows."""
        sim = self._sim
        readers = [it for it in sim.readers[sim.input_of(op)] if it.product] if op.product else []
        for group in ([op], readers):
            if sum(sizes := [len(matrix_of(sim, it)) for it in group]) == len(values):
                yield values.split(sizes)[group.index(op)]
                return


def _stored(model: Model) -> Iterator[tuple[str, Callable[[], Weight | None]]]:
    """A loader for each layer's weight. In an ONNX file weights are found through their nodes,
    since a tied tensor has only one name."""
    if not isinstance(model, OnnxModel):
        weights = model.weights()
        for name in (name for name in weights if name.endswith(".weight")):
            yield model.name_map(name).removesuffix(".weight"), partial(weights.get, name)
        return
    for node, _ in nodes.data_nodes(model.graph):
        at = _WEIGHT_POSITIONS.get(ops.plain_op(node))
        if at is not None and is_stored(ops.operand(node, at).value):
            yield nodes.layer_id_of(node).members[0].layer, partial(operand_weight, node, at)


def _numbers(name: str) -> list[str]:
    return re.findall(r"\.(\d+)", name)


def _likeness(own: Tensor, other: Weight) -> float:
    step = max(len(own) // _ROWS_COMPARED, 1)
    one, two = (it[::step].flatten().float().nan_to_num(0, 0, 0) for it in (own, other.values))
    return float(functional.cosine_similarity(one, two, dim=0))
