"""Language models, in the forms that users have them in."""

import copy
import math

import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import pipeline
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.decoder_export import export_decoder
from tests import language_models
from tests.helpers import alarms, is_exact

pytestmark = pytest.mark.slow
TOKENS = language_models.tokens(2, 12)
ATTENTION = "model.layers.0.self_attn"


def exported(module):
    return export_decoder(pipeline.load_model(module), pipeline.load_data(TOKENS))


@pytest.fixture(scope="module")
def llama():
    module = language_models.llama(num_hidden_layers=1)
    return module, exported(module)


def joined(model, module, change_keys=1.0):
    """As onnxruntime-genai's builder writes it: one projection, other names, no head size."""
    proto = copy.deepcopy(model.proto)
    del proto.metadata_props[:]
    own, graph = module.get_submodule(ATTENTION), proto.graph
    parts = own.q_proj.weight, own.k_proj.weight * change_keys, own.v_proj.weight
    graph.initializer.append(numpy_helper.from_array(torch.cat(parts).T.detach().numpy(), "qkv"))
    for node in list(graph.node):
        del node.metadata_props[:]
        node.name = node.name.replace("self_attn", "attn")
        node.name = node.name.replace("/model/norm", "/model/layers.1/final_norm_layernorm")
        if "q_proj" in node.name:
            node.name, node.input[1] = node.name.replace("q_proj", "qkv_proj"), "qkv"
            node.output[0] = "joined"
        elif "k_proj" in node.name or "v_proj" in node.name:
            graph.node.remove(node)
        elif node.op_type == "GroupQueryAttention":
            node.input[:3] = "joined", "", ""
            result = helper.make_tensor_value_info(node.output[0], 1, ["batch", "tokens", 64])
    del graph.value_info[:]
    graph.value_info.append(result)
    for value in (it for it in graph.input if it.name.startswith("past")):
        value.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    return OnnxModel(proto)


def in_4_bits(model):
    tool = MatMulNBitsQuantizer(copy.deepcopy(model.proto), block_size=32, is_symmetric=True)
    tool.process()
    return OnnxModel(tool.model.model)


def test_gpt2s_export_has_the_modules_weights_and_layers():
    module = language_models.gpt2(n_layer=1)
    pair = [module, exported(module)]

    weights = pipeline.compare_weights(pair, TOKENS).tables
    layers = pipeline.featuremap_similarity(pair, TOKENS).tables["layers"]

    assert {it["name"] for it in weights["weights"]} == set(module.state_dict())
    assert not list(weights["unmatched"])
    assert all(map(is_exact, [*weights["weights"], *layers]))
    expected = {"wpe", "ln_1", "c_attn", "ln_2", "c_fc", "c_proj", "ln_f"}
    assert {it["layer"].rpartition(".")[2] for it in layers} >= expected

    rounded = pipeline.compare_weights([module, in_4_bits(pair[1])], TOKENS).tables
    assert not list(rounded["unmatched"])
    # 16 levels over about 2.2 deviations to each side: a step of 0.27, and 22 dB.
    square = next(it for it in rounded["weights"] if it["name"].endswith("attn.c_proj.weight"))
    assert square["sqnr_db"] == pytest.approx(22, abs=1.5)


@pytest.mark.parametrize("is_first", [True, False])
def test_joined_projections_pair_with_their_three_parts(llama, is_first):
    module, model = llama
    other = joined(model, module, change_keys=1.01)
    pair = [other, module] if is_first else [module, other]

    weights = pipeline.compare_weights(pair, TOKENS)
    layers = pipeline.featuremap_similarity(pair, TOKENS)

    keys_db = 20 * math.log10(101 if is_first else 100)
    assert {it["name"] for it in weights.tables["weights"]} == set(module.state_dict())
    off = {it["name"]: it["sqnr_db"] for it in weights.tables["weights"] if not is_exact(it)}
    assert off == {f"{ATTENTION}.k_proj.weight": pytest.approx(keys_db, abs=0.01)}
    own = {it["layer"]: it["local_sqnr_db"] or math.inf for it in layers.tables["layers"]}
    assert {name: db for name, db in own.items() if db < 100} == {
        f"{ATTENTION}.k_proj": pytest.approx(keys_db, abs=0.01)
    }
    assert {f"{ATTENTION}.{it}_proj" for it in "qvo"} | {"model.norm"} <= own.keys()


def test_another_tools_4_bit_file_has_no_rows_for_its_cache_its_mask_or_its_rotary_tables(llama):
    module, model = llama
    pair = [module, in_4_bits(joined(model, module))]

    rows = pipeline.featuremap_stats(pair, TOKENS).tables["layers"]

    rows = [it for it in rows if it["model"] == rows[-1]["model"]]
    assert all(it["count"] and it["dtype"] != "int64" for it in rows if it["part"] == "outputs")
    assert not any(it["reason"] == "it is empty" for it in rows)
    stored = {it["origin"] for it in rows if it["part"] == "weights"}
    assert stored == set(module.state_dict())
    assert not alarms(pipeline.featuremap_similarity(pair, TOKENS))


def test_weights_are_dequantized_only_as_they_are_read(llama, monkeypatch):
    module, model = llama
    small, made, dequantize = in_4_bits(model), [], QuantParams.dequantize
    monkeypatch.setattr(QuantParams, "dequantize", lambda *a: made.append(1) or dequantize(*a))

    assert small.parameter_count() == sum(it.numel() for it in module.parameters())
    assert len(small.quantizers(pipeline.load_data(TOKENS).first())) == 7
    assert small.describe()["precision"] == "quantized"
    weight = small.weights()["model.layers.0.mlp.up_proj.weight"]
    assert weight.shape == (96, 64) and not made

    gaps = (weight.values - module.model.layers[0].mlp.up_proj.weight).abs() / weight.scale
    assert len(made) == 1 and gaps.median() < 0.3 and gaps.max() <= 1.001


@pytest.mark.parametrize(("top", "dtype"), [(7, torch.bfloat16), (127, torch.float32)])
@pytest.mark.parametrize("build", [language_models.llama, language_models.gpt2])
def test_a_module_whose_weights_were_merely_rounded_is_known_as_that(build, top, dtype):
    module = build().to(dtype)
    assert "rounded_weights" not in pipeline.load_model(module).describe()

    for weight in (it.data for it in module.parameters() if it.ndim == 2):
        rows = weight.float() if build is language_models.llama else weight.float().T
        step = rows.abs().amax(1, keepdim=True) / top
        rows = (rows / step).round() * step
        weight.copy_(rows if build is language_models.llama else rows.T)

    assert pipeline.load_model(module).describe()["rounded_weights"]
