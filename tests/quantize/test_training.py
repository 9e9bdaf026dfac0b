"""Training, QAT, and what the making stages leave alone."""

import math

import pytest
import torch
from torch import nn

import pipeline
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.fusion import fuse
from pipeline.quantize.losses import choose_loss
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.qat import calibrated_start, fine_tune
from pipeline.quantize.training import train
from tests import networks
from tests.helpers import assert_unchanged, outputs, run_onnx, snapshot, sqnr_db
from tests.recipes import minmax


def test_training_learns_a_known_line_and_leaves_its_source_alone():
    x = torch.linspace(-1, 1, 33).reshape(-1, 1)  # the last batch of each pass is one sample
    module = nn.Linear(1, 1)
    before = snapshot(module)
    data = pipeline.load_data((x, 3 * x - 1), label=1, batch_size=8)

    trained, summary = train(pipeline.load_model(module), data, epochs=60, lr=0.1, loss="auto")

    assert (trained.module.weight.item(), trained.module.bias.item()) == pytest.approx(
        (3, -1), abs=0.01
    )
    assert summary["loss"] == "mse"
    assert_unchanged(module, before)


@pytest.mark.parametrize(
    ("labels", "lr", "cause"),
    [
        (None, 0.1, "needs labels"),
        (torch.full((8,), 7), 0.1, "a label is 7"),
        (torch.ones(8, 3) * 1e30, 0.1, "loss became inf"),
    ],
)
def test_training_that_cannot_work_says_why(labels, lr, cause):
    x = torch.randn(8, 2)
    data = pipeline.load_data(x) if labels is None else pipeline.load_data((x, labels), label=1)

    with pytest.raises(pipeline.InputError, match=cause):
        train(pipeline.load_model(nn.Linear(2, 3)), data, epochs=1, lr=lr, loss="auto")


def test_without_labels_qat_distils_from_the_float_model():
    # Positive inputs turn the weights' rounding into an offset, which training can remove.
    model = pipeline.load_model(nn.Sequential(nn.Linear(64, 8)))
    fit, unseen = (pipeline.load_data(torch.rand(256, 64) + 3) for _ in range(2))
    start = calibrate(model, fit, minmax(weights={"bias_correction": False}))

    tuned, summary = fine_tune(start, fit, steps=150)

    expected = outputs(model, unseen)
    assert summary["loss"] == "distill"
    assert sqnr_db(expected, outputs(tuned, unseen)) > sqnr_db(expected, outputs(start, unseen)) + 3


def test_qat_minimises_the_users_loss(forms, calibration):
    targets = []

    def mean_output(output, target):
        targets.append(target)
        return output.mean()

    tuned, summary = fine_tune(forms.calib, calibration, steps=5, lr=1e-2, loss=mean_output)

    assert outputs(tuned, calibration).mean() < outputs(forms.calib, calibration).mean() - 0.5
    assert torch.allclose(targets[0], forms.float.run(calibration.first())[""], atol=1e-4)
    assert summary["loss"] == "mean_output"


def test_qat_trains_the_biases_that_folding_made(forms, tuned):
    before, after = forms.calib.weights(), tuned.qat.weights()

    assert all(not torch.equal(before[name].values, after[name].values) for name in before)
    assert "3.conv2.bias" in before  # the float conv has none


def test_qat_passes_gradients_through_an_assignment_to_a_slice(calibration):
    start = calibrate(
        pipeline.load_model(networks.build(networks.write_through_a_view)), calibration, minmax()
    )

    tuned, _ = fine_tune(start, calibration, steps=2, lr=1e-2, loss=lambda out, _: out.mean())

    assert not torch.equal(tuned.weights()["a.bias"].values, start.weights()["a.bias"].values)


def test_a_loaded_calibrated_model_can_be_tuned_and_converted(forms, calibration, tmp_path):
    loaded = pipeline.load_model(forms.calib.save(tmp_path))

    tuned, _ = fine_tune(loaded, calibration, steps=0, lr=1e-5, loss="auto")

    assert torch.equal(outputs(convert(tuned), calibration), outputs(forms.int8, calibration))
    assert convert(tuned).size_bytes() == forms.int8.size_bytes()


