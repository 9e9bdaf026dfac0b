import pytest
import torch
from torch import nn

import pipeline
from pipeline import configs, deploy_device
from pipeline.analysis.placement.facts import FACTS
from pipeline.analysis.placement.ops import Op, Operand
from pipeline.analysis.placement.target import Target
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.recipe import Recipe
from tests import networks
from tests.helpers import findings, row
from tests.networks import Apply, Forward, conv

BAYES, BERNOULLI = (
    configs.parse(Target, configs.read_entry("target", name), name)
    for name in ("bpu_bayes", "bpu_bernoulli2")
)


def placement(result):
    return [
        (item["layer"], item["device"], item["partition"]) for item in result.tables["placement"]
    ]


@pytest.mark.parametrize("quantized", [False, True])
def test_erf_cuts_the_graph_in_two(quantized, calibration):
    model = pipeline.load_model(nn.Sequential(conv(), Apply(torch.erf), conv()))
    model = calibrate(model, calibration, Recipe()) if quantized else model

    result = deploy_device({"net": model}, calibration, target="bpu_bayes")

    assert placement(result) == [
        ("0", "accelerator", 0),
        ("1", "cpu", None),
        ("2", "accelerator", 1),
    ]
    assert row(result, "placement", layer="1")["op"] == "Erf"
    assert [finding.layer for finding in findings(result, "cpu_fallback")] == ["1"]
    assert (result.summary["partitions"], result.summary["estimate"]) == ({"net": 2}, True)


def test_a_9x9_conv_fits_bayes_and_not_bernoulli2(calibration):
    module = nn.Sequential(conv(kernel=9), nn.ReLU())

    bayes, bernoulli = (
        row(deploy_device(module, calibration, target=name), "placement")
        for name in ("bpu_bayes", "bpu_bernoulli2")
    )

    assert (bayes["device"], bayes["reason"]) == ("accelerator", None)
    assert (bernoulli["device"], bernoulli["covers"]) == ("cpu", ["0", "1"])
    assert bernoulli["reason"] == "Conv: kernel size is 9, over the limit of 7"


@pytest.mark.parametrize("form", ["float", "calib", "onnx"])
def test_a_plain_residual_network_is_one_partition_in_every_form(form, forms, held_out):
    result = deploy_device(getattr(forms, form), held_out)

    assert {item[1:] for item in placement(result)} == {("accelerator", 0)}
    assert [item["op"] for item in result.tables["placement"]] == [
        "Conv", "Conv", "Conv", "Add", "MaxPool", "Reshape", "Gemm",
    ]  # fmt: skip


def test_a_hybrid_models_float_layers_go_to_the_cpu(forms, calibration):
    recipe = Recipe.model_validate(
        {"overrides": [{"match": "3.conv1", "activations": {"bits": "float"}}]}
    )

    result = deploy_device(calibrate(forms.fused, calibration, recipe), calibration)

    off = row(result, "placement", device="cpu")
    assert (off["covers"][0], off["op"]) == ("3.conv1", "Conv")
    assert "float" in off["reason"]
    assert result.summary["partitions"] == {"model0": 2}


def test_a_cpu_op_before_the_first_conv_costs_no_partition(calibration):
    module = Forward(lambda m, x: m.a(x) + m.b(x.erf()), a=conv(), b=conv())

    assert deploy_device(module, calibration).summary["partitions"] == {"model0": 1}


def test_the_users_own_rules_and_an_operator_that_they_lack(calibration):
    target = {"name": "tiny", "accelerator": {"Conv": [{"fact": "stride", "max": 1}]}}
    module = nn.Sequential(conv(), conv(stride=2), nn.Tanh())

    result = deploy_device(module, calibration, target=target)

    assert [item[1] for item in placement(result)] == ["accelerator", "cpu", "unsupported"]
    assert findings(result, "unsupported_op")[0].severity == "error"


def op(kind, *inputs, out=None, **attributes):
    """Shapes are tuples for features, and lists for constants."""
    operands = [Operand(tuple(shape), is_constant=isinstance(shape, list)) for shape in inputs]
    outputs = out if isinstance(out, list) else [out or inputs[0]]
    return Op(kind, operands, [Operand(shape) for shape in outputs], attributes)


MAP, TOKENS = (1, 8, 16, 16), (1, 16, 32)
YES, CPU, NO = "accelerator", "cpu", "unsupported"

