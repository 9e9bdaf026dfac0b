"""The same algorithms serve torch and ONNX graphs, float and quantized, and a user's join them."""

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import pipeline
from pipeline.quantize.calibration import Calibrator, convert
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Override
from pipeline.quantize.requantize import Requantizer
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.runs import Run
from pipeline.quantize.statistics import Statistics
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from tests import faults
from tests.helpers import run_onnx, sqnr_db
from tests.recipes import minmax

OWN = "tests.quantize.own_algorithm"
EVERYTHING = {"activations": {"equalize": 0.5}, "weights": {"rounding": "compensated"}}


@torch.no_grad()
def simulated(sim, changes, batch):
    return Run(sim, batch, changes).outputs[""]


def assert_same_model(found, expected, unrounded):
    """A value near a tie may round the other way, so the two only agree far above their noise."""
    assert sqnr_db(expected, found) > sqnr_db(unrounded, expected) + 15


def requantizer_of(sim, forms, data):
    return Requantizer(
        sim, minmax(), data, choose_task("auto", Evidence.for_layers(forms.fused, data))
    )


@pytest.fixture(scope="module")
def calibrator(forms, calibration):
    return Calibrator(forms.fused, calibration)


@pytest.fixture
def passes(monkeypatch):
    made, one_pass = [], Statistics._pass
    monkeypatch.setattr(Statistics, "_pass", lambda *given: made.append(given) or one_pass(*given))
    return made


@pytest.mark.parametrize("form", ["fused", "float_onnx"])
@pytest.mark.parametrize(
    "options",
    [{}, EVERYTHING, {"overrides": [{"match": "3.conv2", "activations": {"bits": "float"}}]}],
)
def test_a_recipe_simulated_on_a_float_graph_is_the_model_that_it_makes(
    form, options, forms, calibrator, calibration, held_out
):
    recipe, batch = minmax(**options), held_out.first()
    own = Calibrator(getattr(forms, form), calibration)

    (changes,) = own.changes([own.plan(recipe)])

    expected = calibrator.calibrate(recipe).run(batch)[""]
    assert_same_model(simulated(own.sim, changes, batch), expected, forms.fused.run(batch)[""])


def test_an_onnx_matmul_has_its_bias_corrected_and_its_input_equalised():
    module = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3))
    data = pipeline.load_data(torch.rand(32, 5, 6) + 1)
    own = Calibrator(to_onnx(pipeline.load_model(module), data), data)

    (changes,) = own.changes([own.plan(minmax(**EVERYTHING))])

    batch, made = data.first(), faults.quantized(module, data, **EVERYTHING)
    assert len(made.provenance.rescalings) == 3
    unrounded = module(*batch.inputs).detach()
    assert_same_model(simulated(own.sim, changes, batch), made.run(batch)[""], unrounded)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["calib", "int8", "onnx"])
@pytest.mark.parametrize(
    "options",
    [
        {"activations": {"bits": 16}},
        {"activations": {"bits": "float"}},
        {"activations": {"calibration": "gradient"}},
        {"activations": {"calibration": "percentile", "percentile": 99}},
        {"activations": {"equalize": 0.5}},
        {"weights": {"per_channel": False, "bias_correction": False}},
        {"weights": {"range": "full", "symmetric": False, "rounding": "compensated"}},
    ],
)
def test_an_override_tried_on_a_quantized_model_is_the_model_that_it_makes(
    form, options, forms, calibrator, calibration, held_out
):
    override, batch = Override.of("3.conv2", options), held_out.first()
    floats = {name: weight.values for name, weight in forms.fused.weights().items()}
    sim = simulate(getattr(forms, form), floats.get)

    (changes,) = requantizer_of(sim, forms, calibration).changes([override])

    expected = calibrator.calibrate(minmax(overrides=[override])).run(batch)[""]
    assert changes
    assert_same_model(
        simulated(sim, sim.quantized | changes, batch), expected, forms.fused.run(batch)[""]
    )


