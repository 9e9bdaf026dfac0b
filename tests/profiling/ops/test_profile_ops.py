import gzip
import json
from collections import Counter

import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.loading import load_model
from pipeline.profiling.ops import events
from tests import networks, torch_forms
from tests.helpers import alarms, assert_unchanged, findings, row, rows, snapshot

ONCE = {"skip_first": 0, "warmup": 1, "active": 1, "repeat": 1}
FORMS = ("float", "calib", "int8", "float_onnx", "onnx")
BATCH = networks.images(2)
# The residual net: three 3×3 convs of 4 to 4 channels on 8×8, and a linear of 64 to 5.
CONV_FLOPS, LINEAR_FLOPS = 2 * (2 * 4 * 8 * 8) * (4 * 3 * 3), 2 * 2 * 64 * 5


def profile(models, data=BATCH, **options):
    return pipeline.profile_ops(models, data, **ONCE | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profile")


@pytest.fixture(scope="module")
def result(forms, folder):
    models = {name: getattr(forms, name) for name in FORMS}
    return profile(models, active=2, repeat=2, preset="detailed", folder=folder)


@pytest.mark.slow
@pytest.mark.parametrize("model", FORMS)
def test_shares_sum_to_one_and_the_tables_agree(result, model):
    total = row(result, "totals", model=model)

    for table in ("layers", "operators"):
        own = rows(result, table, model=model)
        assert sum(r["share"] for r in own) == pytest.approx(1)
        assert sum(r["self_ms"] for r in own) == pytest.approx(total["self_ms"])
        assert [r["self_ms"] for r in own] == sorted((r["self_ms"] for r in own), reverse=True)
    roles = ("integer", "float", "conversion", "other")
    assert sum(total[f"{role}_share"] for role in roles) == pytest.approx(1)
    assert (
        total["no_layer_share"] == row(result, "layers", model=model, layer="<no layer>")["share"]
    )
    assert total["steps"] == 4
    assert total["total_ms"] == pytest.approx(4 * total["self_ms"])
    assert result.findings == []


@pytest.mark.parametrize("model", FORMS)
def test_every_form_has_the_same_flops_under_the_same_names(result, model):
    counted = {
        r["covers"][0]: r["flops"] for r in rows(result, "layers", model=model) if r["flops"]
    }

    assert counted == {**dict.fromkeys(("0", "3.conv1", "3.conv2"), CONV_FLOPS), "7": LINEAR_FLOPS}
    assert row(result, "totals", model=model)["flops"] == 3 * CONV_FLOPS + LINEAR_FLOPS


def test_functions_and_calls_of_a_shared_module_have_rows(result):
    ops = {(r["layer"], r["call"]): r["op"] for r in rows(result, "layers", model="float")}

    assert ops["3:add", 0] == "add"
    assert ops["3.relu", 0] == ops["3.relu", 1] == "ReLU"
    assert row(result, "layers", model="float", layer="4")["flops"] is None


def test_rows_join_those_of_featuremap_similarity(result, forms):
    compared = pipeline.featuremap_similarity([forms.float, forms.int8], BATCH, local=False)

    for theirs in rows(compared, "layers"):
        if theirs["type"] != "Dropout":  # the graph has none
            own = row(result, "layers", model="int8", layer=theirs["layer"], call=theirs["call"])
            assert (own["covers"], own["op"]) == (theirs["covers"], theirs["type"])


def test_only_real_kernels_are_integer_and_a_simulation_says_so(result):
    totals = {r["model"]: r for r in rows(result, "totals")}
    first_conv = {r["model"]: r for r in rows(result, "layers") if "0" in r["covers"]}

    assert [name for name in FORMS if totals[name]["simulated"]] == ["calib", "int8"]
    assert [name for name in FORMS if totals[name]["integer_share"]] == ["onnx"]
    assert totals["float"]["conversion_share"] == 0 < totals["int8"]["conversion_share"]
    assert (first_conv["int8"]["role"], first_conv["int8"]["simulated"]) == ("float", True)
    assert 0 < first_conv["int8"]["conversion_ms"] < first_conv["int8"]["self_ms"]
    assert first_conv["onnx"]["role"] == "integer"


def test_memory_is_what_a_layer_allocates(result):
    allocated = {r["layer"]: r["allocated_bytes"] for r in rows(result, "layers", model="float")}

    assert allocated["2"] == 2 * 4 * 8 * 8 * 4  # ReLU6's result, in float32
    assert allocated["3:add"] == 0  # in place
    assert allocated["<no layer>"] is None


def test_shapes_are_those_of_the_inputs(result):
    linear = row(result, "shapes", model="float", layer="7")

    assert json.loads(linear["shapes"]) == [[2, 64], [5, 64], [5]]


def test_a_trace_holds_every_cycle_and_the_layers(result, folder):
    def names(model):
        file = row(result, "files", model=model, content="Chrome trace")["file"]
        return Counter(e["name"] for e in json.loads((folder / file).read_text())["traceEvents"])

    assert (names("float")["aten::conv2d"], names("float")["3.conv1"]) == (3 * 4, 4)
    assert names("onnx")["model_run"] == 4


@pytest.mark.parametrize(
    ("file", "part"),
    [
        ("float.layers.folded", "3;conv1;aten::conv2d"),
        ("float.layers.folded", "3;:add;aten::add_"),
        ("float.python.folded", "networks.py("),
        ("onnx.layers.folded", "3;relu;QLinearConv"),
    ],
)
def test_stacks_are_folded_and_add_up_to_the_total(result, folder, file, part):
    lines = [line.rpartition(" ") for line in (folder / file).read_text().splitlines()]
    total = row(result, "totals", model=row(result, "files", file=file)["model"])

    assert any(part in stack for stack, _, _ in lines)
    microseconds = sum(int(count) for _, _, count in lines)
    assert microseconds == pytest.approx(1000 * total["total_ms"], abs=100)


def test_files_are_compressed_named_by_worker_and_kept_apart(tmp_path):
    result = profile({"a/b": nn.ReLU(), "a b": nn.Tanh()}, folder=tmp_path, gzip=True, worker="w1")

    written = [r["file"] for r in rows(result, "files", content="Chrome trace")]
    assert written == ["a_b-w1.trace.json.gz", "a_b-1-w1.trace.json.gz"]
    assert b'"aten::tanh"' in gzip.decompress((tmp_path / written[1]).read_bytes())


def test_the_light_preset_leaves_nulls_with_reasons_and_can_be_overridden(tmp_path):
    light = profile(nn.Linear(8, 3), preset="light", trace=False, folder=tmp_path)
    counting = profile(nn.Linear(8, 3), preset="light", flops=True)

    total = row(light, "totals")
    assert (total["flops"], total["allocated_bytes"], total["ucl_ms"]) == (None, None, None)
    assert {r["figure"] for r in rows(light, "not_measured")} == {
        "flops",
        "allocated_bytes",
        "ucl_ms",
    }
    assert [path.name for path in tmp_path.iterdir()] == ["model0.layers.folded"]
    assert row(counting, "totals")["flops"] == 2 * 64 * 8 * 3
    assert row(counting, "totals")["allocated_bytes"] is None


def test_the_schedule_decides_which_calls_are_kept():
    calls = []

    def forward(x):
        calls.append(None)
        return x.sin() if len(calls) in (6, 7, 11, 12) else x.cos()

    model = load_model(networks.Apply(forward), cut=False)  # looking for a cut takes a call

    result = profile(model, skip_first=2, wait=1, warmup=2, active=2, repeat=2)

    assert {r["kernel"]: r["calls"] for r in rows(result, "operators")} == {
        "aten::sin": 1,
        "<runtime>": 1,
    }
    # The marked call took the other branch, so it has no name to lend.
    assert [r["layer"] for r in rows(result, "layers")] == ["<no layer>"]
    assert "aten::sin" in findings(result, "unnamed_time")[0].message


def test_the_profiled_calls_run_with_no_hook_and_leave_the_model_alone():
    module, watched = networks.build().train(), []

    def note(x):
        watched.append(bool(module[0]._forward_hooks) or torch.overrides.has_torch_function((x,)))
        return x

    module.append(networks.Apply(note))
    before = snapshot(module)

    profile(load_model(module, cut=False), active=3)

    assert watched[:4] == [False] * 4
    assert_unchanged(module, before)


def test_a_transformer_keeps_its_fused_kernel():
    result = profile(networks.build(networks.attention))

    fused = row(result, "layers", op="TransformerEncoderLayer")
    assert (fused["layer"], fused["kernel"]) == (
        "layer.norm2",
        "aten::_transformer_encoder_layer_fwd",
    )
    assert {"layer.self_attn", "layer.linear1", "layer:add#1"} < set(fused["covers"])
    # 8 tokens of width 64: four projections, a hidden width of 32, and 4 keys for each.
    assert fused["flops"] == 2 * 8 * (4 * 64 * 64 + 2 * 64 * 32 + 2 * 4 * 64)
    assert result.findings == []


def test_a_transformer_that_cannot_fuse_shows_its_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16)  # not batch_first

    result = profile(layer, torch.randn(5, 2, 8))

    counted = {r["layer"]: r["flops"] for r in rows(result, "layers") if r["flops"]}
    attention = 2 * 10 * (4 * 8 * 8 + 2 * 5 * 8)
    assert counted == {"self_attn": attention, "linear1": 2560, "linear2": 2560}


