"""Writes weights in blocks as onnxruntime's MatMulNBits and GatherBlockQuantized."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.quant_params import constant, store
from pipeline.models.onnx.units import stored_source
from pipeline.models.rescaling import FACTORS
from pipeline.quantize.blocks import Blocks, packed
from pipeline.quantize.onnx_graph.edits import insert, rewrite

_DOMAIN = "com.microsoft"
# With this level, the kernel quantizes each block of its input to int8. With float inputs, 8-bit
# weights decode ten times slower than the float model.
_ACCURACY_LEVEL = 4


class BlockWriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        # Keyed by the id of the factors, which the readers of one input share.
        self._factors: dict[int, ir.Value] = {}
        self._scaled: dict[tuple[ir.Value | None, ir.Value], ir.Value] = {}

    def write(self, readers: Iterable[ir.Node], blocks: Blocks) -> None:
        """Replaces the linears and lookups that read one stored matrix with blockwise operators."""
        *_, last = readers = list(readers)
        scheme, graph = blocks.scheme, self._graph
        own = nodes.layer_id_of(last).parameters
        weight: Any = last.inputs[last.op_type != "Gather"]
        name = (own and own.weight) or stored_source(weight).name
        graph.opset_imports.setdefault(_DOMAIN, 1)
        table = self._stored(f"{name}_Q{scheme.bits}", blocks.levels.flatten(1))
        # onnxruntime computes these once, as it loads. With its optimisations off it does so in
        # each run, and would then give zeros if the levels were stored in their final shape.
        shape = self._stored(f"{name}_shape", torch.tensor(blocks.levels.shape))
        levels = _constant_node("Reshape", f"{name}_levels", table, shape)
        codes = self._stored(f"{name}_codes", blocks.codes)
        codes = _constant_node("Cast", f"{name}_steps", codes, to=ir.DataType.FLOAT)
        units = self._stored(f"{name}_units", blocks.units)
        given = [_constant_node("Mul", f"{name}_scales", codes, units), None]
        if blocks.zero_points is not None:
            given[1] = self._stored(f"{name}_zero_points", packed(blocks.zero_points, scheme.bits))
        factors = None
        if blocks.factors is not None:
            if id(blocks.factors) not in self._factors:
                self._factors[id(blocks.factors)] = self._stored(
                    f"{name}_{FACTORS}", blocks.factors
                )
            factors = self._factors[id(blocks.factors)]
        layout = {"bits": scheme.bits, "block_size": scheme.block_size}
        outputs, count = blocks.codes.shape
        sizes = {"K": count * scheme.block_size, "N": outputs, "accuracy_level": _ACCURACY_LEVEL}
        for node in readers:
            if node.op_type == "Gather":
                _as_lookup(node, [table, node.inputs[1], *filter(None, given)], layout, factors)
            else:
                inputs = [
                    self._input_of(node, factors),
                    levels,
                    *given,
                    None,
                    ops.input_of(node, 2),
                ]
                while inputs[-1] is None:
                    inputs.pop()
                rewrite(node, "MatMulNBits", *inputs, **layout, **sizes)
                node.domain = _DOMAIN

    def _input_of(self, node: ir.Node, factors: ir.Value | None) -> ir.Value | None:
        if factors is None:
            return node.inputs[0]
        if (key := (node.inputs[0], factors)) not in self._scaled:
            self._scaled[key] = insert(node, "Mul", *key)
        return self._scaled[key]

    def _stored(self, name: str, tensor: Tensor) -> ir.Value:
        return store(self._graph, name, tensor.contiguous().numpy())


def _as_lookup(node: ir.Node, inputs: list[Any], layout: Any, factors: ir.Value | None) -> None:
    if factors is None:
        rewrite(node, "GatherBlockQuantized", *inputs, **layout)
        node.domain = _DOMAIN
    else:
        rows = insert(node, "GatherBlockQuantized", *inputs, **layout)
        rows.producer().domain = _DOMAIN
        rewrite(node, "Mul", rows, factors)


def compute_rotary_tables(graph: ir.Graph) -> None:
    """Replaces rotary tables of cosines and sines, which take megabytes, with nodes that compute
    them from the frequencies. Tables of any other form are kept."""
    places = {"GroupQueryAttention": 7, "RotaryEmbedding": 1}
    starts = ((n, places[n.op_type]) for n in graph if n.op_type in places)
    pairs: Any = (n.inputs[at + (at == 1 and bool(n.domain)) :][:2] for n, at in starts)
    for pair in dict.fromkeys(map(tuple, pairs)):
        tables: Any = list(map(constant, pair))
        if len(tables) < 2 or any(it is None or it.ndim != 2 or len(it) < 2 for it in tables):
            continue
        turns = tables[0] + 1j * tables[1].astype(np.float64)
        positions = np.arange(len(turns))[:, None]
        frequencies, size = np.unwrap(np.angle(turns), axis=0)[-1] / positions[-1], abs(turns[0, 0])
        gaps = abs(turns - size * np.exp(1j * positions * frequencies))
        if (gaps > 4 * np.finfo(np.float32).eps * (positions + 1)).any():  # beyond float error
            continue
        name = str(pair[0].name)
        numbers = {"start": 0, "end": len(turns), "step": 1, "rates": frequencies, "size": size}
        stored = {
            k: store(graph, f"{name}_{k}", np.array(v, np.float32)) for k, v in numbers.items()
        }
        angles = _constant_node("Range", f"{name}_positions", *list(stored.values())[:3])
        axes = store(graph, f"{name}_axes", np.array([1], np.int64))
        angles = _constant_node("Unsqueeze", f"{name}_column", angles, axes)
        angles = _constant_node("Mul", f"{name}_angles", angles, stored["rates"])
        for old, op_type in zip(pair, ("Cos", "Sin"), strict=True):
            new = _constant_node(op_type, f"{name}_{op_type}", angles)
            new = _constant_node("Mul", f"{old.name}_", new, stored["size"])
            new.type, new.shape = old.type, old.shape  # it gives the context length
            old.replace_all_uses_with(new)


def _constant_node(op_type: str, name: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
    """Appends a node and returns its output. The graph must be sorted afterwards."""
    node = ir.node(op_type, inputs, attributes, name=name)
    node.outputs[0].name = name
    inputs[0].graph.append(node)  # type: ignore[union-attr]
    return node.outputs[0]
