"""Models by name, random input, and the stage that joins data to its model."""

import json
import sys

import pytest
import torch
import transformers

import pipeline
from pipeline import InputError, load_data
from pipeline.cli.compose import Sources, compose_experiments
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.models import hub
from tests.helpers import all_inputs

LINEAR = {"_target_": "torch.nn.Linear", "in_features": 4, "out_features": 2}
RANDOM = "pipeline.data.random_input.random_input"


def composed(*overrides):
    (experiment,) = compose_experiments(Sources(), overrides, sweep=False)
    return experiment


def run(folder, experiment):
    manifest = run_experiment(experiment, folder, [])
    assert [record.reason for record in manifest.stages.values() if record.status != "ok"] == []
    return {
        path.parent.name: json.loads(path.read_text())
        for path in folder.glob("stages/*/result.json")
    }


def shapes(data):
    batch = data.first()
    return [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in batch.inputs], batch.names


def test_a_folder_loads_as_its_own_task_in_float32_without_a_cache(tmp_path):
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path)

    model = hub.huggingface(str(tmp_path))

    output = model(torch.tensor([[1, 2]]))
    assert (list(output), output.logits.dtype, model.training) == (["logits"], torch.float32, False)
    assert type(hub.huggingface(str(tmp_path), task="AutoModel")) is transformers.GPT2Model


def test_a_models_own_code_does_not_run_unasked(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit")

    with pytest.raises(InputError, match="trust_remote_code=true"):
        hub.huggingface(str(tmp_path))


@pytest.mark.parametrize(
    ("factory", "name", "cause"),
    [
        (hub.timm, "resnt18", "'resnt18'.*'resnet18'"),
        (hub.timm, "resnet18.a1_in1", "'resnet18.a1_in1k'"),
        (hub.huggingface, "./gone", r"folder.*\./gone"),
        (hub.huggingface, "docs", "'docs'"),
    ],
)
def test_an_unknown_name_is_refused(factory, name, cause):
    with pytest.raises(InputError, match=cause):
        factory(name)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)

    with pytest.raises(InputError, match=r"pip install .*'timm>="):
        hub.timm("resnet18")


def test_the_name_goes_to_the_factory_and_is_required():
    stage = composed(
        "+experiment=check", "model=timm", "model.name=test_vit", "data=random"
    ).stages["float"]

    assert stage.factory["name"] == "test_vit"
    with pytest.raises(InputError, match=r"model\.name"):
        composed("+experiment=check", "model=huggingface")


def test_only_data_that_may_need_the_model_waits_for_it():
    assert composed("+experiment=check").needs["samples"] == []
    assert composed("+experiment=check", "data=sentences").needs["samples"] == ["float"]
    with pytest.raises(InputError, match="'flaot'"):
        composed("+experiment=check", "++stages.samples.model=flaot")


@pytest.mark.parametrize("edge", [[], ["~stages.samples.model"]])
def test_sentences_are_read_with_the_tokenizer_of_the_runs_model(edge, text_folder, tmp_path):
    choices = ["model=huggingface", f"model.name={text_folder}", "data=sentences", *edge]

    results = run(tmp_path, composed("+experiment=check", "~stages.fusion", *choices))

    assert results["samples"]["summary"]["shapes"]["input_ids"] == [32]


def test_random_input_follows_its_seed_and_not_the_batch_size():
    drawn = [
        all_inputs(load_data(random={"shape": (3,), "samples": 9}, seed=seed, batch_size=size))
        for seed, size in [(0, 1), (0, 7), (1, 7)]
    ]

    assert drawn[0].equal(drawn[1])
    assert len(torch.cat(drawn[1:]).unique()) == 2 * 9 * 3


def test_random_input_takes_what_the_model_states(text_model, image_model):
    exported = pipeline.load_model(torch.export.export(torch.nn.ReLU(), (torch.ones(2, 4, 8, 8),)))
    tokens = load_data(random=True, model=text_model, max_length=6)
    given = {"shape": {"a": [2], "b": [5]}, "dtype": {"b": torch.int32}}

    assert shapes(load_data(random=True, model=exported))[0] == [((4, 8, 8), torch.float32)]
    assert shapes(load_data(random=True, model=image_model))[0] == [((3, 8, 8), torch.float32)]
    assert shapes(tokens) == ([((6,), torch.long)] * 2, ("input_ids", "attention_mask"))
    assert (all_inputs(tokens).max(), tokens.first().inputs[1].min()) == (11, 1)
    assert shapes(load_data(random=given))[0] == [((2,), torch.float32), ((5,), torch.int32)]


@pytest.mark.parametrize(
    ("random", "cause"),
    [
        (True, r"data\.shape"),
        ({"shape": [0]}, r"shape.*\b0\b"),
        ({"shape": [2], "dtype": "flaot32"}, "'flaot32'.*'float32'"),
        ({"shape": [10**6, 10**6]}, r"3,725\.3 GiB.* 1 GiB"),
    ],
)
def test_random_input_that_cannot_be_drawn_is_refused(random, cause):
    with pytest.raises(InputError, match=cause):
        pipeline.load_data(random=random)


def test_fitting_to_random_input_is_warned_of(tmp_path):
    stages = {
        "float": {"kind": "load_model", "factory": LINEAR},
        "noise": {"kind": "load_data", "factory": RANDOM, "shape": [4], "samples": 8},
        "calib": {"kind": "calibrate", "model": "float", "data": "noise", "save": False},
        "qat": {"kind": "qat", "model": "calib", "data": "noise", "steps": 0, "save": False},
    }

    results = run(tmp_path, check({"name": "mine", "cache": False, "stages": stages}))

    for stage in ("calib", "qat"):
        found = [(item["code"], item["severity"]) for item in results[stage]["findings"]]
        assert found == [("random_calibration", "warning")]