@pytest.mark.parametrize(("is_own", "expected"), [(False, "reduced"), (True, "full")])
def test_qat_keeps_a_models_quantizers_unless_given_a_recipe_of_its_own(
    is_own, expected, forms, calibration
):
    recipe = minmax(**{"weights": {"range": "full"}})

    start = calibrated_start(forms.calib, calibration, recipe, is_own)

    assert start.provenance.recipe["weights"]["range"] == expected


def test_no_step_changes_the_model_that_it_was_handed(calibration):
    module = networks.build().train()
    before = snapshot(module)
    fused = fuse(pipeline.load_model(module), calibration)
    calib = calibrate(fused, calibration, minmax())
    states = snapshot(fused.module), snapshot(calib.module)

    to_onnx(fine_tune(calib, calibration, steps=2, lr=1e-2, loss="auto")[0], calibration)

    assert_unchanged(module, before)
    assert_unchanged(fused.module, states[0])
    assert_unchanged(calib.module, states[1])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, tokens, unused=None, *, mask):
        return (self.fc(tokens) * mask.unsqueeze(-1)).sum(1)


def test_named_inputs_of_varying_length_and_batch_size_1_reach_onnx():
    batches = [{"mask": torch.ones(1, n), "tokens": torch.randn(1, n, 3)} for n in (5, 9, 7)]
    data, model = pipeline.load_data(batches), pipeline.load_model(Masked())
    longer = pipeline.load_data({"mask": torch.ones(4, 12), "tokens": torch.rand(4, 12, 3)})

    exported = to_onnx(calibrate(model, data, minmax()), data)

    assert sqnr_db(outputs(model, longer), outputs(exported, longer)) > 25


def test_float_onnx_matches_torch_in_a_plain_session(forms):
    images = networks.images(3)

    assert sqnr_db(forms.module(images).detach(), run_onnx(forms.float_onnx.proto, images)) > 100


def test_steps_in_the_wrong_order_are_refused(forms, calibration):
    with pytest.raises(pipeline.InputError, match="`calibrate` or `qat`"):
        convert(forms.float)
    with pytest.raises(pipeline.InputError, match="quantized already"):
        calibrate(forms.int8, calibration, minmax())


def test_an_epoch_covers_samples_of_every_length():
    seen = []

    def loss(output, labels):
        seen.extend(labels.flatten().tolist())
        return output.mean()

    batches = [(torch.randn(8, 2, 3 + n), torch.arange(8) + 8 * n) for n in range(5)]
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))

    _, summary = train(
        pipeline.load_model(module),
        pipeline.load_data(batches, label=1),
        epochs=1,
        lr=0.1,
        loss=loss,
    )

    assert (sorted(seen), summary["steps"]) == (list(range(40)), 5)


@pytest.mark.parametrize(
    ("loss", "expected"), [("torch.nn.L1Loss", 0), ("torch.nn.BCEWithLogitsLoss", 0.5032)]
)
def test_one_label_a_sample_fits_an_output_of_one_column(loss, expected):
    # The logits 0 and 1 against the labels 0 and 1: (ln 2 + ln(1 + 1/e)) / 2.
    data = pipeline.load_data((torch.tensor([[0.0], [1.0]]), torch.tensor([0, 1])), label=1)
    batch = data.first()

    assert choose_loss(loss, pipeline.load_model(nn.Identity()), data)[1](
        batch.inputs[0], batch
    ) == pytest.approx(expected, abs=1e-4)


def test_negative_labels_are_ignored_in_training():
    data = pipeline.load_data(
        (torch.tensor([[0.0, 0.0], [9.0, 0.0]]), torch.tensor([0, -1])), label=1
    )
    batch = data.first()

    assert choose_loss("auto", pipeline.load_model(nn.Identity()), data)[1](
        batch.inputs[0], batch
    ) == pytest.approx(math.log(2))


def test_an_axis_that_export_fixes_is_refused_at_once():
    module = networks.Forward(lambda m, x: sum(x[:, i] for i in range(x.shape[1])).relu())

    with pytest.raises(pipeline.InputError, match=r"axis 1 .*'x'"):
        fuse(pipeline.load_model(module), pipeline.load_data([torch.ones(2, 3), torch.ones(2, 5)]))
