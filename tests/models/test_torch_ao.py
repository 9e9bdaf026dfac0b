"""Models from torch.ao.quantization, eager and FX, against their float source."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy
from torch import nn
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

import pipeline
from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Tap
from pipeline.quantize.fusion import fuse
from tests import networks, torch_forms
from tests.helpers import alarms, findings, row, rows, sqnr_db
from tests.random_networks import Swish
from tests.torch_forms import Stubbed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGES = networks.images(32)
GROUPS = Stubbed.GROUPS
FORMS = {
    "fused": lambda m: legacy.fuse_modules(m, list(GROUPS)),
    "prepared": lambda m: torch_forms.prepared(m, GROUPS, IMAGES),
    "qat": lambda m: torch_forms.qat(m, GROUPS, IMAGES),
    "converted": lambda m: torch_forms.converted(m, GROUPS, IMAGES),
    "fused_fx": torch_forms.fused_fx,
    "prepared_fx": lambda m: torch_forms.prepared_fx(m, IMAGES),
    "qat_fx": lambda m: torch_forms.qat_fx(m, IMAGES),
    "converted_fx": lambda m: copy.deepcopy(torch_forms.converted_fx(m, IMAGES)),
    "reference_fx": lambda m: quantize_fx.convert_to_reference_fx(
        torch_forms.prepared_fx(m, IMAGES)
    ),
}


@pytest.fixture(scope="module")
def source():
    return networks.build(Stubbed)


def worst(table, column):
    return min((item[column] for item in table if item[column] is not None), default=1000)


def compared(reference, candidate, data=IMAGES):
    """Both comparisons, which must pair everything and raise no alarm."""
    layers = pipeline.featuremap_similarity([reference, candidate], data)
    weights = pipeline.compare_weights([reference, candidate], data)
    assert layers.tables["unmatched"] == weights.tables["unmatched"] == []
    assert alarms(layers) == alarms(weights) == []
    return layers, weights


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_pairs_with_its_source(source, form):
    model = FORMS[form](source)

    layers, weights = compared(source, model)

    covers = [item["covers"] for item in layers.tables["layers"]]
    assert all(group in covers for group in (*GROUPS, ["pool"], ["fc"]))
    assert row(layers, "layers", layer="block:relu")["covers"][-1] == "block:relu"
    is_float = form.startswith(("fused", "prepared"))
    assert worst(layers.tables["layers"], "sqnr_db") > (80 if is_float else 25)
    assert worst(weights.tables["weights"], "sqnr_db") > (80 if is_float else 40)
    assert len(weights.tables["weights"]) == 6
    if not is_float:
        with torch.no_grad():
            frozen = copy.deepcopy(model).apply(legacy.disable_observer)
            expected = sqnr_db(source(IMAGES), frozen(IMAGES))
        assert row(layers, "layers", layer="fc")["sqnr_db"] == pytest.approx(expected, abs=0.01)
        assert row(layers, "layers", layer="fc")["scale"] == row(layers, "outputs")["scale"] > 0
        assert 0.3 < row(weights, "weights", name="block.conv2.weight")["max_steps"] < 0.51
    both = {"float": source, "other": model}
    assert (
        alarms(pipeline.evaluate(both, IMAGES)) == alarms(pipeline.check_shared(both, IMAGES)) == []
    )
    fusion = pipeline.check_fused(both, IMAGES, verify=False)
    assert row(fusion, "patterns", model="other", layers=GROUPS[0])["fused"]
    assert alarms(fusion) == []


def test_a_source_with_stubs_keeps_its_names_beside_our_own_fused_graph(source):
    fused = fuse(pipeline.load_model(source), pipeline.load_data(IMAGES))

    layers, weights = compared(source, fused)

    assert worst(layers.tables["layers"] + weights.tables["weights"], "sqnr_db") > 80


def test_a_fused_module_is_seen_to_be_fused_without_its_source(source):
    result = pipeline.check_fused(FORMS["converted"](source), IMAGES)

    first = row(result, "patterns", layers=["block.conv1"])
    assert (first["pattern"], first["fused"]) == ("conv+relu", True)


def test_layers_converted_without_fusing_are_blamed_on_the_quantizer_between_them(source):
    result = pipeline.check_fused(torch_forms.converted(source, (), IMAGES), IMAGES)

    assert [item.layer for item in alarms(result)] == ["block.conv1", "block.conv2"]


def test_a_float_functional_pairs_with_a_plain_plus_and_a_shared_relu(source):
    plain = networks.Forward(
        lambda m, x: m.fc(m.pool(m.block(x)).flatten(1)),
        block=networks.SharedRelu(),
        pool=nn.MaxPool2d(2),
        fc=nn.Linear(64, 5),
    )
    plain.load_state_dict(source.state_dict())

    layers, _ = compared(plain.eval(), FORMS["converted"](source))

    assert [(r["call"], r["covers"]) for r in rows(layers, "layers", layer="block.relu")] == [
        (0, ["block.conv1", "block.bn1", "block.relu"]),
        (1, ["block:add", "block.relu"]),
    ]


def test_a_wrapper_is_left_out_of_the_names_unless_the_source_has_it_too():
    module = networks.settled(nn.Sequential(networks.conv(), nn.ReLU(), networks.conv()))
    wrapped = legacy.QuantWrapper(module)
    converted = torch_forms.converted(wrapped, [["module.0", "module.1"]], IMAGES)

    bare, alike = (
        pipeline.featuremap_similarity([m, converted], IMAGES) for m in (module, wrapped)
    )

    assert [item["covers"] for item in bare.tables["layers"]] == [["0", "1"], ["2"]]
    assert len(compared(module, converted)[1].tables["weights"]) == 4
    assert [r["layer"] for r in alike.tables["layers"]] == [
        "quant",
        "module.1",
        "module.2",
        "dequant",
    ]


def test_a_wrapper_around_one_layer_has_no_unused_parts():
    layer, data = nn.Linear(4, 2), torch.randn(8, 4)
    converted = torch_forms.converted(legacy.QuantWrapper(layer), (), data)

    layers, _ = compared(layer, converted, data)

    assert [item["layer"] for item in layers.tables["layers"]] == [":linear"]
    assert pipeline.check_shared([layer, converted], data).findings == []


def test_an_identity_inside_a_fused_group_raises_no_alarm():
    module = nn.Sequential(networks.conv(), nn.BatchNorm2d(4), nn.Identity(), nn.ReLU())

    layers, _ = compared(networks.settled(module), legacy.fuse_modules(module, ["0", "1", "3"]))

    assert [item["covers"] for item in layers.tables["layers"]] == [["0", "1", "3"]]


def test_a_relu_fused_out_of_a_larger_layer_is_listed_and_not_compared():
    doubled = networks.Apply(lambda x: F.relu(x) * 2)
    module = nn.Sequential(networks.conv(), doubled, networks.conv()).eval()

    result = pipeline.featuremap_similarity([module, torch_forms.fused_fx(module)], IMAGES)

    assert "0" in [item["layer"] for item in result.tables["unmatched"]]
    assert [item["layer"] for item in result.tables["layers"]] == ["1", "2"]
    assert alarms(result) == []


def test_ops_that_converting_rebuilds_keep_their_modules():
    def block():
        parts = {"conv": networks.conv(), "gate": Swish()}
        return networks.Forward(lambda m, x: F.relu(m.gate(m.conv(x * 2)) + x) + x, **parts)

    module = nn.Sequential(block(), block()).eval()
    converted = pipeline.load_model(torch_forms.converted_fx(module, IMAGES))

    alone = converted.layer_graph(Batch((IMAGES,)))
    layers, _ = compared(module, converted)

    names = [f"{n}{x}" for n in "01" for x in (":mul", ".conv", ".gate", ":add", ":relu", ":add#1")]
    assert [member.layer for member in alone.members()][1:] == names
    assert [name for item in layers.tables["layers"] for name in item["covers"]] == names


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2


def test_a_module_of_which_converting_leaves_no_trace_is_not_taken_for_its_neighbour():
    module = nn.Sequential(networks.conv(), Doubling(), Swish(), Doubling(), networks.conv()).eval()

    result = pipeline.featuremap_similarity(
        [module, torch_forms.converted_fx(module, IMAGES)], IMAGES
    )

    assert [item["layer"] for item in result.tables["layers"]] == ["0", "2", "4"]
    assert [item["layer"] for item in result.tables["unmatched"]] == ["1", "3", ":mul", ":mul#1"]
    assert alarms(result) == []


def test_a_part_converted_by_fx_pairs_inside_an_eager_model():
    module = nn.Sequential(networks.build(), nn.Linear(5, 5)).eval()
    partly = nn.Sequential(torch_forms.converted_fx(module[0], IMAGES), module[1])

    layers, _ = compared(module, partly)

    assert row(layers, "layers", layer="0.3.relu", call=1)["covers"] == ["0.3:add", "0.3.relu"]


def test_weights_that_fx_packs_for_a_functional_layer_get_their_names_back():
    kernel, bias = nn.Parameter(torch.randn(5, 256) / 16), nn.Parameter(torch.randn(5))
    layer = networks.Forward(lambda m, x: F.linear(x, m.kernel, m.shift), kernel=kernel, shift=bias)
    module = nn.Sequential(nn.Flatten(), layer).eval()
    converted = torch_forms.converted_fx(module, IMAGES)

    _, weights = compared(module, converted)

    assert [item["name"] for item in weights.tables["weights"]] == ["1.kernel", "1.shift"]
    assert pipeline.load_model(converted).parameter_count() == 5 * 257


def test_a_wrong_scale_is_found_at_its_layer(source):
    converted = FORMS["converted"](source)
    converted.block.conv2.scale /= 8

    result = pipeline.featuremap_similarity([source, converted], IMAGES)

    assert [item.layer for item in findings(result, "divergence")][:1] == ["block.bn2"]
    assert row(result, "layers", layer="block.relu")["local_sqnr_db"] > 30


def test_after_qat_a_layers_own_error_is_rounding_and_not_training(source):
    moved = copy.deepcopy(source)
    moved.block.conv2.weight.data *= -1
    tuned = torch_forms.qat(moved, GROUPS, IMAGES)
    models = {"float": source, "qat": tuned, "int8": legacy.convert(tuned)}

    result = pipeline.featuremap_similarity(models, IMAGES)

    for name in ("qat", "int8"):
        layer = row(result, "layers", model=name, layer="block.bn2")
        assert layer["sqnr_db"] < 5 < 30 < layer["local_sqnr_db"]
    assert [item.model for item in findings(result, "weights_moved")] == ["qat", "int8"]
    assert alarms(result) == []


def test_a_dynamic_linears_packed_weight_is_compared_and_counted():
    module = nn.Sequential(nn.Linear(4, 2))
    module[0].weight.data = torch.tensor([[127.5, 10.25, 0, 0], [0, 0, -3.5, 1]]) / 100
    dynamic = legacy.quantize_dynamic(module)
    data = torch.randn(8, 4)

    weight = row(pipeline.compare_weights([module, dynamic], data), "weights", name="0.weight")
    scores = pipeline.evaluate([module, dynamic], data).tables["scores"]

    assert list(dynamic.parameters()) == []
    assert weight["scale"] == pytest.approx(0.01)  # 1.275 over 127.5 steps
    assert weight["max_abs_error"] == pytest.approx(0.005, rel=1e-3)
    assert [item["parameters"] for item in scores] == [10, 10]
    # 8 int8 weights, a scale and a zero point of 4 bytes each, and 2 float32 biases.
    assert [item["size_bytes"] for item in scores] == [40, 8 + 8 + 8]
    assert scores[1]["precision"] == "quantized"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 16), nn.LSTM(16, 8, batch_first=True)
        self.gru = nn.GRU(8, 8, 2, batch_first=True, bidirectional=True)
        self.cell = nn.GRUCell(16, 8)

    def forward(self, ids):
        return self.cell(self.gru(self.lstm(self.words(ids))[0])[0][:, -1])


@pytest.mark.parametrize("half", [False, True])
def test_dynamic_recurrent_layers_and_embeddings(half):
    module, ids = networks.build(Recurrent), torch.randint(50, (8, 5))
    qconfig = legacy.float16_dynamic_qconfig if half else legacy.default_dynamic_qconfig
    chosen = {"lstm": qconfig, "gru": qconfig, "words": legacy.float_qparams_weight_only_qconfig}
    dynamic = legacy.quantize_dynamic(module, chosen | {"cell": legacy.default_dynamic_qconfig})

    layers, weights = compared(module, dynamic, ids)
    before, after = pipeline.evaluate([module, dynamic], ids).tables["scores"]

    assert [item["output"] for item in rows(layers, "layers", layer="lstm")] == ["0", "1.0", "1.1"]
    assert {item["name"] for item in weights.tables["weights"]} == dict(
        module.named_parameters()
    ).keys()
    own = module.gru.weight_hh_l1_reverse.detach()
    step = own.abs().max() / 127.5
    rounded = own.half() if half else (own / step).round().clamp(-128, 127) * step
    found = row(weights, "weights", name="gru.weight_hh_l1_reverse")["sqnr_db"]
    assert found == pytest.approx(sqnr_db(own, rounded), abs=0.1)
    assert after["parameters"] == before["parameters"]
    assert 0.25 < after["size_bytes"] / before["size_bytes"] < (0.55 if half else 0.4)


def test_attention_and_an_lstm_that_static_quantization_rebuilds():
    def forward(m, x):
        x = m.quant(x.reshape(-1, 16, 16)[:4, :4])
        return m.dequant(m.lstm(m.attention(x, x, x)[0])[0])

    parts = {"attention": nn.MultiheadAttention(16, 2), "lstm": nn.LSTM(16, 8)}
    module = networks.Forward(
        forward, quant=legacy.QuantStub(), dequant=legacy.DeQuantStub(), **parts
    )
    prepared = copy.deepcopy(module.eval())
    prepared.qconfig = legacy.default_qconfig
    prepared = legacy.prepare(prepared)
    prepared(IMAGES)

    _, unrounded = compared(module, prepared)
    _, rounded = compared(module, legacy.convert(prepared))

    assert {item["state"] for item in unrounded.tables["weights"]} == {"identical"}
    assert len(rounded.tables["weights"]) == len(list(module.parameters()))
    assert 40 < row(rounded, "weights", name="attention.in_proj_weight")["sqnr_db"] < 55


def unit_conv():
    layer = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.constant_(layer.weight, 2)
    return layer


def with_a_branch():
    parts = {"quant": legacy.QuantStub(), "used": unit_conv(), "idle": unit_conv()}
    return networks.Forward(lambda m, x: m.used(m.quant(x)).dequantize(), **parts)


RAMP = torch.linspace(0, 1.27, 128).reshape(-1, 1, 1, 1)


@pytest.mark.parametrize("make", [torch_forms.prepared, torch_forms.qat, torch_forms.converted])
def test_quantizers_tell_the_calibrated_from_the_idle_and_the_empty(make):
    batch = Batch((RAMP,))

    calibrated = pipeline.load_model(make(with_a_branch(), data=RAMP)).quantizers(batch)
    empty = pipeline.load_model(make(with_a_branch())).quantizers(batch)

    activations = [q for q in calibrated if q.part == "outputs"]
    assert [(q.layer, q.call, q.calibrated) for q in activations] == [
        ("quant", 0, True),
        ("used", 0, True),
        ("idle", None, False),
    ]
    # [0, 1.27] and [0, 2.54] over the 127 steps that x86 uses.
    assert [float(q.scale) for q in activations[:2]] == pytest.approx([0.01, 0.02], rel=0.01)
    assert [q.tap for q in activations] == [Tap("<input 0>", 0, ""), Tap("used", 0, ""), None]
    assert [q.calibrated for q in empty if q.part == "outputs"] == [False] * 3
    assert all(q.calibrated and q.dtype == "int8" for q in empty if q.part == "weights")


@pytest.mark.parametrize("make", [torch_forms.qat, torch_forms.converted])
def test_values_are_seen_before_a_quantizer_and_tapped_after_it(make):
    model = pipeline.load_model(make(with_a_branch(), data=RAMP))
    batch, tap = Batch((torch.tensor([0.504, 100.0]).reshape(2, 1, 1, 1),)), Tap("<input 0>", 0, "")

    name = model.quantizers(batch)[0].name
    (before,) = model.before_rounding(batch)[name]
    after = model.trace(batch, [tap]).layers[tap]

    assert before.flatten().tolist() == pytest.approx([0.504, 100])
    # The kernel clamps at 255, whatever range the observer was told to use.
    top = 2.55 if make is torch_forms.converted else 1.27
    assert after.flatten().tolist() == pytest.approx([0.5, top], rel=0.01)
    assert model.layer_graph(batch).steps["used", 0].reads == [tap]


def test_one_float_functional_for_two_sums_is_shared():
    skip = torch_forms.FloatFunctional()
    module = networks.Forward(lambda m, x: m.skip.add(m.skip.add(x, x), x), skip=skip)

    result = pipeline.check_shared(torch_forms.prepared(module), IMAGES)

    assert [(item["layer"], item["calls"]) for item in result.tables["calls"]] == [("skip", 2)]


def test_converted_models_are_timed_in_this_process_and_labelled(source):
    models = {
        "float": source,
        **{form: FORMS[form](source) for form in ("converted", "converted_fx")},
    }

    result = pipeline.latency(models, IMAGES, runs=2, warmup=0)

    assert [(r["model"], r["isolated"], r["simulated"]) for r in result.tables["timings"]] == [
        (name, False, False) for name in models
    ]
    assert [item.model for item in findings(result, "timed_in_process")] == list(models)


@pytest.mark.parametrize("spread", [False, True], ids=["around", "among"])
def test_stubs_in_a_sequential_do_not_shift_the_numbers_of_its_layers(spread):
    module = nn.Sequential(networks.conv(), nn.ReLU(), networks.conv(), networks.conv()).eval()
    inner = list(module) if spread else [module]
    stubbed = nn.Sequential(legacy.QuantStub(), *inner, legacy.DeQuantStub())
    models = [module, torch_forms.converted(stubbed, data=IMAGES)]

    result = pipeline.featuremap_similarity(models, IMAGES)
    weights = pipeline.compare_weights(models, IMAGES)

    assert [item["layer"] for item in result.tables["layers"]] == ["0", "1", "2", "3"]
    assert worst(result.tables["layers"], "sqnr_db") > 20 and not alarms(result)
    assert len(weights.tables["weights"]) == 6 and not weights.tables["unmatched"]
