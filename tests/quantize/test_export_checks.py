"""An export gives its source's results, or refuses the input."""

import re

import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.guards import holds
from pipeline.quantize import onnx_export
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from tests.helpers import alarms, all_inputs, outputs, run_onnx, sqnr_db
from tests.recipes import minmax


class Pooled(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.fc = prepare, nn.Linear(4, 16)

    def forward(self, x):
        return self.fc(self.prepare(x)).amax(1)


def thins(x):
    return x[:, ::2] if x.shape[1] > 24 else x


def sequences(*lengths, count=4):
    return pipeline.load_data([torch.randn(count, length, 4) for length in lengths])


def model_of(prepare):
    return pipeline.load_model(Pooled(prepare))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "lengths", "guard"),
    [
        (thins, (16, 64), r"x\.shape\[1\] <= 24"),
        (thins, (64, 16), r"x\.shape\[1\] > 24"),
        (lambda x: x[:, :25] if x.shape[1] > 24 else x, (16, 64), r"x\.shape\[1\] <= 24"),
        (lambda x: x + 1 if x.shape[1] % 2 else x, (16, 17), r"x\.shape\[1\] % 2"),
        (lambda x: x + 1 if x.shape[1] == 1 else x, (16, 1), r"x\.shape\[1\] > 1"),
        (lambda x: x + 1 if x.shape[1] > 3000 else x, (16, 3001), r"x\.shape\[1\] <= 3000"),
        # Here it is torch that tests the length, to count the pieces.
        (lambda x: x.split(8, 1)[-1], (12, 20), r"x\.shape\[1\]"),
    ],
)
def test_data_that_breaks_a_guard_is_refused(prepare, lengths, guard):
    with pytest.raises(pipeline.InputError, match=guard):
        calibrate(model_of(prepare), sequences(*lengths), minmax())


