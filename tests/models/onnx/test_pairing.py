"""ONNX files from torch's exporters and onnxruntime's tools, against their source."""

import onnx
import pytest
import torch
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn
from torch.nn import functional as F

import pipeline
from tests import networks, onnx_tools
from tests.helpers import alarms, findings, is_exact, row, rows, run_onnx, sqnr_db
from tests.random_networks import random_network

EXPORTERS = ["legacy", pytest.param("dynamo", marks=pytest.mark.slow)]
QUANTIZED = ["qdq", "qoperator", "dynamic", "optimized+qdq", "optimized+qoperator"]
WEIGHTED = [
    "stem.0",
    "stages.0.conv1",
    "stages.0.conv2",
    "mixers.0.query",
    "mixers.0.key",
    "mixers.0.value",
    "fc",
]
MATMULS = ["mixers.0:matmul", "mixers.0:matmul#1"]


def covered(result):
    return {name for item in result.tables["layers"] if item["samples"] for name in item["covers"]}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["", "optimized"])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_float_file_agrees_with_its_source_everywhere(hybrid, exporter, how):
    models = [hybrid.module, hybrid.file(exporter, how)]
    result = pipeline.featuremap_similarity(models, hybrid.inputs)
    weights = pipeline.compare_weights(models, hybrid.inputs)

    assert covered(result) >= {*WEIGHTED, *MATMULS, "stages.0.bn1", "stages.0:add", "mixers.0.norm"}
    assert all(map(is_exact, [*result.tables["layers"], *weights.tables["weights"]]))
    assert not result.tables["unmatched"] and not alarms(result)
    assert {item["name"] for item in weights.tables["weights"]} >= {f"{n}.weight" for n in WEIGHTED}


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["torch", "onnx"])
@pytest.mark.parametrize("how", QUANTIZED)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_quantized_file_pairs_under_the_module_paths(hybrid, exporter, how, reference):
    models = [hybrid.module if reference == "torch" else hybrid.file(exporter)]
    models += [hybrid.file(exporter, how)]
    result = pipeline.featuremap_similarity(models, hybrid.inputs)
    weights = pipeline.compare_weights(models, hybrid.inputs)

    assert covered(result) >= {*WEIGHTED, *MATMULS}
    assert not alarms(result)
    x = hybrid.inputs["x"]
    expected = sqnr_db(hybrid.module(x).detach(), run_onnx(models[1], x))
    assert row(result, "outputs")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    for name in WEIGHTED:  # rounding moves a weight by half a step at most
        assert 0 < row(weights, "weights", name=f"{name}.weight")["max_steps"] < 0.51


@pytest.mark.parametrize("how", ["qdq", "qoperator"])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_relu_that_the_quantizer_absorbed_is_what_the_conv_is_compared_with(
    hybrid, exporter, how
):
    path = hybrid.file(exporter, how)
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}

    result = pipeline.featuremap_similarity([hybrid.module, path], hybrid.inputs)

    first = row(result, "layers", layer="stages.0.relu", call=0)
    assert first["covers"] == ["stages.0.conv1", "stages.0.bn1", "stages.0.relu"]
    assert row(result, "layers", layer="stages.0.relu", call=1)["covers"][0] == "stages.0:add"
    assert first["local_sqnr_db"] > 30


def test_a_relu_that_stays_is_one_step_with_the_conv_whose_range_it_sets(hybrid, tmp_path):
    source = onnx_tools.export(hybrid.module, hybrid.inputs, tmp_path / "a.onnx")
    options = {"ActivationSymmetric": True}
    path = onnx_tools.quantize(source, hybrid.inputs, "qdq", extra_options=options)
    assert "Relu" in {node.op_type for node in onnx.load(path).graph.node}

    result = pipeline.featuremap_similarity([source, path], hybrid.inputs)

    assert row(result, "layers", layer="stages.0.relu", call=0)["covers"][0] == "stages.0.conv1"
    assert not alarms(result)


def test_tapping_a_file_with_int8_activations_leaves_its_kernels_alone(hybrid, tmp_path):
    source = onnx_tools.export(hybrid.module, hybrid.inputs, tmp_path / "a.onnx")
    path = tmp_path / "full_range.onnx"  # saturates in uint8 kernels without VNNI, and only there
    onnx_tools.ort.quantize_static(source, path, onnx_tools.Reader(hybrid.inputs))

    result = pipeline.featuremap_similarity({"a": source, "b": path}, hybrid.inputs)

    assert result.summary["tapped_against_untouched"]["b"]["state"] == "identical"


@pytest.mark.slow
def test_the_two_exporters_pair_with_each_other_in_either_order(hybrid):
    files = [hybrid.file(exporter) for exporter in ("legacy", "dynamo")]
    for models in (files, files[::-1], [files[0], hybrid.module]):
        result = pipeline.featuremap_similarity(models, hybrid.inputs)
        assert covered(result) >= {*WEIGHTED, *MATMULS}
        assert all(map(is_exact, result.tables["layers"]))