# Each line restates one limit of the vendor's table: (operator, on Bayes, on Bernoulli2).
PUBLISHED = [
    (op("Conv", MAP, [8, 8, 7, 7]), YES, YES),
    (op("Conv", MAP, [8, 8, 31, 31]), YES, CPU),
    (op("Conv", MAP, [8, 8, 33, 1]), CPU, CPU),
    (op("Conv", (1, 4096, 4, 4), [4096, 4096, 3, 3]), YES, CPU),
    (op("Conv", MAP, [8, 8, 3, 3], dilations=[2, 2]), YES, YES),
    (op("Conv", MAP, [8, 8, 3, 3], dilations=[3, 3]), CPU, CPU),
    (op("Conv", MAP, [8, 8, 3, 3], dilations=[4, 2]), YES, CPU),
    (op("Conv", MAP, [8, 8, 3, 3], dilations=[2, 2], strides=[2, 2]), CPU, YES),
    (op("Conv", (129, 8, 4, 4), [8, 8, 1, 1]), YES, CPU),
    (op("Conv", (1, 8, 4, 4, 4), [8, 8, 3, 3, 3]), YES, NO),
    (op("Conv", (1, 8, 4, 4, 4), [8, 4, 3, 3, 3], group=2), CPU, NO),
    (op("ConvTranspose", MAP, [8, 8, 4, 4], strides=[2, 2], pads=[1] * 4), YES, YES),
    (op("ConvTranspose", MAP, [8, 8, 3, 3], strides=[3, 3]), YES, CPU),
    (op("ConvTranspose", MAP, [8, 8, 3, 3]), CPU, CPU),
    (op("Gemm", (1, 16384), [10, 16384], out=(1, 10)), CPU, YES),
    (op("MatMul", (1, 2, 8, 8), (1, 2, 8, 8)), YES, CPU),
    (op("MatMul", TOKENS, [32, 32]), CPU, YES),
    (op("PRelu", MAP, [8, 1, 1]), CPU, YES),
    (op("Sigmoid", MAP), YES, YES),
    (op("Sigmoid", (1, 1, 90, 90)), YES, CPU),  # 8,100 values, but 34,560 once aligned
    (op("Tanh", (1, 1, 90, 90)), YES, YES),
    (op("Sub", MAP, MAP), YES, CPU),
    (op("Add", MAP, (1, 8, 1, 1)), YES, YES),
    (op("Add", MAP, (1, 1, 16, 16)), YES, CPU),
    (op("Add", (2, 8, 4, 4), (1, 8, 4, 4)), CPU, CPU),
    (op("Div", MAP, []), CPU, CPU),
    (op("Pow", MAP, []), YES, YES),
    (op("Pow", MAP, MAP), CPU, CPU),
    (op("Concat", MAP, MAP, out=(2, 8, 16, 16), axis=0), CPU, YES),
    (op("Split", MAP, out=[(1, 3, 16, 16), (1, 5, 16, 16)], axis=1), CPU, CPU),
    (op("AveragePool", MAP, kernel_shape=[8, 8]), YES, CPU),
    (op("MaxPool", MAP, kernel_shape=[2, 2], dilations=[2, 2]), CPU, CPU),
    (op("GlobalAveragePool", (1, 8, 100, 100)), YES, CPU),
    (op("GlobalMaxPool", (1, 8, 300, 300)), CPU, YES),
    (op("ReduceMean", MAP, axes=[-1, -2]), YES, YES),
    (op("ReduceMean", MAP, axes=[1]), YES, CPU),
    (op("Resize", MAP, out=(1, 8, 32, 32)), YES, YES),
    (op("Resize", MAP, out=(1, 8, 48, 48)), CPU, CPU),
    (op("Resize", MAP, out=(1, 8, 48, 48), mode="linear"), YES, YES),
    (op("Pad", MAP, out=(1, 9, 16, 16)), YES, CPU),
    (op("Expand", (1, 8, 1, 1), out=MAP), CPU, CPU),
    (op("DepthToSpace", MAP, blocksize=4), CPU, CPU),
    (op("Gather", MAP, (3,)), CPU, CPU),
    (op("Reshape", MAP, out=(1, 2048)), YES, CPU),
    (op("Softmax", MAP), CPU, CPU),
    (op("ArgMax", (1, 65, 4, 4), axis=1), CPU, CPU),
    (op("LSTM", (5, 2, 8)), CPU, CPU),
    (op("HardSwish", MAP), YES, CPU),
    (op("Gelu", MAP), CPU, CPU),
    (op("LayerNormalization", TOKENS, [32]), YES, CPU),
    (op("Einsum", MAP, MAP), NO, NO),
]


@pytest.mark.parametrize(("operator", "on_bayes", "on_bernoulli"), PUBLISHED)
def test_the_published_limits(operator, on_bayes, on_bernoulli):
    assert (BAYES.judge(operator).device, BERNOULLI.judge(operator).device) == (
        on_bayes,
        on_bernoulli,
    )


def test_a_shape_that_is_not_known_is_its_own_reason():
    verdict = BAYES.judge(Op("Relu", [Operand(None)], [Operand(None)]))

    assert verdict == ("cpu", "Relu: a shape is only known at run time")


def test_every_fact_has_a_label_and_a_rule_that_uses_it():
    rules = [
        r for t in (BAYES, BERNOULLI) for own in (t.limits, *t.accelerator.values()) for r in own
    ]

    assert {name for rule in rules for name in (rule.fact, *rule.when)} == set(FACTS)
    assert all(fact.__doc__ for fact in FACTS.values())


def test_a_misspelt_fact_is_refused():
    target = {"name": "mine", "accelerator": {"Conv": [{"fact": "kernal", "max": 3}]}}

    with pytest.raises(pipeline.InputError, match="Did you mean 'kernel'"):
        deploy_device(conv(), networks.images(), target=target)


def test_a_bare_squeeze_keeps_the_batch_axis_at_batch_size_1(calibration):
    result = deploy_device(networks.build(networks.squeezed), calibration)

    assert row(result, "placement", layer="fc")["device"] == "accelerator"
