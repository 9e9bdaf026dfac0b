"""A language model's export, its saved folder, and what is refused."""

import copy
import gc
import json
import os
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import pipeline
from pipeline.cli.compose import compose_experiments
from pipeline.cli.config_source import Sources
from pipeline.core import room
from pipeline.core.errors import InputError
from pipeline.dag.runner import run_experiment
from pipeline.data.loading import as_data
from pipeline.models.onnx import files
from pipeline.quantize.onnx_graph import preparation
from pipeline.quantize.recipe import Recipe
from pipeline.report.store.files import read_report
from pipeline.shipping.files import write_model
from pipeline.shipping.source import exported
from pipeline.stages.base import Context
from pipeline.stages.making import ExportOnnx, Quantize
from pipeline.stages.model_source import LoadModel
from tests import language_models as tiny
from tests.shipping.branches import branches

PROMPT, NEW = [5, 17, 40, 9], 8
SIZES = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}


def export(module, tokens=None, **options):
    model = pipeline.load_model(module)
    data = as_data(tokens or tiny.tokens(2), model)
    return exported(model, data, **{"kv_cache": True} | options), data


def other(kind, **changes):
    return tiny._built(getattr(transformers, f"{kind}ForCausalLM"), 0, SIZES | changes)


def by_genai(folder):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    genai.disable_telemetry_events()
    model = genai.Model(str(folder))
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=len(PROMPT) + NEW)
    generator = genai.Generator(model, params)
    generator.append_tokens(PROMPT)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def by_steps(model):
    found, new, past = [*PROMPT], PROMPT, None
    for _ in range(NEW):
        logits, past = model.step(torch.tensor([new]), past)
        found += (new := [int(logits[0, -1].argmax())])
    return found


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.llama(tie_word_embeddings=False, eos_token_id=[1, 2]),
        tiny.gpt2,
        lambda: other("GPTNeoX", max_position_embeddings=128),  # too narrow for the fast attention
    ],
)
def test_genai_and_steps_through_the_cache_give_torchs_greedy_tokens(build, tmp_path):
    module = build()
    model, data = export(module)

    write_model(model, Recipe(), data, tmp_path)

    expected = module.generate(torch.tensor([PROMPT]), max_new_tokens=NEW)[0].tolist()
    assert len(set(expected[len(PROMPT) :])) > 1
    assert by_genai(tmp_path) == by_steps(model) == expected
    stated = json.loads((tmp_path / "genai_config.json").read_text())["model"]
    assert stated["context_length"] == 128
    assert model.parameter_count() == module.num_parameters()
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "build",
    [
        lambda: other("Gemma2", head_dim=16, sliding_window=12),  # in every other layer
        lambda: torch.nn.DataParallel(tiny.llama().bfloat16()),
    ],
)
def test_an_export_from_one_token_holds_on_a_long_text(build):
    module, text = build(), tiny.tokens(1)["input_ids"]

    model, _ = export(module, tiny.tokens(2, length=1))

    expected = module.float()(text).logits
    assert torch.allclose(model.step(text)[0], expected, atol=0.02)


def test_a_model_whose_code_was_changed_is_exported_without_a_cache(monkeypatch, caplog):
    module = tiny.llama(num_hidden_layers=1)
    module.model.norm.register_forward_hook(lambda _, __, result: result * 2)
    monkeypatch.setattr("pipeline.shipping.source.to_onnx", lambda *given: "plain")

    assert export(module, kv_cache="auto")[0] == "plain"
    assert "6.0 dB" in caplog.text  # twice the logits are wrong by half their size
    assert export(tiny.llama(), kv_cache="auto", opset=20)[0] == "plain"


def test_a_stage_that_falls_back_to_no_cache_warns(monkeypatch, tmp_path):
    plain = pipeline.load_model(branches(tmp_path / "plain.onnx"))
    monkeypatch.setattr("pipeline.shipping.source.exported", lambda *given, **options: plain)
    values = {"float": pipeline.load_model(tiny.llama()), "text": as_data(tiny.tokens(2))}
    context = Context("export", (), tmp_path, 0, "cpu", values, {})

    for wanted, codes in (("auto", ["no_kv_cache"]), (False, [])):
        stage = ExportOnnx(kind="export_onnx", model="float", data="text", kv_cache=wanted)
        assert [it.code for it in stage.run(context).result.findings] == codes


@pytest.mark.slow
def test_padding_on_the_right_is_followed_and_on_the_left_refused():
    module, right, left = tiny.llama(num_hidden_layers=1), tiny.tokens(2), tiny.tokens(2)
    right["attention_mask"][0, -5:] = left["attention_mask"][0, :5] = 0
    (model, _), data = export(module, right), pipeline.load_data(right, batch_size=2)

    is_text = right["attention_mask"].bool()
    found, expected = model.run(data.first())["logits"], module(**right).logits
    assert torch.allclose(found[is_text], expected[is_text], atol=1e-4)
    assert "sizes" in pipeline.quantize(model, data, recipe="int4").tables  # gradients pass
    for refused in (lambda: export(module, left), lambda: model.run(as_data(left).first())):
        with pytest.raises(InputError, match="on the right"):
            refused()


