"""A plan follows what its runtime says that it runs in integers."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.runtime_names import built_in
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import fuse
from pipeline.quantize.recipe import Recipe

INTEGER = Recipe.model_validate({"activations": {"arithmetic": "integer", "equalize": 0}})


@pytest.fixture(scope="module")
def gated():
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(4, 8, 3), nn.Hardswish(), nn.Conv2d(8, 8, 1), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(8 * 4 * 4, 4)),
    ).eval()
    images = torch.randn(32, 4, 6, 6)
    data = pipeline.load_data(images)
    return module, images, data, fuse(pipeline.load_model(module), data)


def calibrator(gated, runtime):
    _, _, data, fused = gated
    return Calibrator(fused, data, runtime=built_in(runtime))


def test_openvino_rounds_only_what_convs_and_linears_read(gated):
    plan = calibrator(gated, "openvino").plan(INTEGER)
    assert [op.covers for op in plan.integer] == [["0"], ["2"], ["5"]]
    readers = [[op.covers[0] for op in tensor.consumers] for tensor in plan.activations]
    assert readers == [["0"], ["2"], ["5"]]


def test_onnxruntime_rounds_around_each_gate_too(gated):
    plan = calibrator(gated, "onnxruntime").plan(INTEGER)
    # The input, and for each conv its output, its gate and their product.
    assert len(plan.activations) == 7


def test_xnnpack_has_no_integer_gate_and_takes_weights_that_would_saturate_elsewhere(gated):
    own = calibrator(gated, "executorch")
    plan = own.plan(INTEGER)
    assert not {op.type for op in plan.integer} & {"Sigmoid", "HardSigmoid"}
    (encodings,) = own.encodings([plan])
    for layer in encodings.layers.values():
        peaks = layer.qparams.quantize(layer.qparams.fake_quantize(layer.weight)).flatten(1).abs()
        assert peaks.amax(1).tolist() == [127] * len(peaks)


def test_a_file_for_openvino_keeps_hardswish_whole_and_is_right_on_onnxruntime_too(gated):
    module, images, data, _ = gated
    made = pipeline.quantize(module, data, recipe="integer", runtime="openvino").model
    types = [node.op_type for node in made.proto.graph.node]
    assert (types.count("HardSwish"), types.count("QuantizeLinear")) == (1, 3)
    assert "HardSigmoid" not in types
    session = onnxruntime.InferenceSession(made.proto.SerializeToString())
    expected = module(images).detach().numpy()
    plain = session.run(None, {made.inputs[0].name: images.numpy()})[0]
    for found in (plain, made.run(data.with_batch_size(32).first())[""].numpy()):
        assert np.square(found - expected).sum() < 1e-3 * np.square(expected).sum()
