"""Writes encodings into an ONNX graph, as QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.models.base import Provenance
from pipeline.models.export_check import require_alike
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import quantized, store
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.encodings import Encodings, LayerEncoding
from pipeline.quantize.onnx_graph.edits import take_over_output
from pipeline.quantize.onnx_graph.layer_ids import raise_opset
from pipeline.quantize.onnx_graph.lowering import OPSET_WITH_4_AND_16_BITS, fix_batch, lower
from pipeline.quantize.onnx_graph.preparation import with_graph, with_notes
from pipeline.quantize.simulator.parts import Name, Op
from pipeline.quantize.simulator.runs import Run
from pipeline.quantize.writers.edits import write
from pipeline.quantize.writers.onnx_blocks import BlockWriter, compute_rotary_tables
from pipeline.quantize.writers.simulation import to_changes


def to_onnx_model(encodings: Encodings, source: OnnxModel, provenance: Provenance) -> OnnxModel:
    """`source` is the float model that the encodings' simulator was made from."""
    editor = _Editor(encodings)
    turned = {name for name, weight in source.stored_weights().items() if weight.is_transposed}
    rescalings = [item.transposed(turned) for item in write(encodings, editor)]
    if encodings.sim.support.keeps_reduced_axes:
        editor.keep_reduced_axes()
    blocks = BlockWriter(editor.graph)
    for layer, own in encodings.blocks.items():
        blocks.write(map(editor.node_of, layer.ops), own)
    compute_rotary_tables(editor.graph)
    editor.graph.sort()
    model = with_graph(source, editor.graph)
    is_wide = any(own.qparams.bits > 8 for own in encodings.activations.values())
    if is_wide or any(own.options.bits == 4 for own in encodings.layers.values()):
        raise_opset(model, OPSET_WITH_4_AND_16_BITS)
    lower(model, provenance)
    if (provenance.recipe or {}).get("accelerator", {}).get("fixed_batch"):
        fix_batch(model.graph)
    ir.external_data.load_to_model(model)
    digest = hashlib.sha256()
    for value in model.graph.initializers.values():
        digest.update(value.const_value.tobytes() if value.const_value else b"")
    provenance = replace(
        provenance,
        precision="quantized",
        quantization_id=digest.hexdigest()[:24],
        rescalings=(*provenance.rescalings, *rescalings),
    )
    return with_notes(model, source, provenance)


@torch.no_grad()
def require_as_simulated(made: OnnxModel, encodings: Encodings, data: Data) -> None:
    sim, changes = encodings.sim, to_changes(encodings)
    require_alike(
        "the quantized file",
        made.simulation(),
        lambda batch: Run(sim, batch, changes).outputs,
        lambda batch: Run(sim, batch).outputs,
        data,
    )