def test_opset_11_pairs_though_its_layer_norm_is_nine_nodes(hybrid, tmp_path):
    path = onnx_tools.export(hybrid.module, hybrid.inputs, tmp_path / "a.onnx", opset=11)
    result = pipeline.featuremap_similarity([hybrid.module, path], hybrid.inputs)

    assert is_exact(row(result, "layers", layer="mixers.0.norm"))
    assert not result.tables["unmatched"]


@pytest.mark.slow
def test_our_float_export_keeps_its_names_when_another_tool_quantizes_it(forms, held_out, tmp_path):
    source = forms.float_onnx.save(tmp_path)
    name = onnx.load(source).graph.input[0].name
    convs = {path for path, part in forms.module.named_modules() if isinstance(part, nn.Conv2d)}
    for how in ("qdq", "qoperator", "dynamic"):
        path = onnx_tools.quantize(source, {name: networks.images(64)}, how)
        assert pipeline.load_model(path).provenance.precision == "quantized"
        for reference in (forms.module, source):
            result = pipeline.featuremap_similarity([reference, path], held_out)
            assert covered(result) >= convs and not alarms(result)


@pytest.mark.parametrize("how", ["qdq", "qoperator", "dynamic"])
def test_files_with_no_trace_of_their_source_pair_by_node_name(hybrid, how):
    source = onnx_tools.without_traces(hybrid.file("legacy"))
    heavy = {
        n.name for n in onnx.load(source).graph.node if n.op_type in ("Conv", "MatMul", "Gemm")
    }

    models = [source, onnx_tools.quantize(source, hybrid.inputs, how)]
    result = pipeline.featuremap_similarity(models, hybrid.inputs)

    assert len(heavy) == 9 and covered(result) >= heavy
    assert not alarms(result)


def test_a_name_map_pairs_nodes_with_modules(hybrid):
    path = onnx_tools.without_traces(hybrid.file("legacy"))
    before, after = (onnx.load(file).graph.node for file in (hybrid.file("legacy"), path))
    numbered = {old.name: new.name for old, new in zip(before, after, strict=True)}
    names = {
        numbered["/stem/stem.0/Conv"]: "stem.0",
        numbered["/mixers.0/query/MatMul"]: "mixers.0.query",
        numbered["/mixers.0/key/MatMul"]: "mixers.0.key",
    }

    unaided = pipeline.featuremap_similarity([hybrid.module, path], hybrid.inputs)
    models = [hybrid.module, pipeline.load_model(path, names=names)]
    result = pipeline.featuremap_similarity(models, hybrid.inputs)

    assert not unaided.tables["layers"] and rows(unaided, "unmatched", layer="stem.0")
    assert "`names`" in findings(unaided, "unpaired")[0].advice
    assert covered(result) >= set(WEIGHTED) and all(map(is_exact, result.tables["layers"]))
    weights = pipeline.compare_weights(models, hybrid.inputs)
    assert is_exact(row(weights, "weights", name="mixers.0.key.weight"))


def test_one_name_pairs_all_whose_order_is_certain_also_past_a_fork(tmp_path):
    def forward(self, x):
        x = self.first(x).tanh()
        x = (self.left(x) + self.right(x)).tanh()
        return self.last(x + self.inner(x).tanh())

    parts = {name: networks.conv() for name in ("first", "left", "right", "inner", "last")}
    module, inputs = networks.Forward(forward, **parts).eval(), {"x": networks.images()}
    path = onnx_tools.without_traces(onnx_tools.export(module, inputs, tmp_path / "a.onnx"))
    model = pipeline.load_model(path, names={onnx.load(path).graph.node[0].name: "first"})

    result = pipeline.featuremap_similarity([module, model], inputs)

    assert covered(result) & set(parts) == {"first", "inner", "last"}
    assert all(map(is_exact, result.tables["layers"]))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", [*EXPORTERS, None])
def test_a_name_map_takes_off_a_wrapper(hybrid, tmp_path, exporter):
    wrapped = networks.Forward(lambda self, x: self.inner(x), inner=hybrid.module).eval()
    if exporter:
        wrapped = onnx_tools.export(wrapped, hybrid.inputs, tmp_path / "a.onnx", exporter)
    models = [hybrid.module, pipeline.load_model(wrapped, names={"inner": ""})]

    result = pipeline.featuremap_similarity(models, hybrid.inputs)

    assert covered(result) >= {*WEIGHTED, *MATMULS} and all(map(is_exact, result.tables["layers"]))
    weights = pipeline.compare_weights(models, hybrid.inputs)
    assert is_exact(row(weights, "weights", name="stages.0.conv1.weight"))