def test_a_guard_on_the_batch_size_is_held_against_the_last_batch():
    model = model_of(lambda x: x if x.shape[0] > 4 else x + 1)

    with pytest.raises(pipeline.InputError, match=r"x\.shape\[0\] > 4"):
        fuse(model, pipeline.load_data(torch.randn(11, 6, 4), batch_size=8))


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Calibrated on lengths that all take one way through the model."""
    torch.manual_seed(0)
    source, data, folder = model_of(thins), sequences(16, 20), tmp_path_factory.mktemp("guarded")
    calib = calibrate(source, data, minmax())
    file = to_onnx(calib, data)
    models = {"calib": calib, "onnx": file, "pt2": calib.save(folder), "file": file.save(folder)}
    return source, models


@pytest.mark.parametrize("form", ["calib", "onnx", "pt2", "file"])
def test_a_length_that_calibration_lacked_is_right_or_refused(form, guarded):
    models = {"float": guarded[0], form: guarded[1][form]}

    for analysis in (pipeline.evaluate, pipeline.featuremap_similarity, pipeline.sensitivity):
        with pytest.raises(pipeline.InputError, match=r"x\.shape\[1\] <= 24"):
            analysis(models, sequences(16, 64))
    assert alarms(pipeline.featuremap_similarity(models, sequences(7, 24))) == []


def test_the_saved_files_refuse_it_in_plain_onnxruntime_and_torch(guarded):
    source, models = guarded
    short, long = torch.randn(2, 24, 4), torch.randn(2, 25, 4)
    module = torch.export.load(models["pt2"]).module()

    onnx.checker.check_model(models["file"], full_check=True)
    assert sqnr_db(source.module(short).detach(), run_onnx(models["file"], short)) > 30
    with pytest.raises(Exception, match=r"x\.shape\[1\] <= 24"):
        run_onnx(models["file"], long)
    assert sqnr_db(source.module(short).detach(), module(short).detach()) > 30
    with pytest.raises(AssertionError, match="<= 24"):
        module(long)


def test_a_guarded_file_is_analysed_like_any_other(guarded):
    source, data = guarded[0], sequences(16)
    file = guarded[1]["file"]

    assert alarms(pipeline.kernels([file], data)) == []
    assert pipeline.sensitivity([source, file], data).tables["layers"][0]["layer"] == "fc"
    assert alarms(pipeline.deploy_device([file], data)) == []


@pytest.mark.parametrize("form", ["program", "module", "file"])
def test_the_guards_of_a_users_own_export_hold(form, tmp_path):
    module = Pooled(lambda x: x + 1 if x.shape[1] % 2 else thins(x))
    auto = torch.export.Dim.AUTO
    program = torch.export.export(
        module, (torch.randn(2, 16, 4),), dynamic_shapes=[{0: auto, 1: auto}]
    )
    torch.export.save(program, tmp_path / "own.pt2")
    sources = {"program": program, "module": program.module(), "file": tmp_path / "own.pt2"}

    model, data = pipeline.load_model(sources[form]), sequences(20)

    assert torch.allclose(outputs(model, data), module(all_inputs(data)))
    for length, guard in ((64, "<= 24"), (17, "% 2")):
        with pytest.raises(pipeline.InputError, match=guard):
            model.run(sequences(length).first())


@pytest.mark.slow
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: torch.cat([x[:, :8], x[:, 8:]], 1) if x.shape[1] > 24 else x,
        lambda x: (
            nn.functional.conv1d(x.mT, torch.eye(4).expand(3, 4, 4).permute(1, 2, 0), stride=2).mT
        ),
        lambda x: nn.functional.dropout(x + torch.randn_like(x)),
    ],
    ids=["harmless_branch", "layout_guards", "random"],
)
def test_a_healthy_model_takes_every_length(prepare):
    exported = to_onnx(model_of(prepare), sequences(16, 20))

    assert exported.provenance.guards == ()
    assert outputs(exported, sequences(3, 64, count=1)).shape == (2, 16)


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True])
def test_a_guard_of_the_onnx_exporter_holds(quantized):
    """It writes an adaptive pool with the window of one input size."""
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(2))
    both = pipeline.load_data([torch.randn(2, 3, 8, 8), torch.randn(2, 3, 12, 8)])
    first, second = both.only([0, 1]), both.only([2, 3])
    graph = fuse(pipeline.load_model(module), both)
    graph = calibrate(graph, both, minmax()) if quantized else graph

    exported = to_onnx(graph, first)

    assert sqnr_db(module(all_inputs(first)).detach(), outputs(exported, first)) > 25
    with pytest.raises(pipeline.InputError, match=r"shape"):
        exported.run(second.first())
    with pytest.raises(pipeline.InputError, match=r"\.shape\[2\]"):
        to_onnx(graph, both)


def test_what_export_cannot_follow_is_refused():
    def flagged(x):
        return x if torch.compiler.is_exporting() else x * 1.1

    with pytest.raises(pipeline.InputError, match=r"2\d\.\d dB"):  # an error of about a tenth
        fuse(model_of(flagged), sequences(16))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_fault_of_the_onnx_exporter_is_refused(quantized, monkeypatch):
    def faulty(model, layer_ids, simplify=onnx_export.simplify_with_ids):
        simplify(model, layer_ids)
        next(node for node in model.graph if node.op_type == "ReduceMax").op_type = "ReduceMean"

    monkeypatch.setattr(onnx_export, "simplify_with_ids", faulty)
    model, data = model_of(lambda x: x), sequences(16, 20)

    with pytest.raises(pipeline.InputError, match=r"\d\.\d dB"):
        to_onnx(calibrate(model, data, minmax()) if quantized else model, data)


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        ("(1 + (((-3) + inputs[0].shape[1]) // 2)) == 4", True),
        ("inputs[0].shape[1] % 4 != 2", False),
        ("torch.sym_max(1, inputs[0].shape[0] - 5) * 3 < inputs[1].shape[0]", False),
        ("math.ceil(inputs[0].shape[1] / 4) == 3 and inputs[1].shape[0] >= 3", True),
    ],
)
def test_guards_are_arithmetic(guard, expected):
    assert holds(guard, [(2, 10), (3,)]) is expected


@pytest.mark.parametrize("guard", ["print(1)", "inputs.clear() or 1", "os.system(1).floor(2) > x"])
def test_a_guard_that_is_not_arithmetic_is_refused(guard):
    with pytest.raises(pipeline.InputError, match=re.escape(guard)):
        holds(guard, [(2, 10)])
