"""A model is traced once, and what is made from that trace computes what the model does."""

import logging

import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.capture import to_graph
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from tests import networks
from tests.helpers import all_inputs, outputs
from tests.recipes import minmax


def test_every_form_of_a_conv_net_comes_from_one_trace(held_out, tmp_path, monkeypatch, caplog):
    traces = []

    def counted(function):
        return lambda *args, **kwargs: traces.append(function) or function(*args, **kwargs)

    program = torch.export.ExportedProgram
    monkeypatch.setattr(torch.export, "export", counted(torch.export.export))
    monkeypatch.setattr(program, "run_decompositions", counted(program.run_decompositions))
    monkeypatch.setattr(
        logging.getLogger("torch.onnx._internal.exporter._core"), "handlers", [caplog.handler]
    )
    model = pipeline.load_model(networks.build())

    fused = fuse(model, held_out)
    calibrated = calibrate(fused, held_out, minmax())
    int8 = convert(calibrated)
    for form in (fused, calibrated, int8, to_onnx(fused, held_out), to_onnx(int8, held_out)):
        form.save(tmp_path)
    pipeline.check_fused(model, held_out)

    assert len(traces) == 1
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


class Assorted(nn.Module):
    """Tied weights, a buffer outside the state_dict, a constant, a keyword and an empty output."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("mix", torch.randn(4), persistent=False)
        self.shift = torch.randn(4)

    def forward(self, x, *, gain):
        y = self.second(self.first(x)) * self.mix + self.shift + 1
        return {"y": (y * gain).flatten(1), "nothing": None, "steps": x.argmax(-1) / 2}


def test_saved_forms_run_without_us_at_other_shapes(tmp_path):
    def batch(samples, length):
        return {"x": torch.randn(samples, length, 4), "gain": torch.randn(samples, length, 1)}

    module, given = Assorted(), batch(5, 9)
    data = pipeline.load_data([batch(3, 4), batch(3, 6)])
    graph = fuse(pipeline.load_model(module), data)

    in_torch = torch.export.load(graph.save(tmp_path)).module()(given["x"], gain=given["gain"])
    session = onnxruntime.InferenceSession(to_onnx(graph, data).save(tmp_path))
    in_onnx = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})

    expected = module(**given)
    assert in_torch["nothing"] is None
    for name, array in zip(("y", "steps"), in_onnx, strict=True):
        assert torch.allclose(in_torch[name], expected[name], atol=1e-5)
        assert torch.allclose(torch.from_numpy(array), expected[name], atol=1e-5)


def test_a_head_that_reshapes_with_the_channels_last_is_exported(held_out):
    def forward(m, x):
        return m.conv(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1) * 2

    module = networks.Forward(forward, conv=networks.conv())

    exported = to_onnx(pipeline.load_model(module), held_out)

    assert torch.allclose(outputs(exported, held_out), module(all_inputs(held_out)), atol=1e-5)


@pytest.mark.parametrize(
    "change", [lambda m: m[0].weight.data.neg_(), lambda m: setattr(m[1], "negative_slope", 0.5)]
)
def test_a_module_that_has_changed_is_traced_again(change, held_out):
    module = nn.Sequential(networks.conv(), nn.LeakyReLU())
    model = pipeline.load_model(module)
    to_graph(model, held_out)

    change(module)

    expected = module(all_inputs(held_out))
    assert torch.allclose(outputs(to_graph(model, held_out), held_out), expected, atol=1e-5)


def test_a_module_that_has_changed_shows_its_new_layers(held_out):
    module = nn.Sequential(networks.conv(), nn.ReLU())
    model = pipeline.load_model(module)
    model.layer_graph(held_out.first())

    module[1] = nn.Tanh()

    types = [member.type for member in model.layer_graph(held_out.first()).members()]
    assert types == ["input", "Conv2d", "Tanh"]


def through_a_view(m, x):
    y = m.conv(x)
    y[:, :2].relu_()
    return y


def seen_by_an_earlier_view(m, x):
    y = m.conv(x)
    view = y.flatten(1)
    y.relu_()
    return view


def through_a_reshape_that_does_nothing(m, x):
    y = m.conv(x)
    view = y.transpose(1, 2)
    y.reshape_as(x).relu_()
    return view


@pytest.mark.parametrize(
    "forward", [through_a_view, seen_by_an_earlier_view, through_a_reshape_that_does_nothing]
)
def test_a_write_in_place_reaches_every_view(forward, held_out):
    module = networks.Forward(forward, conv=networks.conv())

    graph = to_graph(pipeline.load_model(module), held_out)

    assert torch.allclose(outputs(graph, held_out), module(all_inputs(held_out)), atol=1e-5)
