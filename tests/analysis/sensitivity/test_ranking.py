"""The ranking, against rounding that is done here by hand."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import pipeline
from pipeline.quantize.calibration import convert
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.simulator import runs
from pipeline.quantize.simulator.build import simulate
from tests import faults, foreign_graphs, networks, onnx_tools
from tests.helpers import alarms, assert_unchanged, findings, row, rows, snapshot, sqnr_db
from tests.qdq_graphs import layer
from tests.tasks.own_task import Angle

PLAIN = {"advise": False, "worst_samples": 0}
EXACT = {"method": "exact", **PLAIN}


def figures(result, model=None):
    own = rows(result, "layers", **({"model": model} if model else {}))
    return {(item["layer"], item["call"], item["part"]): item["sqnr_db"] for item in own}


def rounded_weight(weight):
    step = weight.abs().amax(1, keepdim=True) / 63
    return (weight / step).round() * step


def with_rounded_weights(linear, x, calibrated_on=None):
    """The bias makes up for the weights' mean error, as the shipped recipe has it."""
    error = rounded_weight(linear.weight) - linear.weight
    mean = (x if calibrated_on is None else calibrated_on).mean(0)
    return linear(x) + (x - mean) @ error.T


def rounded(x):
    low, step = x.min().clamp_max(0), (x.max() - x.min().clamp_max(0)) / 255
    zero_point = (-low / step).round()
    return ((x / step).round().add(zero_point).clamp(0, 255) - zero_point) * step


@pytest.fixture(scope="module")
def perceptron():
    torch.manual_seed(0)
    module, x = faults.mlp(16, 12, 3), faults.features()
    calib = faults.quantized(module, x)
    return (
        module,
        x,
        {"calib": calib, "int8": convert(calib), "onnx": to_onnx(calib, pipeline.load_data(x))},
    )


@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
@torch.no_grad()
def test_every_row_is_the_output_with_only_that_part_rounded(perceptron, form):
    module, x, models = perceptron
    first, _, last = module
    hidden, expected = first(x).relu(), module(x)
    step = hidden.max() / 255

    def on_grid(tensor):
        return (tensor / step).round().clamp(0, 255) * step

    by_hand = {
        ("1", 0, "weights"): last(with_rounded_weights(first, x).relu()),
        ("1", 0, "activations"): last(on_grid(first(rounded(x)))),
        ("1", 0, "both"): last(on_grid(with_rounded_weights(first, rounded(x), x))),
        ("2", 0, "weights"): with_rounded_weights(last, hidden),
    }
    by_hand["2", 0, "both"] = by_hand["2", 0, "weights"]

    result = pipeline.sensitivity([module, models[form]], x, **EXACT)

    # The biases are rounded too, but far more finely.
    assert figures(result) == pytest.approx(
        {k: sqnr_db(expected, v) for k, v in by_hand.items()}, abs=0.25
    )
    assert all(item["exact"] for item in result.tables["layers"])
    assert list(figures(result).values()) == sorted(figures(result).values())
    assert row(result, "layers", layer="1", part="both")["covers"] == ["0", "1"]
    assert [f.code for f in result.findings] == ["data_overlap"]


def test_two_probes_are_exact_for_a_linear_model_with_two_outputs():
    module, x = (
        nn.Sequential(*(nn.Linear(*n) for n in [(16, 9), (9, 7), (7, 2)])),
        faults.features(),
    )
    models = [module, faults.quantized(module, x)]

    estimated = pipeline.sensitivity(models, x, top=1, **PLAIN)

    # Only weights: an output quantizer rounds other values once the input is rounded.
    exact = figures(pipeline.sensitivity(models, x, **EXACT))
    others = [item["layer"] for item in rows(estimated, "layers", part="both", exact=False)]
    assert len(others) == 2
    for name in others:
        found = row(estimated, "layers", layer=name, part="weights", exact=False)
        assert found["sqnr_db"] == pytest.approx(exact[name, 0, "weights"], abs=0.01)


@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
def test_estimates_follow_measurements_and_the_head_is_measured(forms, calibration, form):
    models = [forms.float, getattr(forms, form)]

    result = pipeline.sensitivity(models, calibration, top=2, probes=4, **PLAIN)

    exact, found = figures(pipeline.sensitivity(models, calibration, **EXACT)), figures(result)
    assert found == pytest.approx(exact, abs=1.5)
    assert spearmanr([found[key] for key in exact], list(exact.values()))[0] > 0.9
    measured = [item["exact"] for item in result.tables["layers"]]
    assert all(measured[:2]) and not all(measured)
    assert all(item["exact"] for item in rows(result, "layers", part="both")[:2])
    assert {key[:2] for key in found} == {
        ("2", 0),
        ("3.relu", 0),
        ("3.bn2", 0),
        ("3.relu", 1),
        ("7", 0),
    }


