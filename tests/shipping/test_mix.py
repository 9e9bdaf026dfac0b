"""Spending a size on 8-bit layers."""

import itertools
import re

import onnx
import pytest
import torch

import pipeline
from pipeline.core import configs
from pipeline.core.errors import InputError
from pipeline.quantize.algorithms import block_weights
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.mixed_precision import Mixer
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.mix import Mix
from pipeline.shipping.source import float_source
from tests import language_models
from tests.shipping.branches import branches

INT4 = configs.read_entry("recipe", "int4")
QUERY, HEAD, TABLE = "model.layers.0.self_attn.q_proj", "lm_head", "model.embed_tokens"


def int4(*overrides):
    return Recipe.model_validate(INT4 | {"overrides": list(overrides)})


@pytest.fixture(scope="module")
def text():
    return pipeline.load_data(language_models.tokens())


@pytest.fixture(scope="module")
def llama(text):
    return float_source(pipeline.load_model(language_models.llama(num_hidden_layers=1)), text)


@pytest.fixture(scope="module")
def calibrator(llama, text):
    return Calibrator(prepared(llama, text), text)


def bits_of(model):
    """By the shape of the matrix, from the file itself."""
    nodes = (it for it in model.proto.graph.node if it.op_type == "MatMulNBits")
    found = ({a.name: onnx.helper.get_attribute_value(a) for a in it.attribute} for it in nodes)
    return [((it["N"], it["K"]), it["bits"]) for it in found]


def test_the_file_fits_with_no_room_for_another_layer_and_is_built_once(
    calibrator, tmp_path, monkeypatch
):
    mix, built, build = Mix(calibrator, int4()), [], calibrator.calibrate
    smallest = mix.model(mix.fitted(None)).file_bytes()
    assert {bits for _, bits in bits_of(mix.model(mix.fitted(1)))} == {8}
    monkeypatch.setattr(calibrator, "calibrate", lambda *a, **k: built.append(a) or build(*a, **k))

    for number, most in enumerate((smallest + 4000, smallest + 11000), start=1):
        folder = mix.model(mix.fitted(most / 1e6)).save(tmp_path / str(most)).parent

        # The smallest layers have 32 × 64 weights, and take about 1000 bytes more at 8 bits.
        assert most - 2500 < sum(it.stat().st_size for it in folder.iterdir()) <= most
        assert len(built) == number


def test_it_fits_even_where_the_estimate_is_far_too_low(calibrator, monkeypatch):
    mix = Mix(calibrator, int4())
    most = mix.model(mix.fitted(None)).file_bytes() + 3000
    monkeypatch.setattr(mix, "_extra_bytes", lambda wide: -9000)

    assert mix.model(mix.fitted(most / 1e6)).file_bytes() <= most


def test_too_small_a_size_is_refused_at_once_naming_one_that_works(calibrator, monkeypatch):
    fresh = Mix(Calibrator(calibrator.fused, calibrator.data), int4())
    with monkeypatch.context() as patch, pytest.raises(InputError) as refusal:
        patch.delattr(block_weights, "Sweep")
        fresh.fitted(0.021)  # room for the 36864 weights at 4 bits and their scales, but no graph

    named = float(re.findall(r"([\d.]+) MB", str(refusal.value))[0])
    mix = Mix(calibrator, int4())
    assert 0.7 * named < mix.model(mix.fitted(named)).file_bytes() / 1e6 <= named


def test_the_mix_is_the_best_of_all_that_fit(calibrator):
    mixer = Mixer(calibrator.statistics, int4())
    every = [it for n in range(9) for it in itertools.combinations(mixer.choices, n)]
    assert len(every) == 2**8

    for room in range(mixer.stored_bytes(()), mixer.stored_bytes(mixer.choices), 2500):
        best = min(mixer.error(it) for it in every if mixer.stored_bytes(it) <= room)
        assert mixer.error(mixer.best_within(room)) == pytest.approx(best, rel=1e-3)


def test_the_layer_that_matters_gets_8_bits_first(tmp_path):
    path = branches(tmp_path / "float.onnx")
    samples = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))

    made = pipeline.quantize(path, samples, recipe="int4", max_size_mb=0.044)

    assert {it["layer"]: it["bits"] for it in made.tables["precisions"]} == {"a": 4, "b": 8, "c": 4}
    assert made.summary["layers_at_8_bits"] == 1


@pytest.mark.parametrize(
    ("override", "narrow", "count"),
    [
        ({"match": QUERY, "weights": {"bits": 4}}, [(64, 64)], 8),
        ({"match": TABLE, "weights": {"bits": 4}}, [(96, 64)], 8),
        ({"match": HEAD, "activations": {"bits": "float"}}, [], 7),
    ],
)
def test_overrides_hold_however_much_room_there_is(calibrator, override, narrow, count):
    mix = Mix(calibrator, int4(override))

    found = bits_of(mix.model(mix.fitted(1)))

    assert [shape for shape, bits in found if bits == 4] == narrow
    assert len(found) == count


@pytest.mark.slow
def test_the_saved_recipe_rebuilds_the_file_in_any_room(llama, text, calibrator, tmp_path):
    made = pipeline.quantize(llama, text, recipe="int4", max_size_mb="auto", folder=tmp_path)
    smallest = Mix(calibrator, int4()).fitted(None)

    rebuilt = pipeline.quantize(llama, text, recipe=tmp_path / "recipe.yaml", max_size_mb="auto")

    assert Mix(calibrator, smallest).fitted("auto") == smallest
    assert rebuilt.model.proto.SerializeToString() == (tmp_path / "model.onnx").read_bytes()
    [chosen] = (it for it in made.tables["sizes"] if it["chosen"])
    assert chosen["file_bytes"] == (tmp_path / "model.onnx").stat().st_size
    layers = sum(it["predicted_kl"] for it in made.tables["precisions"])
    assert made.summary["predicted_kl"] == pytest.approx(layers)
    assert 0 < made.summary["layers_at_8_bits"] < 8