def test_overrides_that_need_no_statistics_read_no_data(forms, calibration, passes):
    same = Override(match="*", activations={"bits": 8}, weights={"per_channel": True})
    unrounded = Override(match="3.conv2", activations={"bits": "float"})
    requantizer = requantizer_of(simulate(forms.calib), forms, calibration)

    nothing, some = requantizer.changes([same, unrounded])

    assert (nothing, len(some), passes) == ({}, 2, [])  # its weight and its bias


def test_packed_weights_are_simulated_as_the_runtime_unpacks_them(tmp_path):
    weight = torch.randn(32, 4)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "fc.weight"], ["y"], "/fc/MatMul")],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 32])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 4])],
        [numpy_helper.from_array(weight.numpy(), "fc.weight")],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(proto, tmp_path / "float.onnx")
    quantizer = MatMulNBitsQuantizer(proto, block_size=16)
    quantizer.process()
    onnx.save(quantizer.model.model, tmp_path / "int4.onnx")
    x = torch.randn(16, 32)

    result = pipeline.sensitivity([tmp_path / "float.onnx", tmp_path / "int4.onnx"], x)

    expected = sqnr_db(x @ weight, run_onnx(quantizer.model.model, x))
    assert result.tables["layers"][0]["sqnr_db"] == pytest.approx(expected, abs=0.01)


def test_algorithms_and_recipes_share_their_passes(forms, calibration, passes):
    own = Calibrator(forms.fused, calibration)

    own.calibrate(minmax(**EVERYTHING))
    own.calibrate(minmax(**EVERYTHING | {"weights": {"range": "full"}}))

    assert len(passes) == 1


@pytest.fixture(scope="module")
def with_own_algorithms():
    module = nn.Sequential(nn.Linear(2, 1))
    module[0].weight.data, module[0].bias.data = torch.tensor([[63, 10.75]]), torch.zeros(1)
    samples = torch.tensor([[1.0, 7.0], [1.0, 7.0], [7.0, 1.0]])  # their mean square is 25
    algorithms = [{"_target_": f"{OWN}.sigma_ranges", "sigmas": 2}, f"{OWN}.round_down"]
    data = pipeline.load_data(samples, batch_size=2)
    return module, data, faults.quantized(module, data, algorithms=algorithms)


def test_an_algorithm_from_outside_the_package(with_own_algorithms):
    _, data, calib = with_own_algorithms

    model = convert(calib)

    (of_input,) = (each for each in model.quantizers(data.first()) if each.part == "inputs")
    assert float(of_input.scale) == pytest.approx(20 / 255)
    assert model.weights()["0.weight"].values.tolist() == [[63, 10]]
    # Bias correction follows it: 0.75 was lost of a weight whose input has a mean of 5.
    assert float(model.weights()["0.bias"].values) == pytest.approx(3.75, abs=10 / 255)


def test_the_algorithms_that_a_model_names_are_not_run_to_analyse_it(
    with_own_algorithms, monkeypatch
):
    module, data, calib = with_own_algorithms
    monkeypatch.delattr(f"{OWN}.round_down")

    result = pipeline.sensitivity([module, calib], data, calibration=data)

    assert result.tables["advice"]


def test_an_algorithm_that_does_not_exist_is_refused_before_the_data_is_read(calibrator, passes):
    with pytest.raises(pipeline.InputError, match="round_down"):
        calibrator.calibrate(minmax(algorithms=[f"{OWN}.round_dwn"]))

    assert passes == []


def test_an_algorithm_from_outside_shares_the_pass(with_own_algorithms, passes):
    module, data, calib = with_own_algorithms

    faults.quantized(module, data, algorithms=calib.provenance.recipe["algorithms"])

    assert len(passes) == 1


def test_parameters_that_a_graph_cannot_hold_are_refused():
    module = nn.Sequential(nn.Linear(4, 2, bias=False))

    with pytest.raises(pipeline.InputError, match="int4 per block"):
        faults.quantized(module, torch.randn(4, 4), algorithms=[f"{OWN}.four_bit_blocks"])
