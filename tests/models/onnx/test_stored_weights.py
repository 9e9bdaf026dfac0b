"""Weights that are tied, that reach a kernel as looked-up integers, or that lie in subgraphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

import pipeline
from tests.helpers import alarms, row, rows

RNG = np.random.default_rng(1)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')


def store(graph, **shapes):
    arrays = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    graph.initializer.extend(numpy_helper.from_array(it, name) for name, it in arrays.items())
    return arrays


def both_forms(model, folder, **extra_options):
    files = {name: folder / f"{name}.onnx" for name in ("float", "int8")}
    onnx.save(model, files["float"])
    quantize_dynamic(*files.values(), reduce_range=True, extra_options=extra_options)
    return {name: pipeline.load_model(file) for name, file in files.items()}


def sqnr(exact, rounded):
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - rounded).sum())


def dequantized(graph, name):
    stored = {it.name: numpy_helper.to_array(it).astype(float) for it in graph.initializer}
    return (stored[f"{name}_quantized"] - stored[f"{name}_zero_point"]) * stored[f"{name}_scale"]


def kernel_counts(models, inputs):
    found = pipeline.kernels(models, inputs).summary["models"]["int8"]
    return found["integer_kernels"], found["quantized_layers"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_that_hands_its_integers_to_a_linear(is_tied, tmp_path):
    head = "same = Identity(table) turned = Transpose(same) y = MatMul(mixed, turned)"
    model = parsed(f"""g (int64[n, 4] ids) => (float[n, 4, m] y) {{
        looked_up = Gather(table, ids) mixed = MatMul(looked_up, mix)
        {head if is_tied else "y = Tanh(mixed)"} }}""")
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    table = store(model.graph, table=(50, 32), mix=(32, 32))["table"]
    models, ids = both_forms(model, tmp_path), torch.from_numpy(RNG.integers(0, 50, (8, 4)))
    expected = sqnr(table[ids], dequantized(models["int8"].proto.graph, "table")[ids])

    drift = pipeline.featuremap_similarity(models, ids)

    assert drift.tables["layers"][0]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert alarms(drift) == []
    assert [it.parameter_count() for it in models.values()] == [50 * 32 + 32 * 32] * 2
    integer, quantized = kernel_counts(models, ids)
    assert quantized == 1 + is_tied and 1 <= integer <= quantized


def test_equal_vectors_that_are_stored_once_are_still_two_parameters(tmp_path):
    model = parsed("g (float[n, 4] x) => (y) { b = Identity(a) t = Add(x, a) y = Mul(t, b) }")
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    store(model.graph, a=(4,))
    onnx.save(model, tmp_path / "net.onnx")

    assert pipeline.load_model(tmp_path / "net.onnx").parameter_count() == 8


BRANCH = "{0} () => (float[4, 16] {0}_y) {{ {0}_y = MatMul(x, {1}) }}"
HOLDERS = {
    "If": f"""top = ReduceMax<keepdims=0>(x) c = Cast<to=9>(top)
        y = If<then_branch = {BRANCH.format("a", "u")},
               else_branch = {BRANCH.format("b", "v")}>(c)""",
    "Loop": """two = Constant<value = int64 {2}>()
        y = Loop<body = a (int64 i, bool go, float[4, 16] h) => (bool on, float[4, 16] next) {
            on = Identity(go) t = MatMul(h, u) next = MatMul(t, v) }>(two, , x)""",
    "Scan": """y = Scan<num_scan_inputs = 1, body = a (float[16] h) => (float[16] next) {
            t = MatMul(h, u) next = MatMul(t, v) }>(x)""",
}


def holding(op):
    """Two 16×16 matrices, each stored in the subgraph that reads it."""
    model = parsed(f"g (float[4, 16] x) => (float[4, 16] y) {{ {HOLDERS[op]} }}")
    inner = [item.g for item in model.graph.node[-1].attribute if item.HasField("g")]
    return model, store(inner[0], u=(16, 16)) | store(inner[-1], v=(16, 16))


@pytest.mark.parametrize("op", HOLDERS)
def test_weights_in_a_subgraph_are_counted_and_compared(op, tmp_path):
    model, arrays = holding(op)
    models, x = both_forms(model, tmp_path, EnableSubgraph=True), torch.randn(4, 16)
    attributes = (item for node in models["int8"].proto.graph.node for item in node.attribute)
    (home,) = (it.g for it in attributes if "u_scale" in {t.name for t in it.g.initializer})

    weights = pipeline.compare_weights(models, x)

    assert [it.parameter_count() for it in models.values()] == [512, 512]
    assert [it.provenance.precision for it in models.values()] == ["float", "quantized"]
    counter = 8 * (op == "Loop")
    assert [it.size_bytes() - counter for it in models.values()] == [2048, 512 + 2 * (4 + 1)]
    assert {item["name"] for item in weights.tables["weights"]} == {"u", "v"}
    expected = sqnr(arrays["u"], dequantized(home, "u"))
    assert row(weights, "weights", name="u")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert kernel_counts(models, x) == (2, 2)
    assert len(rows(pipeline.check_quantizers(models, x), "quantizers", part="weights")) == 2


def test_a_file_whose_branches_the_quantizer_passed_over_is_float(tmp_path):
    passed_over = both_forms(holding("If")[0], tmp_path)["int8"]

    assert (passed_over.provenance.precision, passed_over.size_bytes()) == ("float", 2048)


def test_two_branches_may_store_different_weights_under_one_name(tmp_path):
    model, _ = holding("If")
    second = model.graph.node[-1].attribute[-1].g
    second.initializer[0].name = second.node[0].input[1] = "u"
    onnx.save(model, tmp_path / "net.onnx")
    onnxruntime.InferenceSession(tmp_path / "net.onnx")  # so it is a valid file

    assert pipeline.load_model(tmp_path / "net.onnx").parameter_count() == 512
