"""Files whose nodes are named, ordered or wired in a less common way."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.ao.quantization as legacy
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.nn import functional as F

import pipeline
from tests import networks, onnx_tools, torch_forms
from tests.helpers import alarms, row, rows, sqnr_db

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::torch.jit.TracerWarning")

IMAGES = networks.images()
INPUTS = {"x": IMAGES}


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = networks.conv(), networks.conv()

    def forward(self, x):
        return self.second(F.pad(self.first(x).tanh(), (0, 1, 0, 1)))


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.conv_1, self.twice = (networks.conv() for _ in range(3))
        self.bn = nn.BatchNorm2d(4)  # folding it takes the name off the conv's weight
        self.fc_1, self.fc = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.twice(self.twice(self.bn(self.conv_1(self.conv(x)))))
        return self.fc(self.fc_1(x.flatten(2).transpose(1, 2)))


def exportable_qat(module, groups, data):
    """The default fake quantizers are fused with their observers, and do not export."""
    module = legacy.fuse_modules_qat(copy.deepcopy(module).train(), groups)
    module.qconfig = legacy.get_default_qat_qconfig("qnnpack", version=0)
    module = legacy.prepare_qat(module).eval()
    module(data)
    return module.apply(legacy.disable_observer)


def by_hand(path, steps, stored):
    """Each step is (operator, inputs, output). Nodes are numbered, as older exporters do."""
    graph = helper.make_graph(
        [
            helper.make_node(op, inputs.split(), [output], f"{op}_{number}")
            for number, (op, inputs, output) in enumerate(steps)
        ],
        "g",
        [helper.make_tensor_value_info("t0", onnx.TensorProto.FLOAT, ["n", 4])],
        [helper.make_tensor_value_info(steps[-1][2], onnx.TensorProto.FLOAT, ["n", 4])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()],
    )
    opset = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=8), path)
    return path


def rounded(source, scale, result):
    return [
        ("QuantizeLinear", f"{source} {scale} zero", f"{result}_int"),
        ("DequantizeLinear", f"{result}_int {scale} zero", result),
    ]


def test_numbers_that_two_more_nodes_have_shifted_do_not_decide_the_pairs(tmp_path):
    weights = {f"w{n}": torch.randn(4, 4).numpy() / 2 for n in range(12)}
    steps = [
        step
        for n in range(12)
        for step in (("MatMul", f"t{n} w{n}", f"u{n}"), ("Tanh", f"u{n}", f"t{n + 1}"))
    ]
    shifted = [*rounded("t0", "step", "r"), ("MatMul", "r w0", "u0"), *steps[1:]]
    qparams = {"step": np.float32(1 / 255), "zero": np.uint8(0)}
    models = [
        by_hand(tmp_path / "float.onnx", steps, weights),
        by_hand(tmp_path / "rounded.onnx", shifted, weights | qparams),
    ]

    result = pipeline.featuremap_similarity(models, torch.rand(16, 4))
    compared = pipeline.compare_weights(models, torch.rand(16, 4))

    assert len(result.tables["layers"]) == 24 and not alarms(result)
    assert [item["state"] for item in compared.tables["weights"]] == ["identical"] * 12


def test_an_absorbed_relu_is_seen_where_its_readers_round_differently(tmp_path):
    stored = {"w": np.diag(np.float32([1, -1, 1, -1]))}
    grids = {"fine": np.float32(1 / 255), "coarse": np.float32(1 / 200), "zero": np.uint8(0)}
    first = ("MatMul", "t0 w", "u")
    plain = [first, ("Relu", "u", "r"), ("Add", "r r", "y")]
    split = [first, *rounded("u", "fine", "a"), *rounded("u", "coarse", "b"), ("Add", "a b", "y")]
    models = [
        by_hand(tmp_path / "float.onnx", plain, stored),
        by_hand(tmp_path / "rounded.onnx", split, stored | grids),
    ]

    result = pipeline.featuremap_similarity(models, torch.rand(16, 4))

    assert row(result, "layers", layer="Relu_1")["max_abs_error"] < 0.51 / 200
    assert not alarms(result)


def test_the_input_of_a_pad_that_the_runtime_merges_into_a_conv_can_be_read(tmp_path):
    module = networks.build(Padded)
    path = onnx_tools.export(module, INPUTS, tmp_path / "padded.onnx")

    result = pipeline.featuremap_similarity([module, path], IMAGES)

    assert [item["layer"] for item in result.tables["layers"]] == ["first", ":tanh", "second"]
    assert all(item["sqnr_db"] > 80 for item in rows(result, "layers", state="ok"))


@pytest.mark.parametrize("how", ["", "qdq"])
def test_a_module_whose_name_ends_in_a_number_is_no_second_call(tmp_path, how):
    module = networks.build(Numbered)
    path = onnx_tools.quantize(onnx_tools.export(module, INPUTS, tmp_path / "m.onnx"), INPUTS, how)

    calls = {
        item["layer"]: item["calls"]
        for item in pipeline.check_shared([path], IMAGES).tables["calls"]
    }

    assert calls == {"conv": 1, "conv_1": 1, "twice": 2, "fc_1": 1, "fc": 1}


def test_an_absorbed_relu_is_seen_where_each_reader_has_its_own_quantizer(hybrid, tmp_path):
    source = onnx_tools.export(hybrid.module, hybrid.inputs, tmp_path / "float.onnx")
    path = onnx_tools.quantize(
        source, hybrid.inputs, "qdq", extra_options={"DedicatedQDQPair": True}
    )

    for models in ([hybrid.module, path], [path, source]):
        result = pipeline.featuremap_similarity(models, hybrid.inputs)

        assert row(result, "layers", layer="stem.1")["sqnr_db"] > 25
        assert not alarms(result)


def test_nodes_may_come_in_any_order(hybrid, tmp_path):
    half = convert_float_to_float16(onnx.load(hybrid.file("legacy")), keep_io_types=True)
    assert half.graph.node[-1].op_type == half.graph.node[-2].op_type == "Cast"
    onnx.save(half, tmp_path / "half.onnx")

    result = pipeline.featuremap_similarity([hybrid.module, tmp_path / "half.onnx"], hybrid.inputs)

    assert row(result, "layers", layer="fc")["sqnr_db"] > 40
    assert not result.tables["unmatched"] and not alarms(result)


def test_a_graph_that_writes_its_own_input_is_refused(tmp_path):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["x"])], "g", [x], [x])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")

    with pytest.raises(pipeline.InputError, match=r"not valid.*'x'"):
        pipeline.load_model(tmp_path / "m.onnx")


def test_weights_before_a_norm_that_stays_apart_are_compared_unfolded(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)).eval()
    module[1].running_var.fill_(9.0)
    inputs = {"x": torch.randn(16, 4)}
    path = onnx_tools.quantize(
        onnx_tools.export(module, inputs, tmp_path / "m.onnx"), inputs, "qdq"
    )
    stored = onnx_tools.stored(path)
    rounded = torch.tensor(stored["0.weight_quantized"] * stored["0.weight_scale"])

    result = pipeline.compare_weights([module, path], inputs)

    expected = sqnr_db(module[0].weight.detach(), rounded)
    assert row(result, "weights", name="0.weight")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert not result.tables["unmatched"]


@pytest.mark.parametrize("form", ["converted", "qat"])
def test_the_biases_of_an_exported_torch_ao_model_get_no_wrong_figure(tmp_path, form):
    layers = networks.conv(), nn.BatchNorm2d(4), nn.ReLU(), networks.conv()
    module = nn.Sequential(legacy.QuantStub(), *layers, legacy.DeQuantStub()).eval()
    make = torch_forms.converted if form == "converted" else exportable_qat
    made = make(module, [["1", "2", "3"]], IMAGES)
    path = onnx_tools.export(made, INPUTS, tmp_path / "m.onnx", opset=13)

    result = pipeline.compare_weights([module, path], IMAGES)

    assert row(result, "weights", name="4.bias")["cosine"] > 0.999
    assert all(item["cosine"] > 0.999 for item in result.tables["weights"])
