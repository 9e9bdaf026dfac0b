import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score

import pipeline
from pipeline import InputError, evaluate
from pipeline.metrics.intervals import Score, drop_interval, jackknifed, standard_error
from tests.helpers import row
from tests.networks import Apply

SAME = Apply(torch.clone)
LEANS = Apply(lambda x: x + torch.tensor([0.0, 0.6, 0.0, 0.0]))


def scored(samples, batch_size=16):
    generator = torch.Generator().manual_seed(1)
    labels = torch.randint(4, (samples,), generator=generator)
    logits = 1.5 * torch.eye(4)[labels] + torch.randn(samples, 4, generator=generator)
    return logits, labels, pipeline.load_data((logits, labels), label=1, batch_size=batch_size)


def true_logit(outputs, targets):
    return outputs.gather(1, targets[:, None]).mean()


def metric(result, name, model="model1"):
    return row(result, "metrics", model=model, metric=name)


def test_f1_is_the_macro_average_of_scikit_learn():
    logits, labels, data = scored(200)
    before, after = (f1_score(labels, m(logits).argmax(1), average="macro") for m in (SAME, LEANS))

    found = metric(evaluate([SAME, LEANS], data), "f1")

    assert (found["reference_value"], found["value"]) == pytest.approx((before, after))
    assert found["drop_low"] < found["drop"] == pytest.approx(before - after)
    assert found["drop"] < found["drop_high"]


def test_the_interval_of_a_users_mean_is_that_of_the_paired_t_test():
    logits, labels, data = scored(40)  # each sample is then a group of its own
    sides = [m(logits).gather(1, labels[:, None]).flatten().double() for m in (SAME, LEANS)]
    expected = stats.ttest_rel(*sides).confidence_interval()

    found = metric(evaluate([SAME, LEANS], data, metrics=[true_logit]), "true_logit")

    assert (found["drop_low"], found["drop_high"]) == pytest.approx(tuple(expected), abs=1e-5)


def test_the_interval_of_f1_is_near_a_paired_bootstraps():
    logits, labels, data = scored(2000, 500)
    sides = [m(logits).argmax(1).numpy() for m in (SAME, LEANS)]
    draws = np.random.default_rng(0).integers(2000, size=(200, 2000))
    drops = [
        np.subtract(*(f1_score(labels.numpy()[at], side[at], average="macro") for side in sides))
        for at in draws
    ]

    found = metric(evaluate([SAME, LEANS], data), "f1")

    assert found["drop_high"] - found["drop_low"] == pytest.approx(3.92 * np.std(drops), rel=0.3)


def test_no_figure_depends_on_the_batch_size():
    one, other = (
        evaluate([SAME, LEANS], scored(90, size)[2], metrics=[true_logit]) for size in (7, 64)
    )

    for a, b in zip(one.tables["metrics"], other.tables["metrics"], strict=True):
        assert a == pytest.approx(b)


def test_a_metric_for_which_lower_is_better_drops_when_it_rises():
    entry = {"_target_": "torch.nn.functional.cross_entropy", "higher_is_better": False}
    logits, labels, data = scored(300)
    losses = [float(torch.nn.functional.cross_entropy(it, labels)) for it in (logits, -logits)]

    result = evaluate([SAME, Apply(torch.neg)], data, metrics=[entry])

    found = metric(result, "cross_entropy")
    assert (found["drop"], found["higher_is_better"]) == (pytest.approx(np.diff(losses)[0]), False)
    assert next(it.name for it in result.measurements if it.model == "model1") == "cross_entropy"


@pytest.mark.parametrize(
    ("gain", "direction", "objections"),
    [(0.9, {}, 1), (1.1, {}, 1), (1.1, {"higher_is_better": True}, 0)],
)
def test_a_metric_that_moves_is_an_objection_unless_it_is_known_to_gain(
    gain, direction, objections
):
    entry = {"_target_": "tests.tasks.test_metrics.true_logit", **direction}

    result = evaluate([SAME, Apply(lambda x: gain * x)], scored(300)[2], metrics=[entry])

    assert len(result.objections["model1"]) == objections


