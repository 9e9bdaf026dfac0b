"""The methods of the default recipe, each on a network where the right answer is plain."""

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import pipeline
from pipeline.core import configs
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.algorithms.gptq import gptq
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.histograms import Histogram, Limits
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.runs import Run
from pipeline.quantize.statistics import PatchMoments
from tests.helpers import run_onnx, sqnr_db
from tests.networks import Apply, Forward
from tests.recipes import minmax

INTEGER = {"arithmetic": "integer"}


def calibrator(module, samples, form="graph", batch_size=16):
    data = pipeline.load_data(samples, batch_size=batch_size)
    model = pipeline.load_model(module.eval())
    return Calibrator(prepared(to_onnx(model, data) if form == "onnx" else model, data), data)


def encoded(own, **recipe):
    return own.encodings([own.plan(Recipe.model_validate(recipe))])[0]


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows)
    return layer


def spans(encodings):
    return [own.qparams.span for own in encodings.activations.values()]


def integer_layers(own, **activations):
    plan = own.plan(Recipe(activations=activations))
    return [op.covers[0] for op in plan.integer if op.product]


def test_the_default_file_holds_the_defaults():
    assert Recipe.model_validate(configs.read_entry("recipe", "default")) == Recipe()


def test_weights_use_all_levels_where_no_pair_can_overflow():
    rows = [1.0, -1.0, 0.25, 0.25], [1.0, 0.5, 0.0, -1.0]
    own = calibrator(nn.Sequential(linear(*rows)), torch.randn(8, 4))

    (plain,) = own.encodings([own.plan(minmax(weights={"range": "auto"}))])[0].layers.values()

    # The first row's pairs cancel. The second's first pair adds up to 1.5, which must fit in 128.
    assert plain.qparams.scale.tolist() == pytest.approx([1 / 127, 1.5 / 127])
    assert plain.qparams.quantize(plain.weight).tolist() == [[127, -127, 32, 32], [85, 42, 0, -85]]


def test_gptq_leaves_no_pair_that_could_overflow():
    module = nn.Sequential(nn.Conv2d(6, 64, 3))
    module[0].weight.data = 1 + 0.01 * torch.randn(64, 6, 3, 3)  # all pairs are near the limit
    samples = torch.randn(16, 1, 1, 1) + 0.05 * torch.randn(16, 6, 12, 12)

    (layer,) = encoded(calibrator(module, samples), activations=INTEGER).layers.values()

    levels = layer.qparams.quantize(layer.quantized_weight())
    assert (levels[:, 0::2] + levels[:, 1::2]).max() == 128


@pytest.mark.parametrize(("held_sign", "levels"), [(1, [[63, 0, 1]]), (-1, [[63, 0, 0]])])
def test_gptq_is_kept_only_where_it_helps_on_samples_held_back(held_sign, levels):
    """Two weights of 0.4 steps are best as 0 and 1 if their inputs are equal, and else as 0, 0."""
    own = calibrator(nn.Sequential(linear([63.0, 0.4, 0.4])), torch.randn(4, 3))
    (encodings,) = own.encodings([own.plan(minmax())])
    ((op, layer),) = encodings.layers.items()
    layer.options = layer.options.model_copy(update={"rounding": "compensated"})
    seen, x = PatchMoments(op.product), torch.randn(256, 1)
    seen.add(torch.cat([torch.randn(256, 1), x, x], 1), 0.75)
    seen.hold(torch.cat([torch.randn(256, 1), x, held_sign * x], 1), 0.25)
    own.statistics.request_input = lambda *_: seen

    list(gptq(encodings, own.statistics))

    assert layer.qparams.quantize(layer.rounded).tolist() == levels


def test_the_noise_of_a_range_is_its_rounding_error_times_the_squared_gradient():
    seen = Histogram(None, 2)
    for half in (0, 1):
        seen.add(torch.linspace(0, 2.55, 10_000)[None], torch.full((1, 10_000), 3.0), half)

    noise = seen.noise(Limits(QuantParams.of("uint8")), (None, None))

    # Steps of 0.01, and a tenth more for the weight that every value has.
    # One value in 510 rounds to zero, and counts 16 times.
    assert noise == pytest.approx(20_000 * 3**2 * 0.01**2 / 12 * 1.1 * (1 + 15 / 510), rel=0.02)


class Argmax(nn.Module):
    def forward(self, x):
        return x.argmax(1)