@pytest.mark.parametrize("factory", networks.ALL)
def test_every_operator_of_an_awkward_network_finds_its_layer(factory):
    result = profile(networks.build(factory))

    assert row(result, "layers", layer="<no layer>")["kernel"] == "<runtime>"
    assert row(result, "totals")["flops"] > 0
    assert result.findings == []


@pytest.mark.parametrize("tool", ["eager", "fx"])
def test_torch_aos_kernels_are_integer_and_have_the_float_names_and_flops(tool):
    module = networks.build(torch_forms.Stubbed)
    if tool == "eager":
        int8 = torch_forms.converted(module, module.GROUPS, BATCH)
    else:
        int8 = torch_forms.converted_fx(module, BATCH)

    result = profile({"float": module, "int8": int8})

    conv = row(result, "layers", model="int8", layer="block.relu")
    assert conv["covers"] == ["block.conv1", "block.bn1", "block.relu"]
    assert (conv["role"], conv["flops"], conv["simulated"]) == ("integer", CONV_FLOPS, False)
    assert row(result, "layers", model="int8", layer="fc")["flops"] == LINEAR_FLOPS
    assert row(result, "layers", model="int8", layer="<no layer>")["conversion_ms"] == 0
    converting = {r["kernel"] for r in rows(result, "operators", model="int8", role="conversion")}
    assert converting == {"aten::quantize_per_tensor", "aten::dequantize"}


