"""Side files, fixed batch sizes, faults in a file, and what its quantizers say."""

import os

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline.models.onnx import files as onnx_files
from tests import networks, onnx_tools
from tests.helpers import alarms, findings, row, rows, run_onnx, sqnr_db


@pytest.fixture(params=["held", "left on disk"])
def with_side_file(request, hybrid, tmp_path, monkeypatch):
    if request.param == "left on disk":  # as the weights of a file over 2 GB are
        monkeypatch.setattr(onnx_files, "MAX_BYTES_HELD", 200)
    path = tmp_path / "elsewhere" / "net.onnx"
    path.parent.mkdir()
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(onnx.load(hybrid.file("legacy")), path, **options)
    monkeypatch.chdir(tmp_path)
    return path


def test_a_side_file_is_found_from_another_directory(hybrid, with_side_file, tmp_path):
    model = pipeline.load_model("elsewhere/net.onnx")
    (tmp_path / "copy").mkdir()
    models = [hybrid.module, model, model.save(tmp_path / "copy")]

    result = pipeline.featuremap_similarity(models, hybrid.inputs)
    weights = pipeline.compare_weights(models, hybrid.inputs)
    placement = pipeline.deploy_device([model], hybrid.inputs)

    compared = [*result.tables["layers"], *weights.tables["weights"]]
    assert compared and all((item["sqnr_db"] or 99) > 80 for item in compared)
    assert row(placement, "placement", layer="stem.0")["device"] == "accelerator"
    assert model.size_bytes() == pipeline.load_model(hybrid.file("legacy")).size_bytes()


