"""QAT keeps the best state and what integer kernels need, and 4-bit weights are stored as such."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.examples import digits
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.qat import fine_tune
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.training import train
from pipeline.tuning.best_state import held_out as cut
from pipeline.tuning.best_state import kept_state
from tests import networks
from tests.helpers import alarms, all_inputs, outputs, rows, run_onnx, sqnr_db
from tests.recipes import minmax


def recipe(bits=8, symmetric=True, **activations):
    weights = {"bits": bits, "symmetric": symmetric}
    return Recipe.model_validate({"weights": weights, "activations": activations})


def checked(start, data, **options):
    options = {"keep": "best", "steps": 8, "lr": None, "loss": "auto", "task": "auto"} | options
    data, holdout = cut(data, None, start) if options["keep"] == "best" else (data, None)
    model, summary, findings = kept_state("qat", start, data, holdout, **options)
    return model, summary, [it.code for it in findings]


@pytest.fixture(scope="module")
def linear():
    """Its rounding leaves an offset in each output, which fine-tuning can take out."""
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(32, 4)), torch.randn(200, 32) + 3
    module[0].bias.data -= module(x).mean(0).detach()
    plain = minmax(weights={"bits": 4, "bias_correction": False})
    return module, x, calibrate(pipeline.load_model(module), pipeline.load_data(x[:100]), plain)


@pytest.mark.slow
def test_qat_wins_on_the_digits_with_4_bit_weights():
    samples = digits.samples()
    fit, unseen = (
        pipeline.load_data({name: it[part] for name, it in samples.items()}, label="digit")
        for part in (slice(0, None, 3), slice(1, None, 6))
    )
    model, _ = train(pipeline.load_model(digits.DigitsNet(8)), fit, epochs=5, lr=0.02, loss="auto")
    start = calibrate(model, fit, recipe(4))

    tuned, summary, codes = checked(start, fit, steps=80)

    before, after = (sqnr_db(outputs(model, unseen), outputs(it, unseen)) for it in (start, tuned))
    assert (codes, summary["kept"], summary["loss"]) == (["qat_gain"], "fine-tuned", "distill")
    assert after > before + 2
    assert tuned.provenance.tuned_weights_id


@pytest.mark.parametrize(("keep", "code"), [("best", "qat_no_gain"), ("last", "qat_worse")])
def test_a_ruinous_rate_leaves_the_calibrated_model_unless_the_last_is_asked(keep, code, linear):
    _, x, start = linear

    model, summary, codes = checked(start, pipeline.load_data(x), lr=3.0, steps=2, keep=keep)

    assert codes == [code]
    assert (model is start) == (summary["kept"] == "calibrated") == (keep == "best")


def test_less_error_does_not_make_up_for_a_lower_score(linear):
    _, x, start = linear
    labels = outputs(start, pipeline.load_data(x)).argmax(1)  # so any change is a loss

    model, summary, _ = checked(start, pipeline.load_data((x, labels), label=1), steps=40, lr=0.01)

    first, *_, last = summary["states"]
    assert last["sqnr_db"] > first["sqnr_db"] + 3
    assert last["accuracy"] < first["accuracy"] == 1
    assert model is start


def test_a_loss_on_labels_wins_by_a_clearly_better_score(linear):
    _, x, start = linear
    data = pipeline.load_data((x, torch.full((200,), 2)), label=1)

    model, summary, _ = checked(start, data, loss="task", lr=0.05)

    assert summary["loss"] == "cross_entropy"
    assert (outputs(model, data).argmax(1) == 2).all()


def test_held_out_samples_are_neither_trained_nor_calibrated_on(linear):
    _, x, start = linear

    rest, holdout = cut(pipeline.load_data(x), None, start)
    others, own = cut(pipeline.load_data(x), pipeline.load_data(x[:20]), start)

    assert holdout.samples == 40 and min(holdout.indices) >= 100
    assert sorted([*rest.indices, *holdout.indices]) == list(range(200))
    assert (own.samples, list(others.indices)) == (20, list(range(20, 200)))
    with pytest.raises(pipeline.InputError, match="none is left"):
        cut(own, own, start)


def test_copies_do_not_make_enough_of_too_few_samples(linear):
    _, x, start = linear

    model, summary, codes = checked(start, pipeline.load_data(x[:31].repeat(3, 1)))

    assert (model, summary["steps"], codes) == (start, 0, ["qat_too_few_samples"])


@pytest.mark.slow
def test_learned_ranges_keep_what_integer_kernels_need(tmp_path):
    parts = networks.conv(4, 8), nn.ReLU6(), nn.MaxPool2d(2), networks.conv(8, 4), nn.Flatten()
    module, x = nn.Sequential(*parts, nn.Linear(16, 3)), torch.randn(32, 4, 4, 4) * 8
    data = pipeline.load_data(x, batch_size=16)
    integer = recipe(arithmetic="integer", calibration="minmax")
    start = calibrate(pipeline.load_model(module), data, integer)

    # This loss wants ever larger weights and ranges.
    tuned, _ = fine_tune(start, data, steps=30, lr=0.01, loss=lambda y, _: -y.square().mean())

    before, after = (
        {(q.layer, q.weight or q.part): q for q in it.quantizers(data.first())}
        for it in (start, tuned)
    )
    assert not any(after[key].is_same(before[key]) for key in (("3", "3.weight"), ("3", "outputs")))
    assert after["1", "outputs"].span[1] <= 6 + 1e-6
    assert after["1", "outputs"].is_same(after["2", "outputs"])
    product = after["2", "outputs"].scale.float() * after["3", "3.weight"].scale.float()
    assert torch.equal(after["3", "3.bias"].scale.float(), product)
    for name in ("0.weight", "3.weight", "5.weight"):
        weight = convert(tuned).weights()[name]
        levels = (weight.values / weight.scale).round()
        assert (levels[:, ::2] + levels[:, 1::2]).abs().max() == 128
    real = run_onnx(to_onnx(tuned, data).proto, x, tmp_path / "run.onnx")
    assert sqnr_db(outputs(tuned, data), real) > 40
    assert (
        Counter(it.op_type for it in onnx.load(tmp_path / "run.onnx").graph.node)["QLinearConv"]
        == 2
    )


@pytest.mark.parametrize("activations", [{"arithmetic": "float"}, {"dynamic": True}])
def test_qat_reaches_embeddings_behind_float_and_dynamic_layers(activations):
    module = nn.Sequential(nn.Embedding(64, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    data = pipeline.load_data(torch.arange(64).reshape(16, 4))
    start = calibrate(pipeline.load_model(module), data, recipe(4, **activations))

    tuned, summary = fine_tune(start, data, steps=20)

    assert summary["loss_after"] < 0.8 * summary["loss_before"]
    assert not torch.equal(tuned.weights()["0.weight"].scale, start.weights()["0.weight"].scale)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "dtype"), [("torch", "int4"), ("onnx", "uint4")])
def test_a_file_stores_4_bits_and_runs_integer_kernels(source, dtype, forms, calibration, tmp_path):
    overrides = [{"match": "0", "activations": {"arithmetic": "float"}}]
    own = minmax(weights={"bits": 4, "symmetric": dtype == "int4"}, overrides=overrides)
    simulated = calibrate(forms.fused, calibration, own)
    if source == "torch":
        model = to_onnx(simulated, calibration)
    else:
        model = pipeline.quantize(forms.float_onnx, calibration, recipe=own).model

    stored = [it for it in model.proto.graph.initializer if np.prod(it.dims[1:]) > 1]
    assert {onnx.TensorProto.DataType.Name(it.data_type).lower() for it in stored} == {dtype}
    assert all(len(it.raw_data) == (np.prod(it.dims) + 1) // 2 for it in stored)
    onnx.checker.check_model(model.proto, full_check=True)
    real = run_onnx(model.proto, all_inputs(calibration), tmp_path / "run.onnx")
    assert sqnr_db(outputs(simulated, calibration), real) > 30
    ran = Counter(it.op_type for it in onnx.load(tmp_path / "run.onnx").graph.node)
    convs = sum(isinstance(it, nn.Conv2d) for it in forms.module.modules())
    assert (ran["QLinearConv"], ran["Cast"]) == (convs - 1, 0)
    result = pipeline.check_quantizers([simulated, model], calibration)
    assert {it["dtype"] for it in rows(result, "quantizers", part="weights")} == {dtype}
    assert not alarms(pipeline.kernels([model], calibration))