def llm(folder, *overrides):
    np.savez(folder / "tokens.npz", **{n: it.numpy() for n, it in tiny.tokens(24, 16).items()})
    given = ["+experiment=llm", "data=custom", f"data.path={folder}/tokens.npz"]
    given += [f"output_root={folder}", "++stages.calib_data.calibration_size=4", *overrides]
    given += [f"~stages.{it}" for it in ("eval_data", "scores", "blame", "execution", "timing")]
    (run := folder / f"run{len(list(folder.iterdir()))}").mkdir()
    run_experiment(compose_experiments(Sources(), given, sweep=False)[0], run, [])
    return read_report(run)


@pytest.mark.parametrize(
    ("config", "name", "cause"),
    [
        (transformers.BertConfig, "BertForMaskedLM", "causal"),
        (transformers.MambaConfig, "MambaForCausalLM", "'mamba'"),
        # Two tables of 10⁶ by 2¹⁹ values, of 4 bytes each.
        (
            lambda: transformers.LlamaConfig(
                vocab_size=10**6, hidden_size=2**19, num_hidden_layers=0
            ),
            "LlamaForCausalLM",
            "4194 GB",
        ),
    ],
)
def test_a_model_is_refused_from_its_config_alone(config, name, cause, tmp_path):
    (config := config()).architectures = [name]
    config.save_pretrained(tmp_path / "given")

    factory = {"_target_": "pipeline.models.hub.huggingface", "name": f"{tmp_path}/given"}
    stages = {"export": ExportOnnx(kind="export_onnx", model="float", data="text", kv_cache=True)}
    context = Context("float", (), tmp_path, 0, "cpu", {}, stages)

    with pytest.raises(InputError, match=cause):
        LoadModel(kind="load_model", factory=factory).run(context)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_room_goes_by_the_containers_limit_and_the_disk(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir()
    for name, text in {"own": line, file: "1000\n", "memory.max": "max\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(room, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(room, "_GROUPS", tmp_path)
    monkeypatch.setattr(room.psutil, "swap_memory", lambda: SimpleNamespace(free=10))

    room.require_room("weights", 1010, 0)
    for memory, disk, cause in ((1011, 0, "memory"), (0, 2**62, "TMPDIR")):
        with pytest.raises(InputError, match=cause):
            room.require_room("weights", memory, disk)


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES_HELD", 2048)
    monkeypatch.setattr(preparation, "_MOST_IN_ONE_FILE", 2048)


def test_side_files_take_their_models_name_and_last_as_long_as_it(all_are_large, tmp_path):
    text = tiny.tokens(1)["input_ids"]
    first, second = (export(tiny.llama(seed, num_hidden_layers=1))[0] for seed in (0, 1))
    expected = [it.step(text)[0] for it in (first, second, second, first)]
    temporary, first = first.side_files[0], copy.deepcopy(first.also_fitted_on([b"a" * 8]).file)

    first.write(tmp_path / "model.onnx").rename(tmp_path / "renamed.onnx")
    first.write(tmp_path / "model.onnx")
    for _ in range(2):  # over another model, and over itself
        second = pipeline.load_model(second.save(tmp_path))
    second.save(tmp_path / "b.onnx")
    first.write(tmp_path / "c.onnx")
    del first
    gc.collect()

    assert not temporary.parent.exists()
    sides = sorted(it.name for it in tmp_path.glob("*.data*"))
    assert sides == ["b.onnx.data", "c.onnx.data", "model.onnx.data", "model.onnx.data1"]
    for name, logits in zip(("renamed", "model", "b", "c"), expected, strict=True):
        assert torch.equal(pipeline.load_model(tmp_path / f"{name}.onnx").step(text)[0], logits)


@pytest.mark.slow
def test_a_large_model_is_freed_and_a_cache_hit_gives_the_same_folder(
    all_are_large, tmp_path, monkeypatch
):
    tiny.llama(num_hidden_layers=1).save_pretrained(tmp_path / "given")
    seen, run_export, run_quantize = [], ExportOnnx.run, Quantize.run

    def watched_export(stage, context):
        seen.append(weakref.ref(context.values["float"].module.lm_head.weight))
        return run_export(stage, context)

    def watched_quantize(stage, context):
        assert seen[0]() is None and "_tapper" not in vars(context.values["float_onnx"])
        return run_quantize(stage, context)

    monkeypatch.setattr(ExportOnnx, "run", watched_export)
    monkeypatch.setattr(Quantize, "run", watched_quantize)
    runs = [llm(tmp_path, "model=huggingface", f"model.name={tmp_path}/given") for _ in range(2)]

    records = [it.manifest.stages["quantized"] for it in runs]
    assert [(it.status, it.reason) for it in records] == [("ok", None), ("cached", None)]
    made, reused = (it.results["quantized"] for it in runs)
    assert made == reused and {"precisions", "sizes"} <= set(reused.tables)
    folders = [it.folder / "stages/quantized" for it in runs]
    names = ("model.onnx", "model.onnx.data", "recipe.yaml", "genai_config.json")
    made, reused = ([Path(it, name).read_bytes() for name in names] for it in folders)
    assert made == reused
    assert runs[1].results["quantized"].summary["file_bytes"] == len(made[0] + made[1])
    onnxruntime.InferenceSession(folders[1] / "model.onnx")
    assert by_genai(folders[1]) == by_steps(pipeline.load_model(folders[1] / "model.onnx"))
