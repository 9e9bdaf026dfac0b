"""`.xml` files, as OpenVINO's converter and NNCF write them."""

import hashlib
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline.cache.inputs import model_hashes
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Tap
from pipeline.runtimes.openvino.library import core, openvino
from tests.runtimes.openvino.test_kernels import parsed

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    """Two convs read one tensor, so that only their names tell them apart."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.BatchNorm2d(4)
        self.side = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
        self.act, self.norm, self.fc = nn.SiLU(), nn.LayerNorm(4), nn.Linear(4, 3)
        for norm in (self.bn, self.side[1], self.norm):
            nn.init.uniform_(norm.weight, 0.5, 2)
            nn.init.normal_(norm.bias)

    def forward(self, x):
        return self.fc(self.norm(self.act(self.bn(self.conv(x)) + self.side(x)).mean((2, 3))))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def images():
    return torch.randn(4, 4, 5, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, net, images):
    folder, ov = tmp_path_factory.mktemp("xml"), openvino()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (images,), folder / "float.onnx", dynamo=False, opset_version=17)
        models = {
            "onnx": ov.convert_model(folder / "float.onnx"),
            "plain": core().read_model(folder / "float.onnx"),  # its shapes are not folded
            "traced": ov.convert_model(net, example_input=images),
            "exported": ov.convert_model(torch.export.export(net, (images,))),
        }
    for name, model in models.items():
        ov.save_model(model, folder / f"{name}.xml")
    return folder


@pytest.fixture
def ops():
    return openvino().opset13


def saved(folder, result, *inputs):
    openvino().save_model(openvino().Model([result], list(inputs)), folder / "m.xml", False)
    return pipeline.load_model(folder / "m.xml")


def named(op, name):
    op.friendly_name = name
    return op


def rounded(ops, x, low, high, levels=256):
    return ops.fake_quantize(x, *np.float32([low, high, low, high]), levels)


def linear(ops, x, weight):
    return named(ops.matmul(x, weight, False, True), "__module.fc/aten::linear/MatMul")


def unpacked(ops, levels, scale, zero_point=None):
    values = ops.convert(levels, "f32")
    values = values if zero_point is None else ops.subtract(values, np.float32(zero_point))
    return ops.multiply(values, np.float32(scale))


@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("onnx", "torch"),
        ("onnx", "float.onnx"),
        ("plain", "float.onnx"),
        ("traced", "torch"),
        ("traced", "float.onnx"),
        ("exported", "torch"),
    ],
)
def test_layers_and_weights_have_the_float_models_names(folder, net, images, source, reference):
    is_torch = reference == "torch"
    models = {"float": net if is_torch else folder / reference, "xml": folder / f"{source}.xml"}
    drift = pipeline.featuremap_similarity(models, images)
    convs = {"bn", "side.1"} if is_torch else {"conv", "side.0"}
    errors = {row["layer"]: row["sqnr_db"] for row in drift.tables["layers"]}
    assert errors.keys() == convs | {":add", "act", ":mean", "norm", "fc"}
    assert all(50 < error < 90 for error in errors.values())  # float16 has 11 bits
    weights = pipeline.compare_weights(models, images)
    errors = {row["name"]: row["sqnr_db"] for row in weights.tables["weights"]}
    layers = "conv", "side.0", "norm", "fc"
    assert errors.keys() == {f"{it}.{role}" for it in layers for role in ("weight", "bias")}
    assert min(errors.values()) > 60
    assert not drift.findings + weights.findings


def test_the_file_itself_runs_and_both_of_its_parts_count(folder, images, tmp_path):
    path, weights = folder / "onnx.xml", folder / "onnx.bin"
    model = pipeline.load_model(path)
    compiled = core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(
        model.run(Batch((images,)))[""], torch.from_numpy(compiled(images.numpy())[0])
    )
    facts = model.describe()
    assert (model.runtime, facts["precision"], facts["half_precision"]) == (
        "openvino",
        "float",
        True,
    )
    assert facts["file_bytes"] == path.stat().st_size + weights.stat().st_size
    assert model.parameter_count() == (72 + 4) + (16 + 4) + 8 + 15
    hashes = model_hashes(model, path, None)
    assert hashlib.sha256(weights.read_bytes()).hexdigest() in hashes["files"].values()
    copy = model.save(tmp_path)
    assert copy.read_bytes() == path.read_bytes()
    assert pipeline.load_model(copy).content() == model.content()
    copy.with_suffix(".bin").write_bytes(weights.read_bytes()[:-2] + b"\x01\x02")
    assert pipeline.load_model(copy).content() != model.content()
    assert not pipeline.check_quantizers({"xml": model}, images).findings


@pytest.mark.parametrize(
    ("low", "high", "levels", "expected"),
    [
        (0, 25.5, 256, ("uint8", 0, 255, 0.1, 0)),
        (-5.5, 20, 256, ("uint8", 0, 255, 0.1, 55)),
        (-12.8, 12.7, 256, ("int8", -128, 127, 0.1, 0)),
        (-12.7, 12.7, 255, ("int8", -127, 127, 0.1, 0)),
        (-0.25, 1.25, 16, ("uint4", 0, 15, 0.1, 2.5)),
        ([0, -2], [25.5, 49], 256, ("uint8", 0, 255, [0.1, 0.2], [0, 10])),
    ],
)
def test_a_fake_quantize_is_a_quantizer(ops, tmp_path, low, high, levels, expected):
    x = ops.parameter([-1, 2], np.float32)
    weight = ops.constant(np.eye(2, dtype=np.float32))
    model = saved(tmp_path, linear(ops, rounded(ops, x, low, high, levels), weight), x)
    (own,) = model.quantizers(Batch((torch.zeros(1, 2),)))
    assert (own.layer, own.part, own.dtype, own.low, own.high) == ("fc", "inputs", *expected[:3])
    assert own.scale.tolist() == pytest.approx(expected[3])
    assert own.zero_point.tolist() == pytest.approx(expected[4])
    assert model.provenance.precision == "quantized"


@pytest.mark.parametrize("units", [1, 2])
def test_a_layer_is_read_and_forced_as_its_quantizer_rounds_it(ops, tmp_path, units):
    """With other `units`, the FakeQuantize gives another range than it takes."""
    x = ops.parameter([-1, 2], np.float32)
    first = named(ops.abs(x), "__module.abs/aten::abs/Abs")
    levels = ops.fake_quantize(first, *np.float32([0, 127.5, 0, 127.5 * units]), 256)
    model = saved(tmp_path, linear(ops, levels, ops.constant(np.float32([[1, 2]]))), x)
    batch, tap = Batch((torch.tensor([[-1.1, 200.0]]),)), Tap("abs", 0, "")
    assert model.trace(batch, [tap]).layers[tap].tolist() == [[1.0, 127.5]]
    forced = model.trace(batch, [tap], {tap: torch.tensor([[0.6, 2.1]])})
    assert forced.layers[tap].tolist() == [[1.0, 127.5]]
    assert forced.outputs[""].item() == pytest.approx(units * (0.5 + 2 * 2.0))


def test_compressed_weights_are_read_with_their_scales(ops, tmp_path):
    ov, levels = openvino(), np.int8([[1, 2, 3, 4], [5, 6, 7, 8]])
    nibbles = ops.constant(levels.reshape(2, 2, 2).astype(np.uint8), ov.Type.u4)
    blocks = unpacked(ops, nibbles, [[[1], [2]], [[3], [4]]], [[[1], [0]], [[8], [8]]])
    floats = ops.constant(np.float32([[0.26, 1, 2, 99], [-0.6, 0, 1, 2]]))
    cases = [
        (unpacked(ops, levels, [[0.5], [2]]), [[0.5, 1, 1.5, 2], [10, 12, 14, 16]], "int8", 0, 0),
        (ops.reshape(blocks, [2, 4], False), [[0, 1, 6, 8], [-9, -6, -4, 0]], "uint4", 1, 2),
        (
            rounded(ops, floats, -63.5, 63.5, 255),
            [[0.5, 1, 2, 63.5], [-0.5, 0, 1, 2]],
            "int8",
            None,
            0,
        ),
    ]
    for weight, values, *layout in cases:
        x = ops.parameter([-1, 4], np.float32)
        model = saved(tmp_path, linear(ops, x, weight), x)
        own = model.weights()["fc.weight"]
        assert own.values.tolist() == values
        assert [own.qparams.dtype, own.qparams.axis, own.qparams.block_size] == layout
        assert model.run(Batch((torch.eye(4),)))[""].T.tolist() == values


def test_a_table_that_lost_its_name_goes_by_its_layer(ops, tmp_path):
    ids, table = ops.parameter([-1], np.int64), unpacked(ops, np.int8([[1, 2], [3, 4]]), [[1], [2]])
    model = saved(
        tmp_path, named(ops.gather(table, ids, 0), "__module.words/aten::embedding/Gather"), ids
    )
    assert {name: it.values.tolist() for name, it in model.weights().items()} == {
        "words.weight": [[1, 2], [6, 8]]
    }


def test_smoothquant_is_no_layer_and_no_error_of_the_weights(ops, tmp_path):
    x = ops.parameter([-1, 2], np.float32)
    smooth = named(ops.multiply(x, np.float32([[0.5, 4]])), "x_0_0/nncf_smooth_quant")
    weight = unpacked(ops, np.int8([[8, 2], [-16, 1]]), 0.25)
    model = saved(tmp_path, linear(ops, rounded(ops, smooth, 0, 25.5), weight), x)
    assert model.weights()["fc.weight"].values.tolist() == [[1, 2], [-2, 1]]
    reference = nn.Sequential()
    reference.add_module("fc", nn.Linear(2, 2, bias=False))
    drift = pipeline.featuremap_similarity({"float": reference, "xml": model}, torch.ones(2, 2))
    assert [row["layer"] for row in drift.tables["layers"]] == ["fc"]
    assert not drift.tables["unmatched"]


def test_a_range_that_is_too_narrow_is_found(ops, tmp_path):
    x = ops.parameter([-1, 8], np.float32)
    first = named(ops.abs(x), "__module.abs/aten::abs/Abs")
    weight = ops.constant(np.eye(8, dtype=np.float32))
    model = saved(tmp_path, linear(ops, rounded(ops, first, 0, 1), weight), x)
    result = pipeline.check_quantizers({"xml": model}, torch.linspace(0, 4, 512).reshape(64, 8))
    assert [(it.code, it.layer) for it in result.findings] == [("clipping", "abs")]


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        (".bin", None, "missing"),
        (".bin", lambda it: it[:-1], "truncated"),
        (".xml", lambda it: it[:500], "as XML"),
        (".xml", lambda it: b"<annotation><object/></annotation>", "not an OpenVINO model"),
        (".xml", lambda it: it.replace(b'type="Swish"', b'type="Custom"'), "Custom"),
    ],
)
def test_a_damaged_file_is_refused(folder, tmp_path, suffix, change, cause):
    for part in (".xml", ".bin"):
        shutil.copy(folder / f"onnx{part}", tmp_path)
    file = tmp_path / f"onnx{suffix}"
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(InputError, match=cause):
        pipeline.load_model(tmp_path / "onnx.xml")


def test_an_output_may_be_a_constant(ops, tmp_path):
    ov, x = openvino(), ops.parameter([1, 2], np.float32)
    ov.save_model(ov.Model([ops.relu(x), ops.shape_of(x)], [x]), tmp_path / "m.xml")
    outputs = pipeline.load_model(tmp_path / "m.xml").run(Batch((torch.tensor([[-1.0, 3]]),)))
    assert [it.tolist() for it in outputs.values()] == [[[0, 3]], [1, 2]]


def converted(folder, text, **stored):
    model = core().read_model(parsed(text, **stored).SerializeToString())
    openvino().save_model(model, folder / "m.xml", False)
    return pipeline.load_model(folder / "m.xml")


def test_a_branch_has_weights_and_no_known_kernel(tmp_path):
    text = """(float[N,8] x) => (float[N,8] y) { s = ReduceSum<keepdims = 0>(x)  c = Cast<to = 9>(s)
        y = If(c) <then_branch = a () => (float[N,8] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[N,8] q) { q = Neg(x) }> }"""
    model = converted(tmp_path, text, w=np.ones((8, 8), "f"))
    assert model.backend.kernels(model).layers[-1].integer is None
    usage = model.backend.memory(model, Batch((torch.ones(1, 8),)), 1)
    assert usage.layers[-1].weight_bytes == 8 * 8 * 4


def test_the_products_of_a_recurrent_layer_are_not_left_out_of_the_count(tmp_path):
    text = """(float[3,1,4] x) => (float[3,1,1,4] y) {
        h = LSTM<hidden_size = 4>(x, w, w)  y = MatMul(h, v) }"""
    model = converted(tmp_path, text, w=np.ones((1, 16, 4), "f"), v=np.ones((4, 4), "f"))
    result = pipeline.profile_ops({"m": model}, torch.ones(3, 1, 4))
    assert result.tables["totals"][0]["flops"] is None


def test_a_model_with_a_state_is_refused(ops, tmp_path):
    x = ops.parameter([1, 2], np.float32)
    total = ops.add(x, ops.read_value(x, "sum", np.float32, [1, 2]))
    model = openvino().Model([ops.result(total)], [ops.assign(total, "sum")], [x])
    openvino().save_model(model, tmp_path / "m.xml")
    with pytest.raises(InputError, match="state"):
        pipeline.load_model(tmp_path / "m.xml")


def test_what_needs_an_onnx_graph_says_so(folder, images):
    path = folder / "onnx.xml"
    for call in (
        lambda: pipeline.quantize(path, images),
        lambda: pipeline.deploy_device({"xml": path}, images),
        lambda: pipeline.sensitivity({"xml": path, "float": folder / "float.onnx"}, images),
    ):
        with pytest.raises(InputError, match="converted from"):
            call()