@pytest.mark.parametrize(("form", "end"), [("graph", nn.Identity), ("onnx", Argmax)])
def test_a_range_leaves_out_the_values_that_the_output_ignores(form, end):
    samples = torch.rand(256, 2) * torch.tensor([1.0, 30.0])
    own = calibrator(nn.Sequential(linear([1.0, 0.0], [-1.0, 0.0]), end()), samples, form)

    ((_, high),) = spans(encoded(own, activations=INTEGER | {"equalize": 0}))
    ((_, plain),) = spans(own.encodings([own.plan(minmax())])[0])

    assert 0.95 < high < 1.6
    assert plain == pytest.approx(30, rel=0.02)


def test_the_range_before_a_hardswish_ends_just_where_that_is_flat():
    module = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Hardswish(), nn.Conv2d(2, 2, 1))
    module[0].weight.data.fill_(1), module[0].bias.data.zero_()
    own = calibrator(module, torch.rand(16, 1, 16, 16) * 44 - 40)

    low, high = spans(encoded(own, activations=INTEGER | {"equalize": 0}))[1]

    assert -3.3 < low < -3 and 3.8 < high < 5


def test_a_gate_that_is_always_open_stays_open():
    """The second channel is at 5 in every sample, and so has no gradient."""
    module = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Hardsigmoid(), nn.Conv2d(2, 2, 1))
    module[0].weight.data = torch.tensor([1.0, 0.0]).reshape(2, 1, 1, 1)
    module[0].bias.data = torch.tensor([0.0, 5.0])
    own = calibrator(module, torch.rand(16, 1, 8, 8))

    _, high = spans(encoded(own, activations=INTEGER | {"equalize": 0}))[1]

    assert high >= 3


def uneven_block():
    """One channel is 64 times the others, through a SiLU, a gate, a pad, an add and a pool."""

    def forward(m, x):
        y = nn.functional.silu(m.stem(x))
        y = y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        y = y + m.branch(nn.functional.pad(y, (1, 1, 1, 1)))
        return m.head(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))

    parts = {"stem": nn.Conv2d(4, 8, 1), "gate": nn.Conv2d(8, 8, 1), "branch": nn.Conv2d(8, 8, 3)}
    module = Forward(forward, **parts, head=nn.Linear(8, 6, bias=False))
    with torch.no_grad():
        module.stem.weight[0] *= 64
        for reader in (module.gate, module.branch, module.head):
            reader.weight[:, 0] /= 64
    return module


@pytest.mark.slow
def test_factors_pass_through_gates_pads_adds_and_pools():
    module = uneven_block()
    samples, unseen = (torch.randn(96, 4, 1, 1) + 0.3 * torch.randn(96, 4, 6, 6)).split(64)
    own, expected = calibrator(module, samples, "onnx"), module(unseen).detach()

    even, plain = (
        own.calibrate(Recipe(activations=INTEGER | {"equalize": it})) for it in ("auto", 0)
    )

    factors = even.provenance.rescalings[0].factors
    assert factors[0] == 1 and factors[1:].min() > 8
    found = [sqnr_db(expected, run_onnx(it.proto, unseen)) for it in (even, plain)]
    assert found[0] > found[1] + 15


def simulated(model, samples, rounded=True):
    sim, batch = simulate(model), pipeline.load_data(samples, batch_size=len(samples)).first()
    (output,) = Run(sim, batch, sim.quantized if rounded else None).outputs.values()
    return output


def uneven_convs(between):
    """Channel 0 is 32 times the others, and `between` takes the module and that tensor."""
    parts = {"a": nn.Conv2d(4, 4, 1), "b": nn.Conv2d(4, 4, 1), "wide": nn.Linear(4, 4)}
    module = Forward(lambda m, x: m.b(between(m, m.a(x))), **parts)
    module.a.weight.data[0] *= 32
    module.b.weight.data[:, :2] /= 32
    return module


@pytest.mark.parametrize(
    "between",
    [
        lambda m, y: y + m.wide(y.tanh()),  # its channels are the last axis, of the same length
        lambda m, y: nn.functional.pad(y, (0, 0, 0, 0, 1, -1)),
        lambda m, y: nn.functional.max_pool3d(y, (3, 1, 1), 1, (1, 0, 0)),
    ],
)
def test_no_factor_passes_where_the_channels_are_mixed(between):
    module, samples = uneven_convs(between), torch.randn(16, 4, 4, 4)

    model = calibrator(module, samples).calibrate(Recipe(activations=INTEGER))

    assert sqnr_db(module(samples).detach(), simulated(model, samples, rounded=False)) > 100


