"""Runs integer kernels beside exact twins, on the same inputs.

Without VNNI, x86 adds each pair of uint8 × int8 products in 16 bits, and the sum sticks at the
limit. With 128 added to the weights and their zero point, the same integers go through the
uint8 × uint8 kernel, which is exact on every processor. A MatMulNBits that rounds its input gets a
twin that multiplies in float.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ErrorSums
from pipeline.models.fixed_batch import Filling
from pipeline.models.onnx import ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.quant_params import constant, operand_qparams
from pipeline.models.quant_params import QuantParams
from pipeline.runtimes.onnxruntime import sessions
from pipeline.runtimes.onnxruntime.taps import to_unsigned

# The positions of each kernel's weights and their zero points among its inputs.
# ConvInteger passes its operands the other way round, and is exact with int8 weights.
WEIGHT_INPUTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), ((3, 5),)),
    **dict.fromkeys(("MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
}
_EXACT = "::exact"
_IN_FLOAT32 = 1
_ONE_STEP = 1.5  # two kernels may round a tie differently
_FLOAT_NOISE = 1e-5  # of the largest value, where the kernel scales its sums in float32


@dataclass
class Gap:
    """Between a kernel's output and the exact one."""

    qparams: QuantParams | None
    sums: ErrorSums = field(default_factory=ErrorSums)
    wrong: int = 0  # values that differ by more than rounding
    worst: tuple[float, float] = (0.0, 0.0)  # the exact and the real value

    @property
    def scale(self) -> float | None:
        scale = self.qparams and self.qparams.scale
        return None if scale is None else abs(float(scale))

    def add(self, exact: Tensor, real: Tensor) -> None:
        if not exact.numel():
            return
        if self.qparams is not None:
            exact, real = map(self.qparams.dequantize, (exact, real))
        noise = _FLOAT_NOISE * float(exact.nan_to_num(0, 0, 0).abs().max())
        allowed = _ONE_STEP * self.scale if self.scale else noise * exact.is_floating_point()
        if not exact.is_floating_point():  # the sums themselves
            exact, real = exact.double(), real.double()
        error = (exact - real).abs_().nan_to_num_(0).flatten()
        self.sums.add(exact, real)
        self.wrong += int((error > allowed).sum())
        if error.max() > abs(self.worst[0] - self.worst[1]):
            at = int(error.argmax())
            self.worst = float(exact.flatten()[at]), float(real.flatten()[at])


def measure_gaps(
    model: OnnxModel, optimized: OnnxFile, kernels: Sequence[ir.Node], data: Data
) -> dict[ir.Node, Gap]:
    """The optimised graph runs as it is, so that the extra outputs change no kernel."""
    setup = sessions.setup_of(model)
    options = {**setup.session_options, "graph_optimization_level": "disable"}
    setup = replace(setup, session_options=options)
    file = _with_twins(optimized, kernels)
    # With threads given the weights are packed, as in the sessions that users run.
    session = sessions.start_session(file, model.device, torch.get_num_threads(), setup)
    results = {node: ops.rounded_result(node) for node in kernels}
    gaps = {node: Gap(result and operand_qparams(result)) for node, result in results.items()}
    names = [f"{_result(node)}{suffix}" for node in kernels for suffix in (_EXACT, "")]
    for batch in data.tracked("checking integer kernels"):
        arrays = sessions.run_session(session, names, model.feed(batch))
        filling = Filling.of(batch, model.fixed_batch_size)
        for node, gap in gaps.items():
            pair = [torch.from_numpy(np.asarray(arrays[_result(node) + s])) for s in (_EXACT, "")]
            exact, real = map(filling.cut, pair)
            is_cut = exact is not None and real is not None and exact.shape == real.shape
            gap.add(*((exact, real) if is_cut else pair))
    return gaps


def _result(node: ir.Node) -> str:
    return next(value.name for value in node.outputs if value.name)


def _with_twins(file: OnnxFile, kernels: Sequence[ir.Node]) -> OnnxFile:
    proto = onnx.ModelProto()
    proto.CopyFrom(file.proto)
    graph, unsigned = proto.graph, {}
    known = {value.name for value in graph.output}
    for node in kernels:
        twin = ir.serde.serialize_node(node)
        twin.name += _EXACT
        twin.output[:] = [name and name + _EXACT for name in twin.output]
        for position in (
            position for pair in WEIGHT_INPUTS.get(node.op_type, ()) for position in pair
        ):
            value = ops.input_of(node, position)
            if value not in unsigned:
                unsigned[value] = _add_unsigned(graph, value)
            twin.input.extend([""] * (position + 1 - len(twin.input)))
            twin.input[position] = unsigned[value]
        for attribute in twin.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = _IN_FLOAT32
        graph.node.append(twin)
        wanted = (_result(node), _result(node) + _EXACT)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in known)
    return replace(file, proto=proto)


def _add_unsigned(graph: onnx.GraphProto, value: ir.Value | None) -> str:
    """The name of that int8 tensor plus 128. A zero point that is left out is 0."""
    name = f"{value.name if value else ''}::uint8"
    array = np.zeros((), np.int8) if value is None else constant(value)
    if array is not None:
        graph.initializer.append(numpy_helper.from_array(to_unsigned(array), name))
        return name
    assert value is not None
    wide, offset, moved = (f"{name}:{step}" for step in ("wide", "offset", "moved"))
    graph.initializer.append(numpy_helper.from_array(np.array(128, np.int32), offset))
    graph.node.extend(
        [
            helper.make_node("Cast", [str(value.name)], [wide], to=onnx.TensorProto.INT32),
            helper.make_node("Add", [wide, offset], [moved]),
            helper.make_node("Cast", [moved], [name], to=onnx.TensorProto.UINT8),
        ]
    )
    return name
