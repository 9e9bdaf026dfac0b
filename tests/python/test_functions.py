"""The stages that make a model, called as functions."""

import inspect

import onnxruntime
import pytest
import torch
from torch import nn

import quantscope
from pipeline.stages.making import Maker
from pipeline.stages.registry import KINDS

ONLY_IN_EXPERIMENTS = {"kind", "save", "optional"}


@pytest.fixture(scope="module")
def data():
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return quantscope.load_data((x, x[:, :3].argmax(1)), label=1)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if issubclass(KINDS[kind], Maker)])
def test_a_function_has_the_options_and_defaults_of_its_stage(kind):
    parameters = inspect.signature(getattr(quantscope, kind)).parameters

    for name, field in KINDS[kind].model_fields.items():
        assert (name in parameters) == (name not in ONLY_IN_EXPERIMENTS), name
        if name in parameters and not field.is_required():
            assert parameters[name].default == field.get_default(call_default_factory=True), name


@pytest.mark.slow
def test_the_functions_lead_from_a_module_to_a_file(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    before = net[0].weight.clone()

    trained = quantscope.train(net, data, epochs=20, lr=0.05)
    fused = quantscope.fuse(trained.model, data)
    calibrated = quantscope.calibrate(fused.model, data, recipe="full_range")
    tuned = quantscope.qat(calibrated.model, data, steps=2, keep="last")
    converted = quantscope.convert(tuned.model)
    exported = quantscope.export_onnx(converted.model, data)

    assert net[0].weight.equal(before) and not list(tmp_path.iterdir())
    assert trained.summary["steps"] == 40  # 64 samples in batches of 32, 20 times
    assert tuned.summary["recipe"] == calibrated.summary["recipe"]  # and not the default
    assert (
        quantscope.load_model(converted.model.save("a/b.pt2")).provenance.precision == "quantized"
    )
    session = onnxruntime.InferenceSession(exported.model.save("int8.onnx"))
    batch = data.first()
    (logits,) = session.run(None, {session.get_inputs()[0].name: batch.inputs[0].numpy()})
    assert (logits.argmax(1) == batch.labels.numpy()).mean() > 0.9
    with pytest.raises(quantscope.InputError, match=r"saved as a \.pt2.*export_onnx"):
        converted.model.save("int8.onnx")
    with pytest.raises(quantscope.InputError, match="For an ONNX file, use quantize"):
        quantscope.calibrate("int8.onnx", data)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda net, data: quantscope.convert(net), "needs a fake-quantized model.*a float"),
        (lambda net, data: quantscope.qat(net, data, step=3), "qat.step: .*Did you mean 'steps'"),
        (lambda net, data: quantscope.train(net, data, epochs=-1), "train.epochs"),
        (lambda net, data: quantscope.fuse(net, data, save=True), r"model\.save"),
        (lambda net, data: quantscope.calibrate(net, data, runtime="ort"), "unknown runtime"),
        (lambda net, data: quantscope.calibrate(net, data, holdout=data), "holdout: unknown"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause, data):
    with pytest.raises(quantscope.InputError, match=cause):
        call(nn.Linear(4, 3), data)