@pytest.mark.parametrize("calibration", ["gradient", "minmax"])
def test_an_axis_whose_length_varies_has_no_channels(calibration):
    """After the flatten, the conv's channel axis is that of the batch, which has 2 samples or 1."""

    def forward(m, x):
        tokens = m.a(x).flatten(2)
        return m.head(tokens + tokens)

    module = Forward(forward, a=nn.Conv2d(1, 3, 1), head=nn.Linear(4, 2))
    module.a.weight.data.fill_(1), module.a.bias.data.zero_()
    own = calibrator(module, torch.linspace(0, 1, 24).reshape(6, 1, 2, 2))

    low, high = spans(encoded(own, activations=INTEGER | {"calibration": calibration}))[-1]

    assert low == 0 and 1.9 < high <= 3.01


@pytest.mark.parametrize("distinct", [1, 3])
def test_a_sample_does_not_vouch_for_factors_that_were_fitted_to_it(distinct):
    module = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
    own = calibrator(module, torch.randn(distinct, 64).repeat(8, 1))

    assert not encoded(own, activations=INTEGER).equalizations


@pytest.mark.parametrize("end", [nn.Identity(), Apply(torch.round)])
def test_features_of_very_different_sizes_keep_the_first_layer_float(end):
    """In int8, the weights of the large feature are all 0, as are the other features."""
    module = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), end)
    module[0].weight.data[:, 0] /= 2e5
    samples = 8 * torch.randn(32, 64)
    samples[:, 0] *= 1e6

    assert [op.covers[0] for op in calibrator(module, samples).plan(Recipe()).weights] == ["2"]


def test_a_tensor_whose_gradient_is_no_number_is_not_rounded():
    samples, layers = torch.randn(8, 256), (nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    plain, lost = (
        calibrator(nn.Sequential(*layers, Apply(end)), samples)
        for end in (torch.neg, lambda y: y + (0 * y).sqrt())
    )

    assert integer_layers(plain) == ["0", "2"]
    assert integer_layers(lost) == []


def test_an_algorithm_from_outside_gets_the_tensors_that_it_measured():
    module, samples = uneven_convs(lambda m, y: nn.functional.silu(y)), torch.randn(16, 4, 4, 4)
    own, sigmas = calibrator(module, samples), ["tests.quantize.own_algorithm.sigma_ranges"]

    assert encoded(own, activations=INTEGER).equalizations
    assert not own.calibrate(Recipe(activations=INTEGER, algorithms=sigmas)).provenance.rescalings


def test_integers_are_chosen_where_they_save_time():
    samples = torch.randn(8, 64, 6, 6)
    dense, depthwise = (
        calibrator(nn.Sequential(*(nn.Conv2d(64, 64, 3, groups=n) for _ in "ab")), samples)
        for n in (1, 64)
    )

    assert integer_layers(dense) == ["0", "1"]
    assert integer_layers(depthwise) == []
    assert integer_layers(depthwise, **INTEGER) == ["0", "1"]


def test_a_layer_whose_input_cannot_be_rounded_computes_on_floats():
    """Its output is the difference of two inputs, which is a thousandth of their size."""
    weight = torch.cat([torch.eye(256), -torch.eye(256)], 1)
    module = nn.Sequential(linear(*weight.tolist()), nn.Tanh(), nn.Linear(256, 512))
    module[0].weight.data *= 100
    samples = torch.randn(32, 8, 256).repeat(1, 1, 2) + 1e-3 * torch.randn(32, 8, 512)

    own = calibrator(module, samples)

    assert integer_layers(own) == ["2"]
    assert [op.covers[0] for op in own.plan(Recipe()).weights] == ["0", "2"]


def test_a_model_does_not_depend_on_the_order_of_its_samples():
    module, samples = uneven_block(), torch.randn(24, 4, 6, 6)

    one, other = (
        calibrator(module, own, batch_size=size).calibrate(Recipe(activations=INTEGER))
        for own, size in ((samples, 8), (samples.flip(0), 24))
    )

    assert one.provenance.quantization_id == other.provenance.quantization_id


def test_an_embedding_is_stored_in_int8_with_a_scale_for_each_row():
    module = nn.Sequential(nn.Embedding(64, 2), nn.Linear(2, 2))
    module[0].weight.data = torch.arange(1.0, 65)[:, None] * torch.tensor([1.0, -0.25])

    model = calibrator(module, torch.randint(64, (16, 5)), "onnx").calibrate(Recipe())

    stored = [numpy_helper.to_array(it) for it in model.proto.graph.initializer]
    (table,) = (it for it in stored if it.shape == (64, 2))
    (scales,) = (it for it in stored if it.shape == (64, 1))
    assert table.dtype == np.int8 and table.tolist() == [[127, -32]] * 64
    assert scales.ravel() == pytest.approx(np.arange(1, 65) / 127)