@pytest.mark.slow
@pytest.mark.parametrize("block", range(4))
def test_the_planted_fault_comes_first_wherever_it_is(block, calibration, held_out):
    module = faults.with_outlier(faults.chain(), block)

    result = pipeline.sensitivity(
        [module, faults.quantized(module, calibration)], held_out, **PLAIN
    )

    # It ruins two things: the block's output quantizer, and the weights that read the channel.
    halves = {f"{block}.0": "activations", "4" if block == 3 else f"{block + 1}.0": "weights"}
    parts = [item for item in result.tables["layers"] if item["part"] != "both"]
    assert {item["covers"][0]: item["part"] for item in parts[:2]} == halves
    assert result.tables["layers"][0]["covers"][0] in halves
    places = {item["covers"][0]: item["position"] for item in parts}
    assert places["0.0"] < places["1.0"] < places["2.0"] < places["3.0"] < places["4"]


def test_a_measurement_runs_only_what_follows_the_layer(calibration):
    sim = simulate(faults.quantized(faults.chain(), calibration))
    last_weight = sim.weights[-2]
    changes = {last_weight.name: last_weight.on}

    again = [op.members[0].layer for op in runs.reached_by(sim, changes) if op.members]

    assert again == ["4"]


def test_the_batch_size_changes_no_measurement_and_the_models_are_left_alone(forms):
    images, before = networks.images(14), snapshot(forms.module)
    stored = copy.deepcopy(forms.calib.module.state_dict())

    one, seven = (
        pipeline.sensitivity(
            [forms.module, forms.calib], pipeline.load_data(images, batch_size=n), **EXACT
        )
        for n in (1, 7)
    )

    assert figures(one) == pytest.approx(figures(seven), abs=0.02)
    assert_unchanged(forms.module, before)
    assert all(torch.equal(t, stored[n]) for n, t in forms.calib.module.state_dict().items())
    assert all(p.grad is None for p in forms.calib.module.parameters())


def test_after_qat_training_is_not_counted_as_error(forms, tuned, held_out):
    models = {"float": forms.float, "qat": tuned.qat, "onnx": tuned.onnx}

    result = pipeline.sensitivity(models, held_out, **EXACT)

    assert min(figures(result, "qat").values()) > 30
    assert figures(result, "onnx") == pytest.approx(figures(result, "qat"), abs=0.1)
    assert [f.code for f in result.findings] == ["weights_moved"] * 2


def test_without_its_float_weights_a_tuned_model_has_only_activation_figures(
    forms, tuned, held_out
):
    result = pipeline.sensitivity([forms.float, tuned.onnx.with_qat_weights(None)], held_out)

    of_weights = rows(result, "layers", part="weights")
    assert {(item["sqnr_db"], item["state"]) for item in of_weights} == {(None, "not_measured")}
    assert all(item["reason"] for item in of_weights)
    assert all(item["sqnr_db"] > 30 for item in rows(result, "layers", part="activations"))


def assert_the_outlier_in_block_1_is_blamed(result, parts=(0, 1, 2)):
    first, second = rows(result, "layers", part="both")[:2]
    writer_and_reader = [[f"{block}.{part}" for part in parts] for block in (1, 2)]
    assert sorted([first["covers"], second["covers"]]) == writer_and_reader
    assert [(f.code, f.layer) for f in result.findings] == [("sensitive_layer", first["layer"])]
    advice = result.tables["advice"][0]
    assert advice["cause"] == "outlier_channel"
    assert advice["override"] == {"match": "2.0", "activations": {"equalize": 0.5}}


@pytest.mark.slow
@pytest.mark.parametrize("qat", [False, True])
def test_another_tools_graph_with_a_fixed_batch(qat):
    module, images = faults.with_outlier(faults.chain(3), 1), networks.images(8)
    graph = foreign_graphs.prepared(
        module, foreign_graphs.xnnpack(is_per_channel=True, is_qat=qat), images, qat=qat
    )

    result = pipeline.sensitivity(
        [module, graph if qat else convert_pt2e(graph)], networks.images(11)
    )

    assert_the_outlier_in_block_1_is_blamed(result)


@pytest.mark.parametrize("reference", ["torch", "onnx"])
def test_another_tools_file_is_estimated_too(tmp_path, reference):
    module, inputs = faults.with_outlier(faults.chain(3), 1), {"x": networks.images(32)}
    exported = onnx_tools.export(module, inputs, tmp_path / "float.onnx")
    options = {"per_channel": True, "activation_type": onnx_tools.ort.QuantType.QUInt8}
    file = onnx_tools.quantize(exported, inputs, "qdq", **options)

    result = pipeline.sensitivity([module if reference == "torch" else exported, file], inputs)

    exact = pipeline.sensitivity([module, file], inputs, **EXACT)
    assert result.summary["models"]["model1"]["method"] == "estimate"
    assert figures(result) == pytest.approx(figures(exact), abs=2)
    # No unexplained error: the ReLUs that the quantizers absorbed are still applied.
    assert_the_outlier_in_block_1_is_blamed(result, (0, 1, 2) if reference == "torch" else (0, 2))


