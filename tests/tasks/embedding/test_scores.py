import numpy as np
import pytest
import torch
from scipy.stats import rankdata, t
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional

import pipeline
from pipeline import load_data
from pipeline.core.results import MORE_SAMPLES
from pipeline.metrics.intervals import sample_groups
from pipeline.tasks.embedding import scorer
from pipeline.tuning.goals import Goals
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import Evaluator
from tests.helpers import alarms, findings, row


def spearman(vectors, scores):
    similarities = (vectors[::2] * vectors[1::2]).sum(1)
    return np.corrcoef(rankdata(similarities), rankdata(scores))[0, 1]


def top_5(vectors):
    return NearestNeighbors(n_neighbors=5, metric="cosine").fit(vectors).kneighbors()[1]


def shared_neighbours(one, other):
    return np.mean([len({*a} & {*b}) / 5 for a, b in zip(top_5(one), top_5(other), strict=True)])


def margin(parts, samples):
    """The jackknife's, widened for one sample that is lost and one that is gained."""
    spread = t.ppf(0.975, len(parts) - 1) * np.sqrt(len(parts) - 1) * np.std(parts)
    return np.hypot(spread, 1.96 * 2**0.5 / (samples + 2))


@pytest.fixture(scope="module")
def scored(bert, noisy, states, pairs, pairs_file):
    models = {"float": bert, "other": noisy(bert, 0.2)}
    data = load_data(pairs_file, model=bert, label=2, batch_size=7)
    texts = [text for pair in pairs for text in pair[:2]]
    pooled = (torch.stack([states(it, text).mean(0) for text in texts]) for it in models.values())
    sides = [functional.normalize(it.double(), dim=1).numpy() for it in pooled]
    return pipeline.evaluate(models, data, metrics=["cosine"]), texts, sides


def test_spearman_and_its_interval_leave_out_whole_pairs(scored, pairs):
    result, _, sides = scored
    scores, groups = np.array([it[2] for it in pairs]), np.array(sample_groups(len(pairs)))

    def drop(kept):
        before, after = (spearman(it[kept.repeat(2)], scores[kept]) for it in sides)
        return before - after

    found = row(result, "metrics", model="other", metric="spearman")
    assert found["reference_value"] == pytest.approx(spearman(sides[0], scores), abs=1e-6)
    assert found["value"] == pytest.approx(spearman(sides[1], scores), abs=1e-6)
    expected = margin([drop(groups != group) for group in range(50)], len(pairs))
    assert found["drop_high"] - found["drop"] == pytest.approx(expected, abs=1e-6)


def test_tuning_leaves_no_room_for_pairs_that_did_not_move(bert, pairs_file):
    options = TuneOptions.model_validate({"max_drop": {"spearman": 0.001}})
    model = pipeline.load_model(bert)

    quality = Evaluator(model, load_data(pairs_file, model=bert, label=2), options).quality(
        "", model
    )

    assert Goals("", options).are_safely_met(quality)


def test_neighbours_are_sought_among_distinct_texts(scored):
    result, texts, sides = scored
    distinct = [texts.index(text) for text in dict.fromkeys(texts)]

    found = row(result, "scores", model="other")

    assert found["neighbour_pool"] == len(distinct) == 111
    expected = shared_neighbours(*(it[distinct] for it in sides))
    assert found["neighbour_overlap"] == pytest.approx(expected) and expected < 0.9


def test_cosine_is_of_the_pooled_vectors_and_the_option_gives_the_outputs(
    scored, bert, noisy, states
):
    result, texts, (one, other) = scored
    raw = [torch.cat([states(it, text) for text in texts]) for it in (bert, noisy(bert, 0.2))]

    found = row(result, "scores", model="other")

    assert found["cosine"] == pytest.approx((one * other).sum(1).mean(), abs=1e-6)
    of_output = torch.cosine_similarity(*(it.double().flatten() for it in raw), dim=0)
    assert found["output_cosine"] == pytest.approx(of_output.item(), abs=1e-6)
    spread = ((one - one.mean(0)) ** 2).sum() / ((one - other) ** 2).sum()
    assert found["vector_sqnr_db"] == pytest.approx(10 * np.log10(spread), abs=1e-3)


