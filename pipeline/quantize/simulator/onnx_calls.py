"""Runs single ONNX nodes, or a few together, on torch tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper

from pipeline.models.onnx.files import OnnxFile
from pipeline.quantize.simulator.onnx_functions import FUNCTIONS
from pipeline.runtimes.base import FileRuntime, Session

_MOST_AXES = 6
_TOLERANCE = 1e-3  # of the greatest value


class NodeRunner:
    """Weights are fed as inputs, so all nodes with the same type and attributes share a session."""

    def __init__(self, model: onnx.ModelProto, runtime: FileRuntime) -> None:
        self._model, self._runtime = model, runtime
        self._sessions: dict[Any, Session] = {}

    def of_node(self, node: ir.Node, reads: Sequence[ir.Value]) -> Callable[..., list[Any]]:
        proto = ir.serde.serialize_node(node)
        del proto.metadata_props[:]
        proto.name = proto.doc_string = ""
        inputs, outputs = [str(value.name) for value in reads], list(filter(None, proto.output))
        # Subgraphs need the names.
        if not any(attribute.HasField("g") for attribute in proto.attribute):
            plain = {"": ""} | {name: f"v{n}" for n, name in enumerate([*inputs, *outputs])}
            proto.input[:] = [plain[name] for name in proto.input]
            proto.output[:] = [plain[name] for name in proto.output]
            inputs, outputs = [plain[name] for name in inputs], [plain[name] for name in outputs]
        return self.of_graph([proto], [], inputs, outputs)

    def differentiable(self, node: ir.Node, reads: Sequence[ir.Value]) -> Callable[..., list[Any]]:
        """The node as a torch function, if that matches the runtime on the first call. Otherwise
        the runtime runs it, without a gradient."""
        chosen = real = self.of_node(node, reads)
        function = FUNCTIONS.get(node.op_type)
        given = {name: item.value for name, item in node.attributes.items()}
        given |= {"outputs": len(node.outputs)} if node.op_type == "Split" else {}
        places = [None if value is None else reads.index(value) for value in node.inputs]
        named = [n for n, value in enumerate(node.outputs) if value.name]
        is_read = [bool(it.uses()) or it.is_graph_output() for it in node.outputs if it.name]
        function_is_untried = function is not None

        def in_torch(*values: Any) -> list[Any]:
            assert function is not None
            found = function(*(None if n is None else values[n] for n in places), **given)
            found = [found] if isinstance(found, torch.Tensor) else found
            return [found[n] if n < len(found) else None for n in named]

        def call(*values: Any) -> list[Any]:
            nonlocal chosen, function_is_untried
            if function_is_untried:
                function_is_untried, expected = False, real(*values)
                with suppress(Exception):  # such as an attribute that the function lacks
                    pairs = itertools.compress(
                        zip(expected, in_torch(*values), strict=True), is_read
                    )
                    if all(itertools.starmap(_is_same, pairs)):
                        chosen = in_torch
            return chosen(*values)

        return call

    def of_graph(
        self,
        nodes: Sequence[onnx.NodeProto],
        stored: Sequence[onnx.TensorProto],
        inputs: list[str],
        outputs: list[str],
    ) -> Callable[..., list[Any]]:
        content = b"".join(node.SerializeToString() for node in nodes)

        def call(*values: Any) -> list[Any]:
            arrays = [_to_numpy(value) for value in values]
            key = content, tuple(map(_type_of, arrays))
            if key not in self._sessions:
                declared = list(map(_declared, inputs, arrays))
                results = [onnx.ValueInfoProto(name=name) for name in outputs]
                graph = helper.make_graph(nodes, "part", declared, results, stored)
                self._sessions[key] = self._start(graph)
            feed = dict(zip(inputs, arrays, strict=True))
            return list(map(to_torch, self._sessions[key](feed)))

        return call

    def _start(self, graph: onnx.GraphProto) -> Session:
        model = helper.make_model(
            graph,
            ir_version=max(self._model.ir_version, onnx.IR_VERSION_2019_1_22),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        return self._runtime.load(OnnxFile(model))


def _is_same(expected: torch.Tensor, found: torch.Tensor) -> bool:
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    size = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    is_float = expected.is_floating_point()
    return is_float and found.allclose(expected, 0, _TOLERANCE * size, equal_nan=True)


def to_torch(value: Any) -> Any:
    """Converts an array to a tensor. Sequences, and types that torch lacks, stay as they are."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    if value.dtype.type.__module__ != "numpy":
        return value
    return torch.from_numpy(value if value.flags.writeable else value.copy())


def _to_numpy(value: Any) -> Any:
    return value.detach().contiguous().numpy() if isinstance(value, torch.Tensor) else value


def _type_of(value: Any) -> tuple[bool, np.dtype[Any], tuple[int | None, ...] | None]:
    if isinstance(value, list):
        return True, value[0].dtype if value else np.dtype(np.float32), None
    # onnxruntime treats the `sizes` of a Resize as empty if their length is dynamic.
    may_be_sizes = value.dtype == np.int64 and value.ndim == 1 and len(value) <= _MOST_AXES
    return False, value.dtype, value.shape if may_be_sizes else (None,) * value.ndim


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    is_sequence, dtype, shape = _type_of(value)
    declare = (
        helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    )
    return declare(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
