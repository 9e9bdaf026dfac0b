"""Models changed by torchao's `quantize_`, half-precision copies, and Hugging Face modules."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy
import torchao.quantization as torchao
from torch import nn
from torchao.prototype.quantization import int4
from torchao.quantization.qat import QATConfig

import pipeline
from pipeline.data.batch import Batch
from tests import networks
from tests.helpers import alarms, findings, row, sqnr_db

GROUPED = torchao.PerGroup(32)
INT4 = torchao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPED)
# torchao 0.18 renamed it.
PACKED = (
    getattr(int4, "PrototypeInt4WeightOnlyConfig", None) or int4.Int4WeightOnlyOpaqueTensorConfig
)
# For a 32×64 weight: its bytes, with those of its scales and zero points; and its input's type.
CONFIGS = {
    "int8": (torchao.Int8WeightOnlyConfig(), "int8", 2048 + 32 * 5, None),
    "dynamic": (torchao.Int8DynamicActivationInt8WeightConfig(), "int8", 2048 + 32 * 5, "int8"),
    "intx": (INT4, "int4", 2048 + 64 * 5, "int8"),
    "packed": (PACKED(group_size=32), "uint4", 1024 + 64 * 8, None),
    "qat": (QATConfig(INT4, step="prepare"), "int4", 2048 * 4, "int8"),
}
# The default of torchao 0.17, whose zero points are int64, or absent.
FIRST_VERSION_BYTES = {"int8": 2048 + 32 * 12, "dynamic": 2048 + 32 * 4}


def changed(module, config):
    module = copy.deepcopy(module)
    torchao.quantize_(module, config)
    return module


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_changed_by_quantize(name):
    config, dtype, size, input_dtype = CONFIGS[name]
    size = FIRST_VERSION_BYTES[name] if dtype == "int8" and config.version == 1 else size
    module, data = nn.Sequential(nn.Linear(64, 32, bias=False), nn.ReLU()), torch.randn(16, 64)
    models = [module, changed(module, config)]
    attributes = [dict(vars(part)) for part in models[1].modules()]

    layers = pipeline.featuremap_similarity(models, data)
    weight = row(pipeline.compare_weights(models, data), "weights", name="0.weight")
    score = pipeline.evaluate(models, data).tables["scores"][1]
    quantizers = pipeline.load_model(models[1]).quantizers(Batch((data,)))

    assert [vars(part) for part in models[1].modules()] == attributes
    with torch.no_grad():
        expected = sqnr_db(module[0](data), models[1][0](data))
    assert row(layers, "layers", layer="0")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert alarms(layers) == layers.tables["unmatched"] == []
    assert 0.45 < weight["max_steps"] < 0.51
    # Rounding evenly spread values to b bits leaves 6.02 b dB.
    assert weight["sqnr_db"] == pytest.approx(6.02 * int(dtype[-1]), abs=1)
    assert (score["parameters"], score["size_bytes"]) == (2048, size)
    assert score["precision"] == ("fake_quantized" if name == "qat" else "quantized")
    inputs = [("0", "inputs", input_dtype, True)] if input_dtype else []
    found = [(q.layer, q.part, q.dtype, q.dynamic) for q in quantizers]
    assert found == [*inputs, ("0", "weights", dtype, False)]


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [(torch.float16, 55, 80), (torch.bfloat16, 38, 62)]
)
def test_a_half_precision_copy_has_a_large_but_finite_sqnr(dtype, low, high):
    module, images = networks.build(), networks.images()
    models = {"float": module, "half": copy.deepcopy(module).to(dtype)}

    layers = pipeline.featuremap_similarity(models, images)
    weights = pipeline.compare_weights(models, images)
    before, after = pipeline.evaluate(models, images).tables["scores"]

    assert all(low < item["sqnr_db"] < high for item in layers.tables["layers"])
    own = module[7].weight.detach()
    expected = sqnr_db(own, own.to(dtype).float())
    assert row(weights, "weights", name="7.weight")["sqnr_db"] == pytest.approx(expected)
    assert layers.findings == layers.tables["unmatched"] == weights.tables["unmatched"] == []
    assert after["size_bytes"] == pytest.approx(before["size_bytes"] / 2, rel=0.01)


def test_fusing_a_half_precision_model_is_no_alarm():
    module = networks.settled(nn.Sequential(networks.conv(), nn.BatchNorm2d(4))).bfloat16()

    result = pipeline.check_fused(module, networks.images())

    assert row(result, "verification")["keeps_output"] is True


def test_an_overflow_in_float16_is_named_where_it_starts():
    module = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(3)))
    for layer, weight in zip(module, (300, 300, 0.001), strict=True):
        nn.init.constant_(layer.weight, weight)
    data = torch.tensor([[0.5], [1.0]])  # 45,000 fits in float16, and 90,000 does not

    result = pipeline.featuremap_similarity([module, copy.deepcopy(module).half()], data)

    assert [item.layer for item in findings(result, "nonfinite") if item.layer] == ["1"]
    assert row(result, "layers", layer="1")["nonfinite"] == 1


def test_a_language_model_with_a_cache_in_its_output_and_tied_weights():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 50}
    module = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    models = {
        "float": module,
        "copy": copy.deepcopy(module),
        "int8": legacy.quantize_dynamic(module),
    }
    data = {"input_ids": torch.randint(50, (4, 6))}

    layers = pipeline.featuremap_similarity(models, data)
    weights = pipeline.compare_weights(models, data)
    scores = pipeline.evaluate(models, data).tables["scores"]

    assert layers.findings == layers.tables["unmatched"] == weights.tables["unmatched"] == []
    assert [item["output"] for item in layers.tables["outputs"]] == ["logits"] * 2
    assert (
        row(weights, "weights", model="int8", name="transformer.wte.weight")["state"] == "identical"
    )
    assert 30 < row(weights, "weights", model="int8", name="lm_head.weight")["sqnr_db"] < 50
    tied = module.num_parameters()
    assert [item["parameters"] for item in scores] == [tied, tied, tied + 50 * 16]
