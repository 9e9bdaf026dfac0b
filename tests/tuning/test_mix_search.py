"""`tune` on weights in blocks. The clock is replaced, so no test times."""

from functools import partial

import pytest
import torch

import pipeline
from pipeline.core.errors import InputError
from pipeline.core.results import Result
from pipeline.dag.runner import run_experiment
from pipeline.report.store.files import read_report
from pipeline.shipping.source import float_source
from pipeline.tuning import trials
from pipeline.tuning.parts import divide, samples_for
from tests import characters, language_models
from tests.helpers import row
from tests.shipping.branches import branches
from tests.shipping.test_experiment import composed

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time goes with the bytes."""

    def latency(models, data, **options):
        ms = {name: model.file_bytes() for name, model in models.items()}
        speeds = {n: dict.fromkeys(("speedup", "speedup_low"), ms["float"] / ms[n]) for n in ms}
        rows = [{"model": name, "median_ms": ms[name], **speeds[name]} for name in ms]
        return Result(kind="latency", tables={"timings": rows})

    monkeypatch.setattr(trials, "latency", latency)


@pytest.fixture(scope="module")
def module():
    return language_models.llama(num_hidden_layers=1)


@pytest.fixture(scope="module")
def tune(module):
    calibration, data, holdout = (language_models.tokens(16, seed=n) for n in range(3))
    model = float_source(pipeline.load_model(module), pipeline.load_data(calibration))
    return partial(pipeline.tune, model, data, calibration=calibration, holdout=holdout)


def test_a_goal_in_kl_is_met_by_a_small_mix_in_few_trials(tune, module):
    tuned = tune(max={"kl": 0.006})

    held_out = language_models.tokens(16, seed=2)
    expected = module(**held_out).logits.detach().log_softmax(-1)
    found = tuned.model.step(held_out["input_ids"])[0].log_softmax(-1)
    kl = float((expected.exp() * (expected - found)).sum(-1).mean())
    assert 0.003 < kl <= 0.006
    assert row(tuned, "goals")["reached"] == pytest.approx(kl, rel=0.01)
    assert {it["bits"] for it in tuned.tables["precisions"]} == {4, 8}
    assert row(tuned, "sizes", chosen=True)["file_bytes"] == tuned.model.proto.ByteSize()
    assert len(tuned.tables["trials"]) <= 4
    assert all(it["kl"] and it["file_bytes"] for it in tuned.tables["trials"])


def test_a_size_comes_before_the_quality_and_is_spent(tune, tmp_path):
    tuned = tune(max={"kl": 1e-5}, max_size_mb=0.052, folder=tmp_path)

    assert 49_500 < (tmp_path / "model.onnx").stat().st_size <= 52_000
    assert {it.name: it.passed for it in tuned.gates} == {"max.kl": False, "max_size_mb": True}
    assert len(tuned.tables["trials"]) == 2


def test_a_perplexity_is_that_of_the_held_out_text(tune, module):
    """The model wrote the held-out text, so the search's random text has a far higher one."""
    torch.manual_seed(0)
    written = module.generate(torch.arange(3, 19)[:, None], max_length=24, min_length=24)
    most = 1.2 * float(module(written, labels=written).loss.detach().exp())
    holdout = {"input_ids": written, "attention_mask": torch.ones_like(written)}

    tuned = tune(holdout=holdout, max={"perplexity": most})

    assert row(tuned, "trials", trial="start")["perplexity"] > 2 * most
    assert (tuned.summary["trial"], tuned.summary["goals_met"]) == ("start", True)


def test_the_experiment_makes_blocks_and_leaves_out_what_needs_a_torch_graph(module, tmp_path):
    module.save_pretrained(tmp_path / "model")
    characters.tokenizer().save_pretrained(tmp_path / "model")
    text = characters.text_of(language_models.tokens(1, 1200)["input_ids"][0].clamp(5, 66))
    (tmp_path / "text.txt").write_text(text)
    given = ["model=huggingface", f"model.name={tmp_path}/model", f"output_root={tmp_path}"]
    given += ["data=custom", f"data.path={tmp_path}/text.txt", "data.max_length=32"]
    (folder := tmp_path / "run").mkdir()

    manifest = run_experiment(composed("tune", *given, "++limits.max.kl=0.1"), folder, [])

    assert {"calib", "blame", "scores"}.isdisjoint(manifest.kinds)
    assert (manifest.status, manifest.failed_gates) == ("ok", [])
    assert read_report(folder).results["tuned"].summary["recipe"]["weights"]["bits"] == 4
    assert "### Continuations" in (folder / "report.md").read_text(encoding="utf-8")
    assert pipeline.load_model(folder / manifest.candidates[0].file).cache_names


def test_a_goal_on_the_wrong_side_is_refused(tune):
    with pytest.raises(InputError, match=r"max\.kl"):
        tune(min={"kl": 0.05})


@pytest.mark.parametrize(("speedup", "bits"), [(None, [4, 8, 4]), (5.5, [4, 4, 4])])
def test_another_kind_of_model_is_tuned_by_its_own_goal(speedup, bits, tmp_path):
    """4 bits give about 21 dB, and `b` has 99% of the noise. At 8 bits it adds a quarter."""
    samples = torch.randn(200, 128, generator=torch.Generator().manual_seed(0))
    goals = {"min_sqnr_db": 33, "min_speedup": speedup}

    tuned = pipeline.tune(branches(tmp_path / "float.onnx"), samples, recipe="int4", **goals)

    assert [it["bits"] for it in tuned.tables["precisions"]] == bits
    assert tuned.summary["goals_met"] == (speedup is None)


def test_a_long_text_gives_few_windows():
    text = pipeline.load_data(language_models.tokens(200, length=24))

    parts = divide(text, None, None, 1, samples_for(16 * 24, text))

    assert [it.samples for it in (parts.calibration, parts.search, parts.holdout)] == [16, 8, 16]
    assert parts.share == 16 / 200