def test_a_changed_side_file_is_read_anew(hybrid, with_side_file):
    pipeline.evaluate([with_side_file], hybrid.inputs)
    tensors = onnx.load(with_side_file, load_external_data=False).graph.initializer
    (bias,) = (tensor for tensor in tensors if tensor.name == "fc.bias")
    with with_side_file.with_name("net.data").open("r+b") as file:
        file.seek(onnx.external_data_helper.ExternalDataInfo(bias).offset or 0)
        file.write((hybrid.module.fc.bias.detach() + 1).numpy().tobytes())

    result = pipeline.featuremap_similarity([hybrid.module, with_side_file], hybrid.inputs)

    assert row(result, "outputs")["l1"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("with_side_file", ["left on disk"], indirect=True)
def test_a_model_never_takes_weights_that_were_written_after_it_was_loaded(hybrid, with_side_file):
    model, side_file = pipeline.load_model(with_side_file), with_side_file.with_name("net.data")
    side_file.write_bytes(bytes(side_file.stat().st_size))
    os.utime(side_file, (0, 0))  # the file system's clock may not have moved

    for use in (model.weights, lambda: pipeline.evaluate([model], hybrid.inputs)):
        with pytest.raises(pipeline.InputError, match=r"net\.data has changed"):
            use()


def test_a_missing_or_cut_side_file_is_named(with_side_file):
    side_file = with_side_file.with_name("net.data")
    side_file.write_bytes(side_file.read_bytes()[:100])
    with pytest.raises(pipeline.InputError, match=r"net\.data.*short"):
        pipeline.load_model(with_side_file)
    side_file.unlink()
    with pytest.raises(pipeline.InputError, match=r"net\.data.*missing"):
        pipeline.load_model(with_side_file)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("fixed_is_reference", [False, True])
def test_every_sample_counts_at_a_fixed_batch_size(hybrid, tmp_path, size, fixed_is_reference):
    x = networks.images(10)
    fixed = onnx_tools.export(hybrid.module, {"x": x[:size]}, tmp_path / "a.onnx", fixed=True)
    other = hybrid.file("legacy", "qdq")
    data = pipeline.load_data(x, batch_size=7)
    order = slice(None, None, 1 if fixed_is_reference else -1)

    result = pipeline.featuremap_similarity([fixed, other][order], data)
    free = pipeline.featuremap_similarity([hybrid.file("legacy"), other][order], data)
    scores = pipeline.evaluate([fixed, other][order], data)

    expected = sqnr_db(*[hybrid.module(x).detach(), run_onnx(other, x)][order])
    assert scores.tables["scores"][1]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    for ours, theirs in zip(result.tables["layers"], free.tables["layers"], strict=True):
        assert ours["samples"] == 10
        assert ours["mse"] == pytest.approx(theirs["mse"], rel=1e-3)
        assert ours["local_sqnr_db"] == pytest.approx(theirs["local_sqnr_db"], abs=0.01)


@pytest.mark.slow
def test_a_fixed_batch_is_timed_at_its_own_size(hybrid, tmp_path):
    inputs = {"x": networks.images(4)}
    fixed = onnx_tools.export(hybrid.module, inputs, tmp_path / "a.onnx", fixed=True)

    result = pipeline.latency([fixed], networks.images(10), runs=3, warmup=1)

    assert row(result, "timings")["batch_size"] == 4 and row(result, "timings")["median_ms"] > 0


def test_an_output_that_mixes_the_samples_says_which_cannot_run(tmp_path):
    module = networks.Forward(lambda self, x: self.conv(x).sum(), conv=networks.conv()).eval()
    path = onnx_tools.export(module, {"x": networks.images(4)}, tmp_path / "a.onnx", fixed=True)
    with pytest.raises(pipeline.InputError, match=r"\b4\b.*\b2 sample"):
        pipeline.featuremap_similarity([module, path], networks.images(10))


def test_a_doubled_dequantize_scale_is_blamed_on_its_layer_first(hybrid, tmp_path):
    model = onnx.load(hybrid.file("legacy", "qdq"))
    (node,) = (
        n for n in model.graph.node if n.name.endswith("conv2/Conv_output_0_DequantizeLinear")
    )
    scale = onnx_tools.stored(hybrid.file("legacy", "qdq"))[node.input[1]]
    model.graph.initializer.append(numpy_helper.from_array(scale * 2, "doubled"))
    node.input[1] = "doubled"

    result = pipeline.featuremap_similarity([hybrid.module, model], hybrid.inputs)

    assert [item.layer for item in findings(result, "divergence")] == ["stages.0.bn2"]
    assert row(result, "layers", layer="stages.0.bn2")["local_sqnr_db"] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("how", ["qdq", "qoperator"])
def test_quantizers_are_listed_with_the_parameters_in_the_file(hybrid, how):
    path = hybrid.file("legacy", how)
    stored = onnx_tools.stored(path)

    result = pipeline.check_quantizers([hybrid.module, path], hybrid.inputs)

    output = row(result, "quantizers", layer="stages.0.bn2", part="outputs")
    assert output["scale"] == pytest.approx(stored["/stages/stages.0/conv2/Conv_output_0_scale"])
    assert output["zero_point"] == stored["/stages/stages.0/conv2/Conv_output_0_zero_point"]
    bias = row(result, "quantizers", layer="fc", part="bias")
    assert bias["dtype"] == "int32"
    weight = row(result, "quantizers", layer="fc", part="weights")
    assert (weight["dtype"], weight["scale"]) == ("int8", pytest.approx(stored["fc.weight_scale"]))
    assert not findings(result, "clipping")  # what an absorbed ReLU cuts off is no clipping

    too_wide = pipeline.check_quantizers([path], hybrid.inputs["x"] * 100)
    assert findings(too_wide, "clipping")[0].layer == "stem.0"


def test_dynamic_quantizers_have_no_scale_and_raise_no_alarm(hybrid):
    result = pipeline.check_quantizers([hybrid.file("legacy", "dynamic")], hybrid.inputs)

    assert row(result, "quantizers", layer="fc", part="inputs")["scale"] is None
    assert row(result, "quantizers", layer="fc", part="weights")["scale"] > 0
    assert not alarms(result)


@pytest.mark.parametrize("how", ["qdq", "qoperator"])
def test_statistics_of_a_quantized_file_are_of_real_values(hybrid, how):
    result = pipeline.featuremap_stats([hybrid.module, hybrid.file("legacy", how)], hybrid.inputs)

    expected = hybrid.module.stem(hybrid.inputs["x"]).detach()
    found = row(result, "layers", model="model1", layer="stem.1", part="outputs")
    assert found["max"] == pytest.approx(float(expected.max()), rel=0.03)
    assert found["mean"] == pytest.approx(float(expected.mean()), rel=0.03)


def test_integer_operators_are_placed_as_the_float_ones_that_they_stand_for(hybrid):
    def placement(how):
        models = [hybrid.file("legacy", how)]
        target = {"name": "tiny", "accelerator": ["Conv", "Add", "Gemm"], "unlisted": "cpu"}
        found = rows(pipeline.deploy_device(models, hybrid.inputs, target=target), "placement")
        return sorted((item["layer"], item["op"], item["device"]) for item in found)

    assert ("stem.0", "Conv", "accelerator") in placement("qoperator")
    assert placement("qoperator") == placement("qdq")


def test_a_half_precision_file_pairs_with_a_float_one(hybrid, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(onnx.load(hybrid.file("legacy")), keep_io_types=False)
    result = pipeline.featuremap_similarity([hybrid.module, half], hybrid.inputs)

    # Eleven bits of mantissa leave about 66 dB in each layer.
    assert 55 < row(result, "layers", layer="stem.0")["local_sqnr_db"] < 80
    assert not alarms(result)


def test_a_file_that_onnxruntime_refuses_is_a_clear_error(hybrid):
    model = onnx.load(hybrid.file("legacy"))
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Unheard"
    with pytest.raises(pipeline.InputError, match=r"onnxruntime.*Unheard"):
        pipeline.evaluate([model], hybrid.inputs)


def test_masked_scores_are_counted_apart_and_a_lone_nan_is_an_error(tmp_path):
    def masked(self, x):
        return self.scores(x).masked_fill(torch.ones(4, 4).triu(1) > 0, -np.inf)

    module = networks.build(lambda: networks.Forward(masked, scores=nn.Linear(4, 4)))
    inputs = {"x": torch.randn(1, 4, 4)}
    path = onnx_tools.export(module, inputs, tmp_path / "a.onnx")
    spoilt = onnx.load(path)
    (bias,) = (tensor for tensor in spoilt.graph.initializer if tensor.name == "scores.bias")
    values = numpy_helper.to_array(bias) * np.array([1, 1, 1, np.nan], np.float32)
    bias.CopyFrom(numpy_helper.from_array(values, bias.name))

    sound = pipeline.featuremap_similarity([module, path], inputs)
    faulty = pipeline.featuremap_similarity([module, spoilt], inputs)

    assert row(sound, "outputs")["nonfinite"] == 6 and not alarms(sound)
    assert row(sound, "layers", layer=":masked_fill")["nonfinite"] == 6
    assert (row(sound, "outputs")["sqnr_db"] or 99) > 80
    assert findings(faulty, "nonfinite")[0].layer == "scores"
    assert findings(faulty, "nonfinite")[0].severity == "error"


def test_a_bias_in_a_constant_node_is_compared():
    def shifted_by(values):
        text = f"""<ir_version: 9, opset_import: ["": 17]> shift (float[N,2] x) => (float[N,2] y) {{
            shift = Constant<value = float[2] {{{values}}}>()
            y = Add(x, shift)
        }}"""
        return onnx.parser.parse_model(text)

    result = pipeline.compare_weights([shifted_by("1, 2"), shifted_by("1, 4")], torch.ones(3, 2))

    assert row(result, "weights", name="shift")["max_abs_error"] == 2
