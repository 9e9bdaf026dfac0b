"""Models that differ from the float one only in their weights, held against plain torch."""

import copy
import math

import onnx
import pytest
import torch
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.loading import as_data
from pipeline.quantize.decoder_export import export_decoder
from tests import language_models

TOKENS = language_models.tokens(samples=6, length=64)
DOWN, VALUES = "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.v_proj"


def exported(module):
    model = pipeline.load_model(module)
    return export_decoder(model, as_data(TOKENS, model))


@pytest.fixture(scope="module")
def llama():
    return language_models.llama(tie_word_embeddings=False)


@pytest.fixture(scope="module")
def file(llama):
    return exported(llama)


def matrices(module):
    found = ((name, getattr(it, "weight", None)) for name, it in module.named_modules())
    return {name: it for name, it in found if it is not None and it.ndim == 2}


@torch.no_grad()
def rounded(module, levels=31, only=None, **other_levels):
    module = copy.deepcopy(module)
    for name, weight in matrices(module).items():
        if only in (None, name):
            step = weight.abs().max() / other_levels.get(name, levels)
            weight.copy_((weight / step).round() * step)
    return module


@torch.no_grad()
def kl(module, other):
    one, two = (it(**TOKENS).logits.double().log_softmax(-1) for it in (module, other))
    return float((one.exp() * (one - two)).sum(-1).mean())


def rank(*models, **options):
    result = pipeline.sensitivity(list(models), TOKENS, **options)
    return result, {row["layer"]: row for row in result.tables["layers"]}


def alarms(result):
    return [(it.code, it.layer) for it in result.findings if it.severity != "info"]


def test_predictions_and_measurements_match_one_layer_at_a_time(llama, file):
    candidate = rounded(llama)

    result, rows = rank(file, candidate, top=3)

    alone = {name: kl(llama, rounded(llama, only=name)) for name in matrices(llama)}
    assert {name: row["predicted_kl"] for name, row in rows.items()} == pytest.approx(alone, 0.4)
    measured = {name: row["kl"] for name, row in rows.items() if row["exact"]}
    assert len(measured) == 3
    assert measured == pytest.approx({name: alone[name] for name in measured}, rel=0.01)
    summary = result.summary["models"]["model1"]
    assert summary["kl"] == pytest.approx(kl(llama, candidate), rel=0.01)
    assert summary["predicted_kl"] == pytest.approx(summary["kl"], rel=0.2)
    assert {it.layer for it in result.measurements if not it.estimated} == set(measured)
    assert alarms(result) == []


def test_a_coarse_layer_is_blamed_and_gets_eight_bits(llama, file):
    result, _ = rank(file, rounded(llama, **{VALUES: 2}), max_samples=2)

    assert alarms(result) == [("sensitive_layer", VALUES)]
    assert result.tables["advice"][0]["override"] == {"match": VALUES, "weights": {"bits": 8}}
    assert result.summary["models"]["model1"]["layer_samples"] == 2


def test_a_square_conv1d_is_paired_the_right_way_round():
    gpt2, name = language_models.gpt2(n_layer=1), "transformer.h.0.attn.c_proj"
    candidate = rounded(gpt2, only=name)

    _, rows = rank(gpt2, candidate, top=1)

    assert rows.pop(name)["kl"] == pytest.approx(kl(gpt2, candidate), rel=0.01)
    assert {(row["state"], row["predicted_kl"]) for row in rows.values()} == {("identical", 0)}


def test_wrong_scales_in_onnxruntimes_file(file, tmp_path):
    quantizer = MatMulNBitsQuantizer(onnx.load(file.save(tmp_path)), 8, 32, is_symmetric=True)
    quantizer.process()
    proto = quantizer.model.model
    scales = next(it for it in proto.graph.initializer if DOWN in it.name and "scale" in it.name)
    scales.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scales) * 2, scales.name)
    )

    result, rows = rank(file, proto, max_samples=2, top=2)

    assert alarms(result) == [("sensitive_layer", DOWN)]
    assert (rows[DOWN]["bits"], result.tables["advice"][0]["cause"]) == (8, "wrong_weights")
    assert rows["model.embed_tokens"]["state"] == "identical"