@torch.no_grad()
def test_integer_outputs_are_ranked_by_how_many_change():
    module = networks.Forward(
        lambda m, x: m.b(m.a(x)).argmax(1), a=nn.Linear(16, 8), b=nn.Linear(8, 40)
    )
    x = faults.features(2000)
    changed = with_rounded_weights(module.b, module.a(x))

    result = pipeline.sensitivity([module, faults.quantized(module, x)], x)

    counts = [item["mismatches"] for item in result.tables["layers"]]
    assert counts == sorted(counts, reverse=True)
    assert {(item["exact"], item["sqnr_db"]) for item in result.tables["layers"]} == {(True, None)}
    expected = int((changed.argmax(1) != module(x)).sum())
    assert expected > 0
    assert row(result, "layers", layer="b", part="weights")["mismatches"] == pytest.approx(
        expected, abs=1
    )


def test_a_layer_that_the_gradient_cannot_see_is_measured():
    parts = {"a": nn.Linear(16, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 3)}
    module, x = (
        networks.Forward(lambda m, x: m.c(m.b(m.a(x).sign())), **parts),
        faults.features(256),
    )

    result = pipeline.sensitivity([module, faults.quantized(module, x)], x, top=1, **PLAIN)

    assert all(item["exact"] for item in rows(result, "layers", layer="a"))
    assert result.tables["layers"][0]["layer"] == "a"


def test_a_layer_before_an_operator_without_a_derivative_is_measured(tmp_path):
    """Its gradient would come by the shortcut alone."""

    def forward(m, x):
        hidden = m.a(x)
        return m.c(m.b(hidden + 30 * hidden.atan()))

    parts = {name: nn.Linear(16, 16) for name in "abc"}
    module, x = networks.Forward(forward, **parts).eval(), faults.features()
    module.c.weight.data[:, 0] *= 50
    exported = onnx_tools.export(module, {"x": x}, tmp_path / "float.onnx")
    file = onnx_tools.quantize(exported, {"x": x}, "qdq", op_types_to_quantize=["Gemm"])

    result = pipeline.sensitivity([exported, file], x, top=1, **PLAIN)

    assert all(item["exact"] for item in rows(result, "layers", layer="a"))
    assert not all(item["exact"] for item in result.tables["layers"])


@torch.no_grad()
def test_the_users_metric_sets_the_order(perceptron):
    module, x, models = perceptron
    targets = faults.features(64, 3, seed=5)

    def distance(outputs, labels):
        return (outputs - labels).abs().mean()

    data = pipeline.load_data((x, targets), label=1, batch_size=10)
    result = pipeline.sensitivity(
        [module, models["calib"]], data, metric=distance, higher_is_better=False, **EXACT
    )

    values = [item["metric"] for item in result.tables["layers"]]
    assert values == sorted(values, reverse=True)
    by_hand = with_rounded_weights(module[2], module[:2](x))
    assert row(result, "layers", layer="2", part="both")["metric"] == pytest.approx(
        float(distance(by_hand, targets)), abs=1e-5
    )
    assert result.summary["models"]["model1"]["unquantized_metric"] == pytest.approx(
        float(distance(module(x), targets))
    )


def test_the_worst_samples_are_listed_and_can_be_compared_alone(perceptron):
    module, x, models = perceptron
    x = x.clone()
    x[41] *= 9
    x[7] *= 4
    data, pair = pipeline.load_data(x, batch_size=10), [module, models["onnx"]]

    listed = pipeline.sensitivity(pair, data, worst_samples=3).tables["samples"]

    assert [item["index"] for item in listed[:2]] == [41, 7] and len(listed) == 3
    real = models["onnx"].run(pipeline.load_data(x).only([41]).first())[""]
    assert listed[0]["sqnr_db"] == pytest.approx(sqnr_db(module(x[41:42]).detach(), real), abs=0.01)
    alone = pipeline.featuremap_similarity(pair, x[[41, 7]]).tables["layers"]
    for choice in ({"samples": [41, 7]}, {"worst_samples": 2}):
        result = pipeline.featuremap_similarity(pair, data, **choice)
        assert (result.tables["layers"], result.summary["sample_indices"]) == (alone, [41, 7])
    with pytest.raises(pipeline.InputError, match=r"samples: 64 \D*64 "):
        pipeline.featuremap_similarity(pair, data, samples=[64])