@pytest.mark.filterwarnings("ignore:The current implementation")
def test_the_conversions_inside_a_dynamic_conv_are_set_apart():
    result = profile(nn.Sequential(torch.ao.nn.quantized.dynamic.Conv2d(4, 4, 3, padding=1)))

    conv = row(result, "layers", layer="0")
    assert (conv["kernel"], conv["flops"]) == ("quantized::conv2d_dynamic", CONV_FLOPS)
    assert 0 < conv["conversion_ms"] < conv["self_ms"]


@pytest.mark.parametrize(
    ("module", "shape", "macs"),
    [
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (1, 4, 9, 9), 6 * 4 * 4 * 2 * 9),
        (nn.Conv1d(2, 3, 3, dilation=2, padding="same"), (1, 2, 10), 3 * 10 * 2 * 3),
        (nn.Conv3d(1, 2, 2), (1, 1, 3, 3, 3), 2 * 8 * 8),
        (nn.ConvTranspose2d(2, 3, 2, stride=2), (1, 2, 4, 4), 2 * 16 * 3 * 4),
        (networks.Apply(lambda x: x @ x[0].T), (3, 4, 5), 3 * 4 * 5 * 4),
        (networks.Apply(lambda x: x @ x[0]), (3, 5), 3 * 5),
        (networks.Apply(lambda x: torch.einsum("bij,bkj->bik", x, x)), (3, 4, 5), 3 * 4 * 5 * 4),
    ],
)
def test_flops_by_hand(module, shape, macs):
    assert row(profile(module, torch.randn(shape)), "totals")["flops"] == 2 * macs


