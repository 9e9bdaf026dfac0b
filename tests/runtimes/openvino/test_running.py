"""Running and tapping ONNX files on OpenVINO."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import pipeline
from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.models.onnx import files
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.runtime import OpenVino
from tests.helpers import row, sqnr_db
from tests.qdq_graphs import layer
from tests.runtimes.openvino.test_kernels import opened, parsed


def test_outputs_keep_their_order_and_types_beside_an_unused_input():
    text = """(float[N] unused, int64[N] x) => (int64[N] y, bool[N] b, int64[N] y, int64[N] x) {
        y = Add(x, x)  b = Greater(y, x) }"""
    feed = {"unused": np.zeros(2, "f"), "x": np.array([-3, 4])}

    found = OpenVino().load(files.OnnxFile.of(parsed(text)))(feed)

    assert [it.tolist() for it in found] == [[-6, 8], [False, True], [-6, 8], [-3, 4]]
    assert [it.dtype for it in found] == [np.int64, bool, np.int64, np.int64]


def test_what_a_dropout_reads_keeps_its_name():
    text = """(float[N,4] x) => (float[N,8] y) {
        a = Dropout(x)  h = MatMul(a, w)  b = Dropout(h)  y = Relu(b) }"""
    model = opened(parsed(text, w=np.ones((4, 8), "f")))

    result = pipeline.profile_ops({"m": model}, torch.ones(3, 4))

    assert row(result, "totals")["flops"] == 2 * 3 * 4 * 8


def test_an_integer_that_it_would_cut_to_32_bits_is_refused():
    run = OpenVino().load(files.OnnxFile.of(parsed("(int64[N] x) => (int64[N] y) { y = Neg(x) }")))

    with pytest.raises(InputError, match="'x'"):
        run({"x": np.array([2**31])})


def test_weights_are_read_from_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES_HELD", 0)
    proto = parsed(
        "(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=2 * np.eye(32, dtype="f")
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    model = pipeline.load_model(tmp_path / "m.onnx", runtime="openvino")

    assert model.file.path is not None
    assert model.run(pipeline.load_data(torch.ones(1, 32)).first())[""].eq(2).all()


def test_taps_need_no_stated_shapes_and_keep_the_integer_kernel(monkeypatch):
    """Each input is 1.4 and rounds to 1, so the layer gives 8 in place of 11.2."""
    plain, rounded = layer(x=None, w=None, y=None), layer(x="int8")
    (zero_point,) = (it for it in rounded.graph.initializer if it.name == "x_zero")
    zero_point.raw_data = np.int8(-5).tobytes()
    models = {"float": opened(plain), "int8": opened(rounded)}
    compiled, session = [], library.session
    monkeypatch.setattr(library, "session", lambda it: compiled.append(it) or session(it))

    result = pipeline.featuremap_similarity(models, torch.full((2, 8, 4, 4), 1.4))

    found = row(result, "layers", layer="layer")
    expected = pytest.approx(20 * np.log10(11.2 / 3.2), abs=0.01)
    assert (found["sqnr_db"], found["local_sqnr_db"]) == (expected, expected)
    tapped = [it for it in compiled if any(port.element_type.is_integral() for port in it.outputs)]
    kernels = [op for it in tapped for op in it.get_runtime_model().get_ops()]
    convs = [op for op in kernels if op.rt_info["layerType"].astype(str) == "Convolution"]
    assert {op.input(0).get_element_type().bitwidth for op in convs} == {8}  # AMX takes int8 too


def test_channel_factors_after_a_mean_are_computed_as_the_file_says():
    text = """(float[N,6,32] x) => (float[N,8] y) <int64[1] axes = {1}> {
        m = ReduceMean<keepdims = 0>(x, axes)  y = MatMul(m, w) }"""
    source = opened(parsed(text, w=torch.randn(32, 8).numpy()))
    inputs = torch.randn(16, 6, 32) * torch.logspace(-1, 1, 32)
    batch, recipe = pipeline.load_data(inputs).first(), {"activations": {"equalize": 0.5}}

    made = pipeline.quantize(source, inputs, recipe=recipe, runtime="openvino").model

    assert made.runtime == "openvino" and "Mul" in {it.op_type for it in made.proto.graph.node}
    assert sqnr_db(source.run(batch)[""], made.run(batch)[""]) > 30


def test_a_precision_that_the_processor_lacks_is_not_silently_f32():
    offered = library.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    file, runtime = opened(layer()).file, OpenVino(precision="bf16")

    if "BF16" in offered:
        assert library.provider(runtime.compile(file)) == "CPU bf16"
    else:
        with pytest.raises(DeviceAbsentError, match="bf16"):
            runtime.compile(file)


@pytest.mark.slow
def test_its_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(3)")
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "
    ours = "from pipeline.runtimes.openvino.library import core; core().available_devices"

    codes = [
        subprocess.run([sys.executable, "-c", start + it]).returncode
        for it in (ours, "import openvino")
    ]

    assert codes == [0, 3]
