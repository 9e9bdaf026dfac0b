"""The task language_model, held against transformers and scipy."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn

from pipeline import InputError, evaluate, load_data
from pipeline.models.eager.model import EagerModel
from pipeline.quantize.decoder_export import export_decoder
from pipeline.quantize.losses import choose_loss
from tests import characters, language_models


@pytest.fixture(scope="module")
def pair():
    model = language_models.llama()
    rough, draw = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for it in rough.parameters():
        it.data += 0.01 * torch.randn(it.shape, generator=draw)
    return {"float": model, "rough": rough}


def metrics(result, model="rough"):
    return {it["metric"]: it for it in result.tables["metrics"] if it["model"] == model}


def fixed(*chances):
    """A language model that expects the same after every token."""
    return nn.Embedding.from_pretrained(torch.tensor([chances] * len(chances)).log())


def scored(chances, windows=8, length=128):
    """On a text that is half zeros and half ones, as the reference expects."""
    ids = (torch.arange(length) % 2).repeat(windows, 1)
    models = {"float": fixed(0.5, 0.5, 0), "rough": fixed(*chances)}
    return evaluate(models, ids, task="language_model")


@pytest.mark.parametrize("padded", [slice(0), slice(-9, None), slice(5)])
@torch.no_grad()
def test_the_metrics_are_those_of_all_positions_but_padding(pair, padded):
    batch = language_models.tokens(samples=6)
    batch["attention_mask"][::2, padded] = 0
    real = batch["attention_mask"].bool()
    labels = batch["input_ids"].where(real & real.roll(1, 1), -100)
    outputs = [it(**batch, labels=labels) for it in pair.values()]
    p, q = (special.softmax(it.logits[real].double().numpy(), -1) for it in outputs)
    kl = stats.entropy(p, q, axis=-1)

    result = evaluate(pair, load_data(batch, batch_size=4), metrics=["kl"])

    found = metrics(result)
    before, after = (math.exp(it.loss) for it in outputs)
    expected = {"perplexity": after, "kl": kl.mean(), "kl_p99": np.quantile(kl, 0.99)}
    expected["agreement"] = (p.argmax(-1) == q.argmax(-1)).mean()
    assert list(found) == [*expected, "sqnr_db"]
    assert {it: found[it]["value"] for it in expected} == pytest.approx(expected, rel=1e-4)
    assert found["perplexity"]["drop"] == pytest.approx(after - before, abs=1e-3)
    assert all(found[it]["low"] < expected[it] <= found[it]["high"] * 1.0001 for it in expected)
    assert result.tables["scores"][1]["tokens"] == real.sum()


@torch.no_grad()
def test_the_intervals_are_those_of_the_windows_means(pair):
    batch = language_models.tokens(samples=7)
    logs, others = (it(**batch).logits.log_softmax(-1) for it in pair.values())
    following = batch["input_ids"][:, 1:, None]
    kl = (logs.exp() * (logs - others)).sum(-1).mean(1)
    rise = (logs - others)[:, :-1].gather(-1, following).mean((1, 2))

    found = metrics(evaluate(pair, batch))

    ends = [stats.ttest_1samp(it, 0).confidence_interval() for it in (kl, rise)]
    assert [found["kl"][it] for it in ("low", "high")] == pytest.approx(ends[0], rel=1e-3)
    own = found["perplexity"]
    ratios = [1 + own[it] / own["reference_value"] for it in ("drop_low", "drop_high")]
    assert ratios == pytest.approx(np.exp(ends[1]), rel=1e-4)


@pytest.mark.parametrize(
    ("first", "windows", "decision"),
    [(0.64, 8, None), (0.64, 7, "check"), (0.7, 8, "check"), (0.8, 8, "reject")],
)
def test_the_decision_goes_by_the_kl(first, windows, decision):
    """The KLs are 0.041, 0.087 and 0.223. Seven windows are under 1,000 tokens."""
    result = scored((first, 1 - first, 0), windows)

    assert metrics(result)["kl"]["value"] == pytest.approx(
        -math.log(4 * first * (1 - first)) / 2, 1e-5
    )
    assert next((it.decision for it in result.objections["rough"]), None) == decision
    assert [it.code for it in result.findings] == ["score_drop"] * (first > 0.64)


def test_neither_an_offset_of_the_logits_nor_a_changed_tie_is_held_against_a_model():
    result = scored((0.499 * 50, 0.501 * 50, 0))

    found = metrics(result)
    assert (found["agreement"]["value"], found["sqnr_db"]["value"] < 0) == (0, True)
    assert (result.objections["rough"], result.findings) == ([], [])


def test_logits_that_are_not_finite_are_rejected():
    result = scored((math.nan, 0.5, 0))

    assert [metrics(result)[it]["value"] for it in ("perplexity", "kl", "kl_p99")] == [None] * 3
    assert result.objections["rough"][0].decision == "reject"


def test_a_model_without_logits_for_each_position_is_refused():
    with pytest.raises(InputError, match="positions"):
        evaluate(nn.Linear(3, 2), torch.ones(4, 3), task="language_model")


def test_the_losses_are_that_of_transformers_and_the_kl(pair):
    batch = language_models.tokens()
    model, data = EagerModel(pair["float"]), load_data(batch)
    expected, found = (it(**batch, labels=batch["input_ids"]) for it in pair.values())
    logits = [{"logits": it.logits} for it in (expected, found)]
    kl = stats.entropy(*(it["logits"].detach().softmax(-1) for it in logits), axis=-1).mean()

    own = choose_loss("auto", model, data)[1](logits[1], data.first())
    distilled = choose_loss("auto", model, data, lambda _: logits[0])[1](logits[1], data.first())

    assert own.item() == pytest.approx(found.loss.item())
    assert distilled.item() == pytest.approx(kl, rel=0.02)
    distilled.backward()


@pytest.mark.parametrize("template", [None, characters.TEMPLATE])
def test_continuations_are_those_that_transformers_generates(pair, template):
    tokenizer = characters.tokenizer(template=template)
    data = load_data(["some text"], model=pair["float"], preprocess=tokenizer)

    rows = evaluate(pair, data, new_tokens=6).tables["continuations"]

    assert len(rows) == 3
    assert any(row["first_difference"] is not None for row in rows)
    for row in rows:
        prompt = f"u:{row['prompt']}</s>a:" if template else row["prompt"]
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        one, other = (
            it.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
            for it in pair.values()
        )
        assert [row["reference_text"], row["text"]] == list(map(characters.text_of, (one, other)))
        place = next((n for n, it in enumerate(one) if it != other[n]), None)
        assert row["first_difference"] == place
        assert row["common_text"] == characters.text_of(one[:place])


def test_continuations_are_null_without_a_tokenizer(pair):
    rows = evaluate(pair, language_models.tokens()).tables["continuations"]

    assert {(it["text"], "tokenizer" in it["reason"]) for it in rows} == {(None, True)}


def test_the_worst_window_shows_its_worst_token():
    models = {name: fixed(0.5, 0.25, 0.25) for name in ("float", "rough")}
    models["rough"].weight[2] = torch.tensor([0.25, 0.5, 0.25]).log()
    ids = torch.tensor([[0, 1, 0, 1], [0, 1, 2, 1]])

    result = evaluate(models, ids, task="language_model", show_samples=True)

    (row,) = result.tables["worst_samples"]
    assert (row["index"], row["worst_position"]) == (1, 2)
    assert row["worst_kl"] == pytest.approx(math.log(2) / 4)
    texts = [it.text for line in result.shown_samples[0].panels[0].lines for it in line]
    assert texts == ["[0, 1, 2]", "[1]", "float: '[0]' at 50%", "rough: '[1]' at 50%"]


@pytest.mark.slow
def test_a_file_with_a_cache_writes_what_its_module_writes(pair):
    data = load_data(["some text"], model=pair["float"], preprocess=characters.tokenizer())
    exported = export_decoder(EagerModel(pair["float"]), data)

    result = evaluate({"float": pair["float"], "rough": exported}, data, new_tokens=4)

    assert metrics(result)["kl"]["value"] < 1e-6
    assert all(len(it["text"]) >= 4 for it in result.tables["continuations"])
    assert all(it["text"] == it["reference_text"] for it in result.tables["continuations"])