@pytest.mark.slow
def test_our_own_tied_head_and_embedding_are_both_ranked():
    file = exported(language_models.llama(num_hidden_layers=1))
    small = pipeline.quantize(file, language_models.tokens(seed=1), recipe="int4").model

    result, rows = rank(file, small, top=1)

    assert {row["bits"] for row in rows.values()} == {4}
    assert min(rows[name]["predicted_kl"] for name in ("lm_head", "model.embed_tokens")) > 0
    summary = result.summary["models"]["model1"]
    assert summary["predicted_kl"] == pytest.approx(summary["kl"], rel=0.3)


def test_fused_and_renamed_projections_are_found_by_their_values(llama, file):
    candidate = rounded(llama)
    attention = candidate.model.layers[0].self_attn
    expected = kl(llama, rounded(llama, only=VALUES))
    attention.qkv_proj = fused = nn.Linear(64, 128, bias=False)
    parts = [attention._modules.pop(f"{it}_proj").weight for it in "qkv"]
    fused.weight.data = torch.cat(parts)
    for letter, part in zip("qkv", (slice(64), slice(64, 96), slice(96, 128)), strict=True):
        setattr(attention, f"{letter}_proj", lambda x, part=part: fused(x)[..., part])

    _, rows = rank(file, candidate, top=1)

    assert rows[VALUES]["predicted_kl"] == pytest.approx(expected, rel=0.4)
    assert all(row["state"] == "ok" for row in rows.values())


def test_a_layer_that_cannot_be_paired_is_null_and_its_error_unexplained(llama, file):
    candidate = rounded(llama)
    candidate.model.layers[1].mlp.down_proj = nn.Sequential(nn.Linear(96, 8), nn.Linear(8, 64))

    result, rows = rank(file, candidate, max_samples=2, top=1)

    assert (rows[DOWN]["predicted_kl"], rows[DOWN]["state"]) == (None, "not_measured")
    assert rows[DOWN]["reason"]
    assert alarms(result) == [("unexplained_error", None)]


@torch.no_grad()
def test_rescaled_weights_are_not_blamed(llama, file):
    candidate = copy.deepcopy(llama)
    mlp, factors = candidate.model.layers[0].mlp, torch.linspace(0.3, 3, 96)
    mlp.up_proj.weight.div_(factors[:, None])
    mlp.down_proj.weight.mul_(factors)

    result, rows = rank(file, rounded(candidate, 127), max_samples=2, top=2)

    assert alarms(result) == [("weights_moved", None)]
    assert {row["predicted_kl"] for row in rows.values()} == {None}
    assert result.tables["advice"] == []


def test_nan_weights_come_first(llama, file):
    candidate = rounded(llama)
    matrices(candidate)[DOWN].data[0, 0] = math.nan

    result, rows = rank(file, candidate, max_samples=1, top=1)

    assert (next(iter(rows)), rows[DOWN]["state"]) == (DOWN, "nonfinite")
    assert alarms(result) == [("sensitive_layer", DOWN)]


def test_the_same_weights_are_refused(llama, file):
    with pytest.raises(InputError, match="model1 is not quantized"):
        rank(file, llama)


@pytest.mark.slow
def test_torchao_tensors_in_a_model_of_another_task():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(64, 32)
    candidate, alone = copy.deepcopy(plain), copy.deepcopy(plain)
    quantize_(candidate, Int8WeightOnlyConfig())
    alone[2] = candidate[2]

    rows = {
        row["layer"]: row for row in pipeline.sensitivity([plain, candidate], x).tables["layers"]
    }

    with torch.no_grad():
        ratio = plain(x).square().sum() / (alone(x) - plain(x)).square().sum()
    assert rows["2"]["sqnr_db"] == pytest.approx(10 * math.log10(ratio), abs=0.05)
    assert rows["2"]["bits"] == 8