def test_a_loss_of_no_stated_direction_may_not_rise_however_wide_its_interval():
    def loss(outputs, targets):
        return outputs[:, 0].mean()

    logits = torch.eye(4).repeat(50, 1) + 1
    logits[7, 1] = 0  # the one sample that changes, by 20 of a sum of 250
    data = pipeline.load_data((logits, logits.argmax(1)), label=1)
    spike = Apply(lambda x: x + 20 * (x[:, 1:2] == 0))

    result = evaluate([SAME, spike], data, metrics=[loss])

    found = metric(result, "loss")
    assert found["drop_low"] < found["drop"] == pytest.approx(-0.1) and found["drop_high"] > 0
    assert "loss" in result.objections["model1"][0].reason


def test_a_users_own_f1_replaces_ours():
    def f1(outputs, targets):
        return 0.25

    result = evaluate(SAME, scored(20)[2], metrics=[f1])

    assert row(result, "scores")["f1"] == metric(result, "f1", "model0")["value"] == 0.25


def test_a_metric_that_needs_every_sample_has_a_value_and_no_interval():
    def of_twenty(outputs, targets):
        return outputs.reshape(20, 4)[:, 1].mean()

    found = metric(evaluate([SAME, LEANS], scored(20)[2], metrics=[of_twenty]), "of_twenty")

    assert (found["drop"], found["drop_low"]) == (pytest.approx(-0.6), None)
    assert found["reason"]


def test_with_no_task_only_the_error_is_measured():
    result = evaluate([SAME, LEANS], scored(20)[2], task="none")

    assert {it["metric"] for it in result.tables["metrics"]} == {"sqnr_db"}
    assert row(result, "scores", model="model1")["accuracy"] is None
    assert result.summary["task"] == "none"


@pytest.mark.parametrize("task", ["clasification", "torch.nn.ReLU", 3])
def test_what_is_no_task_is_refused(task):
    with pytest.raises(InputError, match="task"):
        evaluate(SAME, scored(4)[2], task=task)


def test_no_changed_prediction_in_a_few_samples_is_no_certainty():
    def hits(outputs, targets):
        return (outputs.argmax(1) == targets).double().mean()

    data = pipeline.load_data((torch.eye(4).repeat(7, 1), torch.arange(28) % 4), label=1)

    result = evaluate([SAME, Apply(lambda x: 2 * x)], data, metrics=[hits])

    for name in ("accuracy", "f1", "hits"):
        assert metric(result, name)["drop_high"] == pytest.approx(1.96 * 2**0.5 / 30)


@pytest.mark.parametrize(("lost", "gained", "expected"), [(0, 0, 0), (30, 10, 0.006285)])
def test_the_standard_error_of_a_drop_counts_only_the_changes_seen(lost, gained, expected):
    # Of 1,000 paired trials: sqrt((0.04 - 0.02²) / 1000), near enough.
    low, high = drop_interval(lost / 1000, gained / 1000, 1000)
    score = Score("accuracy", is_share=True, drop_low=low, drop_high=high)

    assert standard_error(score, 1000) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("bounds", "widest"), [((0.0, 1.0), 1), ((-1.0, 1.0), 2), ((0.0, np.inf), 2.5453)]
)
def test_a_share_falls_by_no_more_than_its_range(bounds, widest):
    """Unbounded, the margin is hypot(4.3027 * sqrt(2) * 0.4082, 1.96 * sqrt(2) / 5) = 2.5453."""
    own = {None: 0.5, 0: 0.0, 1: 0.5, 2: 1.0}

    score = jackknifed(Score("x", is_share=True, bounds=bounds), own.get, lambda _: 0.5, 3, 3)

    assert (score.drop_low, score.drop_high) == pytest.approx((-widest, widest), abs=1e-3)