class _Editor:
    def __init__(self, encodings: Encodings) -> None:
        self._sim, source = encodings.sim, encodings.sim.source
        self.graph: ir.Graph = source.clone()
        self._nodes = dict(zip(source, self.graph, strict=True))
        self._values: dict[Any, ir.Value] = dict(zip(source.inputs, self.graph.inputs, strict=True))
        for node, own in self._nodes.items():
            self._values.update(zip(node.outputs, own.outputs, strict=True))
        self._read: dict[tuple[Name, ir.Node], ir.Value] = {}  # what a reader now gets instead
        outputs = (value for node in self.graph.all_nodes() for value in node.outputs)
        self._taken = {it.name for it in (*outputs, *self.graph.inputs, *self.graph.all_nodes())}
        self._taken.update(self.graph.initializers)

    def write_layer(self, op: Op, layer: LayerEncoding) -> None:
        self._store(op, self._sim.weight_of(op), layer.quantized_weight(), layer.qparams)
        if layer.bias is not None:
            name = self._sim.bias_of(op)
            bias = layer.bias if layer.bias_shift is None else layer.bias + layer.bias_shift
            self._store(self._sim.readers[name][0], name, bias, layer.bias_qparams)

    def round(self, name: Name, qparams: QuantParams, readers: Sequence[Op] | None) -> None:
        """Each reader gets a dequantize of its own, which runtimes fuse with it."""
        value = self._values[name]
        if readers is None:
            users = list(value.consumers())  # including Shape, which would keep the writer in float
        else:
            users = [self.node_of(op) for op in readers]
            value = self._read.get((name, users[0]), value)
        if qparams.dynamic:
            levels, *given = self._add(ops.DYNAMIC_QUANTIZE, value, count=3).outputs
        else:
            given = self._parameters(value, qparams)
            levels = self._add(ops.QUANTIZE, value, *given).outputs[0]
        for user in users:
            self._replace(name, user, self._add(ops.DEQUANTIZE, levels, *given).outputs[0])
        if readers is None and value.is_graph_output() and not value.is_graph_input():
            rounded = self._add(ops.DEQUANTIZE, levels, *given).outputs[0]
            rounded.type = value.type
            take_over_output(value, rounded, self._free(f"{value.name}_QuantizeLinear_Input"))

    def multiply(
        self, name: Name, factors: Tensor, readers: Sequence[Op], qparams: QuantParams | None
    ) -> None:
        users = [self.node_of(op) for op in readers]
        value = self._read.get((name, users[0]), self._values[name])
        stored = self._stored(f"{self._values[name].name}_equalization", factors, qparams)
        node = self._add("Mul", value, stored)
        layer_id = replace(nodes.layer_id_of(users[0]), parameters=None, output=None)
        node.metadata_props[LAYER_ID_KEY] = layer_id.to_json()
        for user in users:
            self._replace(name, user, node.outputs[0])

    def keep_reduced_axes(self) -> None:
        """Makes each reduction keep its axes, followed by a Squeeze that gives the layer's
        result."""
        for node in [it for it in self.graph if it.op_type.startswith("Reduce")]:
            axes, listed = ops.input_of(node, 1), node.attributes.get_ints("axes")
            if node.attributes.get_int("keepdims", 1) or not (axes or listed):
                continue
            axes = axes or self._constant(f"{node.name}_axes", np.array(listed, np.int64))
            kept = self._add(node.op_type, *filter(None, node.inputs))
            kept.attributes.update({**node.attributes, "keepdims": ir.AttrInt64("keepdims", 1)})
            kept.metadata_props.update(node.metadata_props)
            kept.metadata_props.pop(nodes.OUTPUTS_KEY, None)
            node.op_type, (node.name, kept.name) = "Squeeze", (kept.name, node.name)
            node.attributes.clear()
            node.resize_inputs(2)
            node.replace_input_with(0, kept.outputs[0])
            node.replace_input_with(1, axes)

    def node_of(self, op: Op) -> ir.Node:
        written: Any = op.writes[0]
        return self._nodes[written.producer()]

    def _replace(self, name: Name, user: ir.Node, new: ir.Value) -> None:
        old = self._read.get((name, user), self._values[name])
        self._read[name, user] = new
        for part in (user, *nodes.inner_nodes(user)):
            for position in (n for n, value in enumerate(part.inputs) if value is old):
                part.replace_input_with(position, new)

    def _store(self, op: Op, name: Name, tensor: Tensor, qparams: QuantParams | None) -> None:
        node, position = self.node_of(op), op.reads.index(name)
        old: Any = node.inputs[position]
        node.replace_input_with(position, self._stored(old.name, tensor, qparams))

    def _stored(self, name: str, tensor: Tensor, qparams: QuantParams | None) -> ir.Value:
        if qparams is None:
            return self._constant(name, tensor.contiguous().numpy())
        levels = self._constant(f"{name}_quantized", quantized(tensor.contiguous(), qparams))
        given = self._parameters(levels, qparams)
        axis = {} if qparams.axis is None else {"axis": qparams.axis}
        return self._add(ops.DEQUANTIZE, levels, *given, **axis).outputs[0]

    def _parameters(self, value: ir.Value, qparams: QuantParams) -> list[ir.Value]:
        if qparams.scale is None or qparams.block_size or not qparams.is_integer:
            raise InputError(
                f"an algorithm asks for {qparams.dtype} per {qparams.granularity}. The file "
                "needs integers, with fixed scales per tensor or channel."
            )
        scale = qparams.scale.float().reshape(() if qparams.axis is None else -1)
        found = [self._constant(f"{value.name}_scale", scale.numpy())]
        if qparams.dtype != "int32":
            zeros = torch.tensor(0) if qparams.zero_point is None else qparams.zero_point
            array = zeros.expand_as(qparams.scale).reshape(scale.shape).numpy()
            found.append(self._constant(f"{value.name}_zero_point", array.astype(qparams.dtype)))
        return found

    def _constant(self, name: str, array: np.ndarray) -> ir.Value:
        return store(self.graph, self._free(name), array)

    def _add(self, op_type: str, *inputs: ir.Value, count: int = 1, **attributes: Any) -> ir.Node:
        stem = str(inputs[0].name).removesuffix("_QuantizeLinear_Output")
        node = ir.node(op_type, inputs, attributes, num_outputs=count)
        node.name = self._free(f"{stem}_{op_type}")
        for value in node.outputs:
            value.name = self._free(f"{node.name}_Output")
        self.graph.append(node)
        return node

    def _free(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        self._taken.add(free := next(each for each in names if each not in self._taken))
        return free
