import copy
import os
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import pipeline
from pipeline.profiling.memory.gauges import resetting_peaks
from pipeline.runtimes.onnxruntime import memory as onnx_usage
from pipeline.runtimes.onnxruntime.memory import IN_USE, MARK, run_set_the_mark
from tests import networks, onnx_tools, torch_forms
from tests.helpers import alarms, assert_unchanged, findings, row, rows, snapshot

MB = 1_000_000
WEIGHTS = 4 * (256 * 1024 + 1024 * 256)
X = torch.ones(8, 256)


def perceptron():
    return nn.Sequential(nn.Linear(256, 1024, False), nn.Tanh(), nn.Linear(1024, 256, False))


class Spike(nn.Module):
    """A temporary of 4 MB for each sample. A batch of 3 ends the process."""

    def forward(self, x):
        if len(x) == 3:
            os._exit(9)
        return x[:, :1].repeat(1, MB).amax(1)


def onnx_model(nodes, stored, shape=("n", 256)):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", 1, shape)],
        [helper.make_tensor_value_info("y", 1, None)],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def onnx_spike():
    nodes = [
        helper.make_node("Tile", ["x", "repeats"], ["wide"], "tile"),
        helper.make_node("ReduceMax", ["wide"], ["y"], "max"),
    ]
    return onnx_model(nodes, {"repeats": np.array([1, 1000])})


@pytest.fixture(scope="module")
def isolated(tmp_path_factory):
    module = perceptron().eval()
    path = tmp_path_factory.mktemp("memory") / "float.onnx"
    onnx_tools.export(module, {"x": X}, path)
    models = {"float": module, "spike": Spike(), "onnx": path, "again": module}
    result = pipeline.memory(models, X, batch_size=[8, 3, 2], threads=1, by_layer=True)
    return SimpleNamespace(result=result, module=module)


@pytest.mark.slow
def test_weights_inputs_and_activations_are_apart(isolated):
    found = row(isolated.result, "memory", model="float", batch_size=8)
    hidden = 8 * 1024 * 4  # Tanh holds two of these
    assert (found["weight_bytes"], found["input_bytes"]) == (WEIGHTS, 8 * 256 * 4)
    assert found["activation_bytes"] == 2 * hidden
    assert found["peak_bytes"] == WEIGHTS + 8 * 256 * 4 + 2 * hidden
    assert found["default_peak_bytes"] == found["peak_bytes"]
    assert (found["device"], found["method"], found["isolated"]) == ("cpu", "torch allocator", True)


def test_the_order_of_models_changes_nothing(isolated):
    first, last = (rows(isolated.result, "memory", model=name) for name in ("float", "again"))
    assert [item | {"model": "again"} for item in first] == last


def test_a_crash_fails_its_row_only(isolated):
    spikes = rows(isolated.result, "memory", model="spike")
    made = [item["activation_bytes"] for item in spikes]
    assert made == pytest.approx([32 * MB, None, 8 * MB], abs=128)
    assert spikes[1]["peak_bytes"] is None
    assert "status 9" in spikes[1]["reason"]
    assert [(item.code, item.model) for item in isolated.result.findings] == [
        ("not_measured", "spike")
    ]


def test_onnx_counts_its_weights_once_and_none_of_our_copies(isolated):
    found = row(isolated.result, "memory", model="onnx", batch_size=8)
    assert found["weight_bytes"] == WEIGHTS
    assert 8 * (1024 + 256) * 4 <= found["activation_bytes"] <= 2 * 8 * 1024 * 4
    assert found["method"] == "onnxruntime arena"