@pytest.mark.parametrize("form", ["torch", "onnx"])
def test_a_name_that_the_model_lacks_is_refused(hybrid, form):
    source = hybrid.module if form == "torch" else hybrid.file("legacy")
    with pytest.raises(pipeline.InputError, match=r"'mixer\.0'"):
        mapped = pipeline.load_model(source, names={"mixer.0": "mixers.0"})
        pipeline.featuremap_similarity([hybrid.module, mapped], hybrid.inputs)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_modules_with_several_outputs_and_fused_attention_pair(tmp_path, exporter):
    def forward(self, x):
        attended = self.attention(x, x, x, need_weights=False)[0]
        heads = [layer(attended).unsqueeze(1) for layer in (self.q, self.k, self.v)]
        sequence, (hidden, _) = self.lstm(F.scaled_dot_product_attention(*heads).squeeze(1))
        return {"last": hidden[0], "all": sequence}

    parts = {name: nn.Linear(4, 4) for name in "qkv"}
    parts |= {"attention": nn.MultiheadAttention(4, 2, batch_first=True)}
    module = networks.Forward(forward, lstm=nn.LSTM(4, 3, batch_first=True), **parts).eval()
    inputs = {"x": torch.randn(2, 5, 4)}
    path = onnx_tools.export(module, inputs, tmp_path / "a.onnx", exporter, fixed=True)

    result = pipeline.featuremap_similarity([module, path], inputs)

    found = {(item["layer"], item["output"]) for item in result.tables["layers"]}
    assert found >= {("attention", "0"), ("lstm", "0"), ("lstm", "1.0")}
    assert (":scaled_dot_product_attention", "") in found
    assert [item["output"] for item in result.tables["outputs"]] == ["last", "all"]
    assert all(map(is_exact, [*result.tables["layers"], *result.tables["outputs"]]))
    scores = pipeline.evaluate([module, path], inputs, output="last")
    assert is_exact(scores.tables["scores"][1])

    dynamic = onnx_tools.quantize(path, inputs, "dynamic")
    weights = pipeline.compare_weights([path, dynamic], inputs)
    recurrent = [item for item in weights.tables["weights"] if item["max_steps"]]
    assert len(recurrent) >= 6 and all(item["max_steps"] < 0.51 for item in recurrent)


def test_a_scaling_that_may_have_been_folded_into_a_conv_is_listed_and_no_alarm(tmp_path):
    def forward(self, x):
        return self.second(torch.tanh(self.first(x) * self.gain))

    module = networks.Forward(forward, first=networks.conv(), second=networks.conv()).eval()
    module.gain = nn.Parameter(torch.tensor([1.0, 2, 3, 4]).reshape(4, 1, 1))
    inputs = {"x": networks.images()}
    source = onnx_tools.export(module, inputs, tmp_path / "a.onnx")
    path = onnx_tools.quantize(source, inputs, "optimized")
    assert "Mul" not in {node.op_type for node in onnx.load(path).graph.node}

    against_torch = pipeline.featuremap_similarity([module, path], inputs)
    against_onnx = pipeline.featuremap_similarity([source, path], inputs)

    assert rows(against_torch, "unmatched", layer="first") and not alarms(against_torch)
    folded = row(against_onnx, "layers", layer=":mul")
    assert folded["covers"] == ["first", ":mul"] and is_exact(folded)
    for reference in (module, source):
        weights = pipeline.compare_weights([reference, path], inputs)
        assert all(map(is_exact, weights.tables["weights"]))


def test_four_bit_weights_are_unpacked(tmp_path):
    module = networks.build(lambda: nn.Sequential(nn.Linear(40, 6), nn.Tanh()))
    inputs = {"x": torch.randn(2, 3, 40)}
    source = onnx_tools.export(module, inputs, tmp_path / "a.onnx", opset=20)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(tmp_path / "b.onnx"))

    weights = pipeline.compare_weights([module, tmp_path / "b.onnx"], inputs)
    result = pipeline.featuremap_similarity([module, tmp_path / "b.onnx"], inputs)

    assert 0 < row(weights, "weights", name="0.weight")["max_steps"] < 0.51
    assert covered(result) == {"0", "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "exporter"),
    [*((n, "legacy") for n in range(8)), pytest.param(2, "dynamo", marks=pytest.mark.slow)],
)
def test_random_networks_pair_fully(tmp_path, seed, exporter):
    module, inputs = random_network(seed), {"x": networks.images()}
    weighted = (nn.Conv2d, nn.Linear)
    heavy = {path for path, part in module.named_modules() if isinstance(part, weighted)}
    path = onnx_tools.export(module, inputs, tmp_path / "a.onnx", exporter, fixed=seed % 2)

    plain = pipeline.featuremap_similarity([module, path], inputs)
    # At 16 bits rounding leaves over 60 dB, so a wrong pair stands out.
    fine = onnx_tools.quantize(path, inputs, "optimized+qdq16")
    rounded = pipeline.featuremap_similarity([module, fine], inputs)

    assert covered(plain) >= heavy and covered(rounded) >= heavy
    assert all(map(is_exact, plain.tables["layers"]))
    assert all((item["sqnr_db"] or 99) > 50 for item in rounded.tables["layers"])