def test_images_go_by_their_file_names(tmp_path):
    (tmp_path / "dim").mkdir()
    for name, most in (("a", 40), ("b", 255), ("c", 40)):
        pixels = np.random.default_rng(0).integers(0, most, (8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    data = pipeline.load_data(tmp_path, preprocess={"size": 8})
    module = nn.Sequential(networks.conv(3))
    models = [module, faults.quantized(module, data.only(["a.png"]))]

    worst = pipeline.sensitivity(models, data).tables["samples"][0]

    assert (worst["file"], worst["index"]) == ("b.png", 1)
    assert pipeline.featuremap_similarity(models, data, samples=["b.png"]).summary["samples"] == 1
    with pytest.raises(pipeline.InputError, match=r"Did you mean 'b\.png'"):
        pipeline.featuremap_similarity(models, data, samples=["b.pgn"])


def test_error_that_no_quantizer_causes_is_not_passed_over(perceptron):
    module, x, models = perceptron
    other = nn.Sequential(*module, networks.Apply(lambda y: y + 1))

    result = pipeline.sensitivity([other, models["calib"]], x / 2, **PLAIN)

    assert alarms(result) == findings(result, "unexplained_error") != []


def test_what_cannot_be_ranked_is_refused_with_the_reason(perceptron, tmp_path):
    module, x, models = perceptron
    exported = onnx_tools.export(module, {"x": x}, tmp_path / "float.onnx")
    eager = torch.ao.quantization.quantize_dynamic(module)
    for pair, options, text in [
        ([module, module], {}, "model1 is not quantized"),
        ([models["calib"], module], {}, "first model must be the float one"),
        ([module, eager], {}, "model1: an eager or FX model's quantizers"),
        ([module, onnx_tools.quantize(exported, {"x": x}, "dynamic")], {}, "in the QDQ format"),
        ([module, models["calib"]], {"metric": torch.dist}, "set method: exact"),
        ([module, models["calib"]], {"output": "logits"}, "no output 'logits'"),
        ([module, models["calib"]], {"top": 0}, "top: should be greater than 0"),
    ]:
        with pytest.raises(pipeline.InputError, match=text):
            pipeline.sensitivity(pair, x, **options)


def test_a_file_that_rounds_its_weights_as_it_loads_needs_no_names():
    weights = np.full((8, 8), 1.25)
    plain = layer("MatMul", x=None, w=None, y=None, weights=weights)
    file = layer("MatMul", x=None, y=None, weights=weights, folded=False)

    result = pipeline.sensitivity([plain, file], torch.ones(2, 8))

    assert row(result, "layers", part="weights")["sqnr_db"] == pytest.approx(
        20 * np.log10(1.25 / 0.25)
    )


@pytest.mark.parametrize(
    "flatten",
    [
        lambda x: x.view(x.size(0), -1),
        lambda x: nn.functional.max_pool3d(x, 1).flatten(1),
        lambda x: x.as_strided((x.size(0), 256), (256, 1)),
    ],
)
@torch.no_grad()
def test_operations_that_read_a_convs_memory_layout_keep_their_result(flatten):
    parts = {"conv": networks.conv(4, 4), "fc": nn.Linear(256, 3)}
    module = networks.Forward(lambda m, x: m.fc(flatten(m.conv(x).tanh())), **parts).eval()
    x = networks.images(16)
    calib = faults.quantized(module, x)

    result = pipeline.sensitivity([module, calib], x, **EXACT)

    hidden = flatten(module.conv(x).tanh())
    by_hand = with_rounded_weights(module.fc, hidden)
    expected = sqnr_db(module(x), by_hand)
    assert figures(result)["fc", 0, "weights"] == pytest.approx(expected, abs=0.25)
    assert findings(result, "unexplained_error") == []


@pytest.mark.parametrize("method", ["estimate", "exact"])
@torch.no_grad()
def test_the_task_says_what_counts_of_the_output(method):
    """`Angle` reads the first column alone, and `noise` only writes the second."""
    torch.manual_seed(0)
    parts = {"angle": nn.Linear(16, 1, bias=False), "noise": nn.Linear(16, 1, bias=False)}
    module = networks.Forward(lambda m, x: torch.cat([m.angle(x), m.noise(x)], 1), **parts)
    module.noise.weight[0, 0] = 4
    x = faults.features()
    x[:, 0] /= 8
    models = [module, faults.quantized(module, x)]

    plain, by_task = (
        pipeline.sensitivity(models, x, task=task, method=method) for task in ("auto", Angle)
    )

    assert [it.tables["layers"][0]["layer"] for it in (plain, by_task)] == ["noise", "angle"]
    by_hand = sqnr_db(module.angle(x), x @ rounded_weight(module.angle.weight).T)
    assert figures(by_task)["angle", 0, "weights"] == pytest.approx(by_hand, abs=0.01)
    assert row(by_task, "layers", layer="noise", part="both")["state"] == "identical"