def test_layers_have_the_same_names_and_weights_in_a_foreign_file(isolated):
    torch_rows = rows(isolated.result, "layers", model="float", batch_size=8)
    columns = "layer", "weight_bytes", "output_bytes", "live_bytes", "activation_bytes"
    assert [tuple(item[column] for column in columns) for item in torch_rows] == [
        ("0", WEIGHTS // 2, 32768, 32768, 32768),
        ("1", 0, 32768, 65536, 65536),
        ("2", WEIGHTS // 2, 8192, 32768 + 8192, 32768 + 8192),
    ]
    onnx_rows = rows(isolated.result, "layers", model="onnx", batch_size=8)
    assert [tuple(item[column] for column in columns[:3]) for item in onnx_rows] == [
        tuple(item[column] for column in columns[:3]) for item in torch_rows
    ]


def test_views_of_one_buffer_stay_so_in_the_fresh_process():
    """As cuDNN needs of an LSTM's weights."""
    module = perceptron()
    module[2].weight = nn.Parameter(module[0].weight.detach().T)

    found = row(pipeline.memory(module, X, by_layer=False), "memory")

    assert (found["weight_bytes"], found["isolated"]) == (WEIGHTS // 2, True)


@pytest.mark.usefixtures("in_process")
class TestInProcess:
    @pytest.mark.slow
    def test_packed_int8_weights_are_about_a_quarter(self, tmp_path):
        module = perceptron().eval()
        dynamic = torch.ao.quantization.quantize_dynamic(module)
        source = onnx_tools.export(module, {"x": X}, tmp_path / "float.onnx")
        models = [module, dynamic, onnx_tools.quantize(source, {"x": X}, "dynamic")]
        result = pipeline.memory(models, X)
        for name in ("model1", "model2"):
            found = row(result, "memory", model=name)
            assert found["weight_bytes"] == pytest.approx(WEIGHTS / 4, rel=0.03)
            first = next(r for r in rows(result, "layers", model=name) if "0" in r["covers"])
            assert first["weight_bytes"] == pytest.approx(WEIGHTS / 8, rel=0.03)
            assert found["isolated"] is False

    @pytest.mark.slow
    def test_an_onnx_temporary_is_counted_to_the_byte_but_for_rounding(self):
        found = row(pipeline.memory(onnx_spike(), X), "memory")
        assert found["activation_bytes"] == pytest.approx(8 * 256_000 * 4, abs=512)

    @pytest.mark.parametrize("has_arena", [True, False])
    @pytest.mark.slow
    def test_the_default_peak_is_what_malloc_gives_a_plain_session(self, has_arena, tmp_path):
        memray = pytest.importorskip("memray")
        steps = [("MatMul", "xw", "a"), ("Tanh", "a", "b"), ("Add", "ab", "c"), ("Mul", "ct", "y")]
        stored = {"w": np.ones((256, 4000), "float32"), "t": np.ones((500, 4000), "float32")}
        model = onnx_model([helper.make_node(*step) for step in steps], stored)
        content, x = model.SerializeToString(), torch.ones(500, 256)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, has_arena
        onnxruntime.InferenceSession(content, options)  # the first sets up the library itself
        with memray.Tracker(tmp_path / "capture"):
            session = onnxruntime.InferenceSession(content, options)
            for _ in range(5):
                session.run(None, {"x": x.numpy()})
        seen = memray.FileReader(tmp_path / "capture").metadata.peak_memory + x.nbytes

        chosen = {} if has_arena else {"enable_cpu_mem_arena": False}
        with resetting_peaks():  # as in the measuring process: samples would miss the top
            result = pipeline.memory(model, x, batch_size=500, threads=1, session_options=chosen)
        found = row(result, "memory")

        assert found["default_peak_bytes"] == pytest.approx(seen, rel=0.05)
        assert (found["default_peak_bytes"] > 1.3 * found["peak_bytes"]) == has_arena

    @pytest.mark.slow
    def test_what_packing_a_weight_took_is_not_an_activation(self):
        """Packing transposes 1 MB. The run holds only 1,024 bytes and 1,024 floats."""
        nodes = [
            helper.make_node("Cast", ["x"], ["q"], to=2),
            helper.make_node("QGemm", "qszwso", "y", domain="com.microsoft", transB=1),
        ]
        stored = {"s": np.ones((), "float32"), "z": np.zeros((), "uint8")}
        stored |= {"w": np.ones((1024, 1024), "int8"), "o": np.zeros((), "int8")}
        model = onnx_model(nodes, stored, (1, 1024))
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))

        result = pipeline.memory(model, torch.ones(1, 1024))

        found = row(result, "memory")
        assert found["activation_bytes"] == 1024 + 4096
        assert found["weight_bytes"] == pytest.approx(2**20, rel=0.01)
        assert [item["activation_bytes"] for item in rows(result, "layers")] == [1024, 1024 + 4096]

    @pytest.mark.slow
    def test_an_onnxruntime_without_statistics_falls_back_on_the_resident_set(self, monkeypatch):
        monkeypatch.setattr(onnx_usage, "MARK", "not in this version")
        result = pipeline.memory({"large": onnx_spike()}, X, batch_size=[32])
        found = row(result, "memory")
        assert found["activation_bytes"] == pytest.approx(32 * 256_000 * 4, rel=0.1)
        assert found["method"].startswith("resident set")
        assert all(item["live_bytes"] is None for item in result.tables["layers"])
        tiny = row(
            pipeline.memory(onnx_model([helper.make_node("Neg", "x", "y")], {}), X), "memory"
        )
        assert (tiny["peak_bytes"], tiny["activation_bytes"]) == (None, None)
        assert "cannot be read" in tiny["reason"]

    def test_an_onnx_weight_that_two_nodes_read_counts_once(self):
        nodes = [helper.make_node("Add", "xw", "a"), helper.make_node("Mul", "aw", "y")]
        result = pipeline.memory(onnx_model(nodes, {"w": np.ones((8, 256), "float32")}), X)
        assert row(result, "memory")["weight_bytes"] == 8192

    def test_scratch_inside_a_layer_is_in_its_activations_and_not_live_after_it(self):
        inner = networks.Apply(lambda x: torch.logsumexp(x, 1))  # it makes x - max(x) inside
        found = row(pipeline.memory(nn.Sequential(inner), X), "layers")
        assert (found["output_bytes"], found["live_bytes"]) == (32, 32)
        assert found["activation_bytes"] >= X.nbytes

    def test_tied_unsaved_and_unused_weights_are_held_once_each(self):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.spare = (nn.Linear(256, 256, False) for _ in range(3))
                self.b.weight = self.a.weight
                self.register_buffer("shift", torch.ones(256), persistent=False)
                self.gain = torch.ones(256)

            def forward(self, x):
                return self.b(self.a(x + self.shift)) * self.gain

        result = pipeline.memory(Net(), X)
        matrix = 256 * 256 * 4
        assert row(result, "memory")["weight_bytes"] == 2 * matrix + 2048
        by_layer = {item["layer"]: item["weight_bytes"] for item in result.tables["layers"]}
        assert by_layer == {":add": 1024, "a": matrix, "b": 0, ":mul": 1024, "spare": matrix}
        assert row(result, "layers", layer="spare")["live_bytes"] is None

    @pytest.mark.slow
    def test_every_form_has_figures_under_the_float_names(self, forms, held_out):
        models = {name: model for name, model in vars(forms).items() if name != "module"}
        before = snapshot(forms.module)
        result = pipeline.memory(models, held_out)
        assert not alarms(result)
        assert_unchanged(forms.module, before)
        convs = {n for n, part in forms.module.named_modules() if isinstance(part, nn.Conv2d)}
        for name in models:
            whole, layers = row(result, "memory", model=name), rows(result, "layers", model=name)
            assert whole["peak_bytes"] > whole["weight_bytes"] > 0
            assert convs <= {layer for item in layers for layer in item["covers"]}
            assert max(i["activation_bytes"] or 0 for i in layers) == whole["activation_bytes"]

    @pytest.mark.slow
    @pytest.mark.parametrize("convert", [torch_forms.converted, torch_forms.converted_fx])
    def test_a_converted_conv_net_has_int8_outputs_and_all_its_weights(self, convert):
        module, images = networks.settled(torch_forms.Stubbed()), networks.images()[:, :1]
        images = images.repeat(1, 4, 1, 1)
        groups = [torch_forms.Stubbed.GROUPS] if convert is torch_forms.converted else []
        result = pipeline.memory([module, convert(module, *groups, images)], images)
        layers = rows(result, "layers", model="model1")
        conv = next(item for item in layers if "block.conv1" in item["covers"])
        assert conv["output_bytes"] == images.numel()
        own = 4 * 4 * 9 + 4 * 4 + 4 * 8  # int8 values, bias, scales and zero points
        of_input = 0 if groups else 4 + 8  # FX has no stub to hold the input's scale and zero point
        assert conv["weight_bytes"] == own + of_input
        total = row(result, "memory", model="model1")["weight_bytes"]
        assert sum(item["weight_bytes"] for item in layers) == total

    def test_a_batch_size_that_a_file_cannot_take_fails_that_row(self):
        fixed = onnx_model([helper.make_node("Neg", "x", "y")], {}, shape=(8, 256))
        result = pipeline.memory(fixed, X, batch_size=[8, 4])
        assert row(result, "memory", batch_size=8)["activation_bytes"] == 8192
        assert "must have shape" in row(result, "memory", batch_size=4)["reason"]

    def test_nothing_measurable_is_refused_with_the_cause(self):
        with pytest.raises(pipeline.InputError, match="fails in"):
            pipeline.memory(nn.Linear(3, 3), X)

    def test_auto_names_the_real_device(self):
        found = row(pipeline.memory(nn.Tanh(), X, device="auto", by_layer=False), "memory")
        assert found["device"] in ("cpu", "cuda", "mps")
        assert found["activation_bytes"] == X.nbytes


def test_an_absent_device_gives_no_figure():
    with pytest.raises(pipeline.DeviceAbsentError, match="cuda:99"):
        pipeline.memory(perceptron(), X, device="cuda:99")


def test_a_module_without_weights_still_goes_to_the_device(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pipeline.load_model(nn.Tanh()).on("mps").device == "mps"


@pytest.mark.cuda
def test_on_cuda_the_figures_are_the_hand_worked_ones():
    module = perceptron().eval()
    models = {"first": module, "spike": Spike(), "again": copy.deepcopy(module)}
    result = pipeline.memory(models, X, device="cuda")
    for name in ("first", "again"):
        found = row(result, "memory", model=name)
        assert (found["device"], found["method"]) == ("cuda", "CUDA allocator")
        assert (found["weight_bytes"], found["activation_bytes"]) == (WEIGHTS, 65536)
        layers = rows(result, "layers", model=name)
        assert [item["live_bytes"] for item in layers] == [32768, 65536, 32768 + 8192]
    spike = row(result, "memory", model="spike")
    assert spike["activation_bytes"] == pytest.approx(32 * MB, rel=0.06)
    assert not findings(result, "not_measured")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_layers_peak_where_the_model_does(device, in_process):
    """Blocks of many sizes, so that a release that was missed is not made up for by reuse."""
    module = nn.Sequential(*(nn.Upsample(scale_factor=2) for _ in range(3)), nn.AvgPool2d(8))
    x = torch.ones(1, 1, 16, 16)

    result = pipeline.memory(module, x, device=device)

    live = [item["live_bytes"] // x.nbytes for item in rows(result, "layers")]
    assert live == [4, 4 + 16, 16 + 64, 64 + 1]
    highest = max(item["activation_bytes"] for item in rows(result, "layers"))
    assert highest == row(result, "memory")["activation_bytes"]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [([(900, 100), (900, 300)], False), ([(900, 100), (950, 300)], True), ([(900, 900)], True)],
)
def test_a_providers_mark_counts_only_if_the_run_set_it(levels, expected):
    assert run_set_the_mark([{MARK: mark, IN_USE: used} for mark, used in levels]) == expected