class Gives(nn.Module):
    """Looks each sample's vector up, so that a test can plant its errors."""

    def __init__(self, vectors):
        super().__init__()
        self.register_buffer("vectors", vectors)

    def forward(self, x):
        return {"embedding": self.vectors[x[:, 0].long()]}


def compared(one, other):
    numbers = torch.arange(len(one), dtype=torch.float32)[:, None]
    return pipeline.evaluate({"float": Gives(one), "other": Gives(other)}, load_data(numbers))


def spread_out(count=200):
    return torch.randn(count, 6) @ torch.linalg.qr(torch.randn(32, 6))[0].T


def test_a_group_leaves_with_its_neighbours_and_as_a_neighbour():
    one = spread_out(100)
    other, groups = one + 0.1 * torch.randn_like(one), sample_groups(100)

    found = row(compared(one, other), "metrics", model="other", metric="neighbour_overlap")

    links = [
        ({groups[sample], groups[it]}, it in own)
        for sample, (expected, own) in enumerate(zip(top_5(one), top_5(other), strict=True))
        for it in expected
    ]
    parts = [np.mean([hit for ends, hit in links if group not in ends]) for group in range(50)]
    assert found["value"] - found["low"] == pytest.approx(margin(parts, 100))
    assert found["drop_high"] == pytest.approx(1 - found["low"])


def test_a_large_set_keeps_only_a_pool_of_vectors(monkeypatch):
    monkeypatch.setattr(scorer, "POOL", 50)
    one = spread_out()
    other = one + 0.1 * torch.randn_like(one)

    found = row(compared(one, other), "scores", model="other")

    assert (found["neighbour_pool"], found["samples"]) == (50, 200)
    assert found["cosine"] == pytest.approx(torch.cosine_similarity(one, other).mean().item())


def test_a_few_samples_give_no_overlap():
    one = spread_out(8)

    found = row(compared(one, -one), "metrics", model="other", metric="neighbour_overlap")

    assert found["value"] is None and found["reason"]


def with_lost_samples(vectors):
    return torch.cat([vectors[:2].flip(0), vectors[2:]])


@pytest.mark.parametrize("offset", [0, 3], ids=["wide", "in a narrow cone"])
@pytest.mark.parametrize(
    ("change", "decision"),
    [
        (lambda it: it + 0.05 * torch.randn_like(it), None),
        (lambda it: it + 0.15 * torch.randn_like(it), "check"),
        (with_lost_samples, "check"),
        (lambda it: it.roll(1, 1), "check"),  # the same neighbours, but not in an old index
        (lambda it: it + 0.6 * torch.randn_like(it), "reject"),
        (lambda it: torch.ones_like(it), "reject"),
        (lambda it: it.index_fill(0, torch.tensor(3), torch.nan), "reject"),
    ],
)
def test_the_decision_without_labels(change, decision, offset):
    one = spread_out()

    result = compared(one + offset, change(one) + offset)

    assert next((it.decision for it in result.objections["other"]), None) == decision
    assert bool(alarms(result)) == bool(decision)


def test_few_samples_keep_their_neighbours_and_clear_only_a_close_output():
    one, noise = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))

    rough, close = (compared(one, one + amount * noise) for amount in (0.15, 0.01))

    assert row(rough, "scores", model="other")["neighbour_overlap"] > 0.8
    assert [(it.decision, it.advice) for it in rough.objections["other"]] == [
        ("check", MORE_SAMPLES)
    ]
    assert close.objections["other"] == []


def test_a_spearman_that_holds_does_not_clear_lost_neighbours(scored):
    result, *_ = scored

    assert row(result, "metrics", model="other", metric="spearman")["drop_low"] < 0
    assert {it.decision for it in result.objections["other"]} == {"check"}
    assert findings(result, "vectors_moved")


def test_scores_that_are_distances_give_no_drop(bert, noisy, pairs):
    first, second, scores = map(list, zip(*pairs, strict=True))
    rows = {"text1": first, "text2": second, "y": [7 - it for it in scores]}

    result = pipeline.evaluate(
        {"float": bert, "other": noisy(bert, 3)}, load_data(rows, model=bert, label="y")
    )

    assert row(result, "metrics", model="other", metric="spearman")["drop"] is None
    assert findings(result, "labels_unfit")
    assert result.objections["other"][0].decision == "reject"