@pytest.mark.parametrize(("recurrent", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_flops_of_recurrent_layers_float_and_dynamic(recurrent, gates):
    module = nn.Sequential(recurrent(5, 3, num_layers=2, bidirectional=True))
    int8 = torch.ao.quantization.quantize_dynamic(module)

    result = profile([module, int8], torch.randn(7, 2, 5))

    macs = 14 * 2 * gates * 3 * ((5 + 3) + (6 + 3))
    assert [r["flops"] for r in rows(result, "totals")] == [2 * macs] * 2


def test_a_product_that_cannot_be_counted_leaves_no_partial_sum():
    parts = {"a": nn.Linear(8, 8), "b": torch.ao.nn.quantized.dynamic.GRUCell(8, 2)}
    module = networks.Forward(lambda m, x: m.b(m.a(x)), **parts)

    result = profile(module, torch.randn(2, 8))

    assert row(result, "layers", layer="a")["flops"] == 2 * 2 * 8 * 8
    assert row(result, "layers", layer="b")["flops"] is None
    assert "gru_cell" in row(result, "layers", layer="b")["reason"]
    assert row(result, "totals")["flops"] is None
    assert "gru_cell" in row(result, "not_measured", figure="flops")["reason"]


def test_a_users_names_apply():
    model = pipeline.load_model(nn.Sequential(nn.Linear(8, 3)), names={"0": "head"})

    assert row(profile(model), "layers", op="Linear")["covers"] == ["head"]


def test_a_model_that_fails_leaves_the_others_and_no_profiler_running():
    result = profile({"bad": nn.Sequential(nn.Linear(3, 3)), "good": nn.ReLU()})

    assert [r["model"] for r in rows(result, "totals")] == ["good"]
    assert [(f.code, f.model) for f in alarms(result)] == [("profile_failed", "bad")]
    assert "shapes cannot be multiplied" in row(result, "not_profiled")["reason"]
    with pytest.raises(pipeline.InputError, match="shapes cannot be multiplied"):
        profile(nn.Linear(3, 3))


def test_an_absent_device_or_provider_gives_no_figure(forms):
    with pytest.raises(pipeline.DeviceAbsentError, match="cuda:99"):
        profile(forms.float, device="cuda:99")

    result = profile({"torch": forms.float, "onnx": forms.onnx}, provider="QNN")

    assert {r["model"] for r in rows(result, "layers")} == {"torch"}
    assert [(f.code, f.model) for f in result.findings] == [("device_absent", "onnx")]


def test_session_options_reach_onnxruntime(forms):
    result = profile(forms.onnx, session_options={"graph_optimization_level": "disable"})

    assert row(result, "totals")["integer_share"] == 0


@pytest.mark.parametrize(("options", "steps"), [({}, 3), ({"repeat": 2}, 10)])
def test_a_slow_model_gets_fewer_steps_unless_a_schedule_is_given(
    options, steps, forms, monkeypatch
):
    monkeypatch.setattr(events, "_SLOW_SECONDS", -1.0)

    result = pipeline.profile_ops([nn.ReLU(), forms.onnx], BATCH, **options)

    assert [r["steps"] for r in rows(result, "totals")] == [steps] * 2
    assert result.summary["active"] == (5 if options else None)


@pytest.mark.cuda
def test_on_a_gpu_device_time_goes_to_the_layer_that_launched_it():
    # The product is still running when the ReLU after it is launched, and when the step waits.
    module = nn.Sequential(nn.Linear(8192, 8192, bias=False), nn.ReLU())

    result = profile(module, torch.randn(4096, 8192), device="cuda", batch_size=4096, active=3)

    linear, relu = (row(result, "layers", layer=name) for name in "01")
    assert (linear["device"], linear["flops"]) == ("cuda", 2 * 4096 * 8192 * 8192)
    assert linear["self_ms"] > 5 * relu["self_ms"] > 0
    assert linear["self_ms"] > linear["host_ms"] > 0
    assert relu["allocated_bytes"] == 4096 * 8192 * 4
    assert sum(r["share"] for r in rows(result, "layers")) == pytest.approx(1)
    assert result.findings == []


@pytest.mark.cuda
def test_on_a_gpu_graphs_and_fused_transformers_keep_their_names(forms):
    attention = networks.build(networks.attention)

    result = profile({"int8": forms.int8, "attention": attention}, device="auto")

    conv = row(result, "layers", model="int8", layer="3.bn2")
    assert (conv["device"], conv["flops"]) == ("cuda", CONV_FLOPS)
    assert conv["self_ms"] > conv["conversion_ms"] > 0
    assert row(result, "layers", op="TransformerEncoderLayer")["self_ms"] > 0
    assert result.findings == []


def test_roles_that_a_compiling_provider_hides_are_null(forms, monkeypatch):
    real = onnxruntime.InferenceSession

    def session(content, options, **rest):
        if options.optimized_model_filepath:
            raise RuntimeError("Unable to serialize model as it contains compiled nodes.")
        return real(content, options, **rest)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)

    result = profile({"onnx": forms.onnx})

    total = row(result, "totals")
    assert {total[f"{n}_share"] for n in ("integer", "float", "conversion", "other")} == {None}
    assert {(r["role"], r["conversion_ms"]) for r in rows(result, "layers")} == {(None, None)}
    assert {r["role"] for r in rows(result, "operators")} == {None}
    assert row(result, "not_measured", figure="role")["reason"]


def test_the_summary_gives_the_shapes_that_the_flops_hold_for(result):
    assert result.summary["input_shapes"] == [list(BATCH.shape)]
