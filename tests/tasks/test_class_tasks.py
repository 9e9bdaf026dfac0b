"""Binary, multilabel, segmentation and regression, held against scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.nn import functional

import pipeline
from pipeline import InputError, evaluate
from pipeline.quantize.losses import choose_loss
from tests.helpers import row


class Head(nn.Module):
    """Gives its input back through a layer with weights, and then through `end`."""

    def __init__(self, channels, end=torch.clone, shift=0.0, dense=False):
        super().__init__()
        self.layer = nn.Conv2d(channels, channels, 1) if dense else nn.Linear(channels, channels)
        self.layer.weight.data = torch.eye(channels).view_as(self.layer.weight)
        self.layer.bias.data = torch.zeros(channels) + torch.as_tensor(shift)
        self.end = end

    def forward(self, x):
        return self.layer(x) if self.end is torch.clone else self.end(self.layer(x))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def labelled(x, y, **options):
    return pipeline.load_data((x, y), label=1, **options)


def figures(result, model="model1"):
    return {it["metric"]: it["value"] for it in result.tables["metrics"] if it["model"] == model}


def codes(result):
    return {it.code for it in result.findings}


def auto_loss(module, data, task="auto"):
    name, loss = choose_loss("auto", pipeline.load_model(module), data, task=task)
    batch = data.with_batch_size(data.samples).first()
    return name, loss(module(*batch.inputs), batch).item()


def flat_sigmoid(x):
    return x.sigmoid().squeeze(1)


@pytest.mark.parametrize("end", [torch.clone, torch.flatten, torch.sigmoid, flat_sigmoid])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_or_probability_is_scored_at_its_threshold(end, shape):
    x = noise(80, 1)
    y = (x + 0.5 * noise(80, 1, seed=1) > 0).float()
    data = labelled(x, y.reshape(shape))

    result = evaluate([Head(1, end), Head(1, end, 0.3)], data)

    found, predicted = figures(result), x > -0.3
    assert result.summary["task"] == "binary"
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert found["f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert found["agreement"] == pytest.approx(metrics.accuracy_score(x > 0, predicted))
    expected = pytest.approx(metrics.log_loss(y, x.sigmoid()), abs=0.002)
    assert auto_loss(Head(1, end), data) == ("binary_cross_entropy", expected)


def test_logits_that_happen_to_lie_from_0_to_1_are_still_logits():
    x = torch.tensor([[0.1], [0.2], [0.4], [0.9]])

    assert row(evaluate(Head(1), labelled(x, torch.ones(4))), "scores")["accuracy"] == 1


def test_an_ending_that_could_be_either_is_asked_about():
    model, x = Head(1, lambda it: 1 / (1 + (-it).exp())), noise(20, 1)
    data, task = labelled(x, x > 1), {"name": "binary", "from_logits": False}

    assert "from_logits" in evaluate(model, data).summary["task_reason"]
    with pytest.raises(InputError, match="from_logits"):
        evaluate(model, data, task="binary")
    at_one = task | {"threshold": 1 / (1 + np.exp(-1))}
    assert row(evaluate(model, data, task=at_one), "scores")["accuracy"] == 1


def test_a_model_that_never_fires_is_rejected_although_most_tags_are_right():
    x = noise(300, 40) - 2.5
    y = x + 0.2 * noise(300, 40, seed=1) > 0
    models = [Head(40), Head(40, shift=-9.0)]

    result = evaluate(models, labelled(x, y))
    alone = evaluate([Head(40), Head(40, shift=-0.1)], x, task="multilabel")

    assert figures(result)["accuracy"] > 0.99 and figures(result)["f1"] == 0
    assert result.objections["model1"][0].decision == "reject"
    fired = metrics.f1_score(x > 0, x > 0.1, average="micro")
    assert figures(alone)["tag_agreement"] == pytest.approx(fired)
    assert figures(alone)["agreement"] > 0.99 and alone.objections["model1"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_tags_are_scored_one_by_one(dtype):
    x = noise(100, 5) - 0.5
    y = x + 0.5 * noise(100, 5, seed=1) > 0
    data = labelled(x, y.to(dtype), batch_size=7)

    result = evaluate([Head(5), Head(5, shift=0.2)], data)

    found, predicted = figures(result), x > -0.2
    assert (result.summary["task"], next(iter(found))) == ("multilabel", "f1")
    assert found["f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    assert found["accuracy"] == pytest.approx(1 - metrics.hamming_loss(y, predicted))
    expected = pytest.approx(metrics.log_loss(y.flatten(), x.sigmoid().flatten()))
    assert auto_loss(Head(5), data) == ("binary_cross_entropy", expected)


def test_a_missing_tag_is_skipped():
    x, y = torch.tensor([[2.0, -2], [2, 2]]), torch.tensor([[1, torch.nan], [0, 1]])

    scores = row(evaluate(Head(2), labelled(x, y)), "scores")

    assert (scores["accuracy"], scores["skipped_labels"]) == (pytest.approx(2 / 3), 1)


@pytest.mark.parametrize("by", ["sigmoid", "config", "option"])
def test_tags_that_happen_to_be_one_hot_are_still_tags(by):
    x, model = noise(30, 3), Head(3, torch.sigmoid if by == "sigmoid" else torch.clone)
    y = torch.eye(3)[x.argmax(1)]
    if by == "config":
        model.name_or_path, model.main_input_name = "", "x"
        model.config = SimpleNamespace(problem_type="multi_label_classification", num_labels=3)

    result = evaluate(model, labelled(x, y), task="multilabel" if by == "option" else "auto")

    assert row(result, "scores")["f1"] == pytest.approx(metrics.f1_score(y, x > 0, average="macro"))


@pytest.mark.parametrize("end", [torch.clone, nn.Softmax(1)])
def test_soft_labels_are_classes(end):
    x = noise(40, 4)
    y = (x + noise(40, 4, seed=1)).softmax(1)

    result = evaluate(Head(4, end), labelled(x, y))

    assert row(result, "scores")["accuracy"] == metrics.accuracy_score(y.argmax(1), x.argmax(1))
    expected = pytest.approx(float(-(y * x.log_softmax(1)).sum(1).mean()), abs=0.01)
    assert auto_loss(Head(4, end), labelled(x, y)) == ("cross_entropy", expected)


@pytest.mark.parametrize("y", [noise(40, 3).softmax(1), (noise(40, 3) > 0).float()])
def test_a_model_that_gives_shares_or_zeros_and_ones_as_they_are_keeps_squared_error(y):
    assert auto_loss(Head(3), labelled(y + 0.1, y, batch_size=1)) == ("mse", pytest.approx(0.01))


def masked(classes=4):
    x = noise(6, classes, 8, 12)
    y = (x + noise(6, classes, 8, 12, seed=1)).argmax(1)
    return x, y.masked_fill(noise(6, 8, 12, seed=2) > 1, 255)


def miou(y, predicted):
    return metrics.jaccard_score(y[y != 255], predicted[y != 255].long(), average="macro")


@pytest.mark.parametrize("saved", [torch.Tensor.byte, torch.Tensor.float, lambda y: y[:, None]])
@pytest.mark.parametrize("end", [torch.clone, lambda x: x.permute(0, 2, 3, 1)])
def test_masks_give_the_mean_iou_of_all_labelled_pixels(saved, end):
    (x, y), shift = masked(), torch.tensor([0.4, 0, 0, 0])
    data, predicted = labelled(x, saved(y), batch_size=4), (x + shift[:, None, None]).argmax(1)

    result = evaluate([Head(4, end, dense=True), Head(4, end, shift, dense=True)], data)

    found = figures(result)
    assert (result.summary["task"], next(iter(found))) == ("segmentation", "miou")
    assert found["miou"] == pytest.approx(miou(y, predicted))
    assert found["accuracy"] == pytest.approx(float((predicted == y)[y != 255].double().mean()))
    assert row(result, "scores", model="model1")["skipped_labels"] == (y == 255).sum()
    expected = float(functional.cross_entropy(x, y, ignore_index=255))
    assert auto_loss(Head(4, end, dense=True), data) == ("cross_entropy", pytest.approx(expected))


@pytest.mark.parametrize("end", [torch.clone, torch.sigmoid, flat_sigmoid])
def test_a_mask_of_one_channel_is_a_yes_or_no_for_each_pixel(end):
    x, y = masked(2)
    x = x[:, 1:] - x[:, :1]

    result = evaluate(Head(1, end, dense=True), labelled(x, y))

    assert row(result, "scores")["miou"] == pytest.approx(miou(y, x[:, 0] > 0))
    expected = metrics.log_loss(y[y != 255], x[:, 0][y != 255].sigmoid())
    assert auto_loss(Head(1, end, dense=True), labelled(x, y))[1] == pytest.approx(expected, 0.01)


def test_scores_at_a_lower_resolution_are_resized_and_an_auxiliary_head_is_not_judged():
    x, y = masked()
    small = functional.avg_pool2d(x, 4)
    models = [
        Head(4, lambda it, n=n: {"out": functional.avg_pool2d(it, 4), "aux": n * it}, dense=True)
        for n in (1, -1)
    ]

    result = evaluate(models, labelled(x, y))

    predicted = functional.interpolate(small, scale_factor=4, mode="bilinear").argmax(1)
    assert figures(result)["miou"] == pytest.approx(miou(y, predicted))
    assert "reject" not in [it.decision for it in result.objections["model1"]]
    assert evaluate(models, x).summary["task"] == "segmentation"


def test_masks_that_do_not_fit_are_refused():
    x, y = masked()
    model = Head(4, dense=True)

    with pytest.raises(InputError, match="6×10"):
        evaluate(model, labelled(x, y[:, 1:-1, 1:-1]))
    from_one = labelled(x, (x.argmax(1) + 1) * (y != 255))
    with pytest.raises(InputError, match="reduce_labels"):
        evaluate(model, from_one)
    task = {"name": "segmentation", "reduce_labels": True}
    assert row(evaluate(model, from_one, task=task), "scores")["miou"] == 1
    assert "labels_unused" in codes(evaluate(model, labelled(x, x.argmax(1) * 60)))


@pytest.mark.parametrize("saved", [torch.clone, torch.round, torch.Tensor.long])
@pytest.mark.parametrize("width", [1, 4])
def test_regression_gives_the_rmse(saved, width):
    x = 5 * noise(50, width)
    y = saved(x + noise(50, width, seed=1)).squeeze(1)

    result = evaluate([Head(width), Head(width, shift=1.0)], labelled(x, y, batch_size=8))

    found, error = figures(result), metrics.mean_squared_error(y, x + 1)
    assert found["rmse"] == pytest.approx(error**0.5) and "agreement" not in found
    if width == 1:
        assert found["pearson"] == pytest.approx(stats.pearsonr(x[:, 0], y).statistic)
    assert auto_loss(Head(width, shift=1.0), labelled(x, y)) == ("mse", pytest.approx(error))


@pytest.mark.parametrize("targets", [("-1", "", "4", "-2"), ("-1.0", "n/a", "4", "-1.999999")])
def test_a_missing_target_is_skipped_and_a_negative_one_is_not(tmp_path, targets):
    path = tmp_path / "a.csv"
    path.write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in enumerate(targets)))
    data = pipeline.load_data(path, label="y")

    scores = row(evaluate(Head(1), data), "scores")

    assert (scores["rmse"], scores["skipped_labels"]) == (pytest.approx(10**0.5, 1e-5), 1)
    assert auto_loss(Head(1), data)[1] == pytest.approx((1 + 4 + 25) / 3, 1e-5)


def test_a_large_target_does_not_hide_a_ruined_small_one():
    scale = torch.tensor([1000.0, 1.0])
    x = noise(200, 2) * scale
    data = labelled(x, x + 0.1 * noise(200, 2, seed=1) * scale)

    result = evaluate([Head(2), Head(2, shift=[0.0, 1.0])], data)

    assert abs(row(result, "metrics", model="model1", metric="rmse")["drop"]) < 0.01
    assert "target 1" in result.objections["model1"][0].reason


def test_targets_on_another_scale_give_no_drop():
    x = noise(40, 1)

    result = evaluate([Head(1), Head(1, shift=3.0)], labelled(x, 50 + 10 * x))

    assert row(result, "metrics", model="model1", metric="rmse")["drop"] is None
    assert "labels_unfit" in codes(result) and figures(result)["pearson"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "labels", "task"),
    [
        (Head(1, torch.sigmoid), None, "binary"),
        (Head(1), None, "none"),
        (Head(4, torch.sigmoid), None, "none"),  # boxes, or tags
        (Head(4), noise(40, 3) > 0, "none"),
        (Head(1), 1 + torch.arange(40) % 2, "none"),
        (Head(1), torch.arange(40) // 12, "regression"),  # the first batch holds only 0
        (Head(4, torch.sigmoid), noise(40, 4).sigmoid(), "regression"),
    ],
)
def test_auto_chooses_only_what_it_can_tell(model, labels, task):
    x = noise(40, model.layer.in_features, seed=3)
    data = x if labels is None else labelled(x, labels, batch_size=8)

    assert evaluate(model, data).summary["task"] == task


def as_bytes(x):
    return (255 * x.sigmoid()).byte()


@pytest.mark.parametrize(
    ("model", "shape", "labels", "task"),
    [
        (Head(3, as_bytes, dense=True), (3, 8, 8), None, "none"),
        (Head(1, as_bytes, dense=True), (1, 8, 8), as_bytes, "regression"),
        (Head(4, dense=True), (4, 8, 8), lambda x: x[:, :, 0, :2].abs().long(), "none"),
        (Head(2), (2,), lambda x: (30 * x[:, 0]).abs().long(), "none"),
        (Head(64), (64,), lambda x: torch.arange(40) % 3, "none"),
        (Head(24, lambda x: (1.5 * x).exp() - 1), (24,), None, "none"),
        (Head(6, lambda x: {"probs": x.sigmoid()}), (6,), None, "none"),
        (Head(5, lambda x: x.softmax(1), dense=True), (5, 1, 1), None, "classification"),
        (Head(1, lambda x: 5 * x), (9, 1), lambda x: x[..., 0] > 0, "multilabel"),
        (Head(3, lambda x: 5 * x), (3,), lambda x: 1.0 * (x > 0) - 1.0 * (x < -1), "multilabel"),
    ],
    ids=[
        "picture",
        "its target",
        "keypoints",
        "counts",
        "features",
        "spikes",
        "tags",
        "pooled",
        "frames",
        "skips",
    ],
)
def test_auto_takes_no_argmax_of_what_is_not_classes(model, shape, labels, task):
    x = noise(40, *shape)

    assert evaluate(model, labelled(x, labels(x)) if labels else x).summary["task"] == task


def test_logits_of_soft_targets_are_scored_and_trained_as_probabilities():
    x = 3 * noise(40, 1)
    data = labelled(x, 0.9 * x.sigmoid())

    error = float((0.1 * x.sigmoid()).square().mean())
    assert row(evaluate(Head(1), data), "scores")["rmse"] == pytest.approx(error**0.5, 1e-5)
    assert auto_loss(Head(1), data) == ("mse", pytest.approx(error, 1e-5))


def test_a_model_that_gives_zeros_and_ones_as_they_are_says_yes_above_a_half():
    y = torch.arange(40)[:, None] % 2

    result = evaluate(Head(1), labelled(y + 0.1, y), task="binary")

    assert row(result, "scores")["accuracy"] == 1


def test_masks_that_overlap_get_no_mean_iou_of_their_argmax():
    x = noise(4, 3, 8, 8)

    with pytest.raises(InputError, match="task=multilabel"):
        evaluate(Head(3, dense=True), labelled(x, x > 0), task="segmentation")


def test_a_causal_models_own_tokens_are_labels_for_the_next_one():
    class CountingForCausalLM(nn.Embedding):
        name_or_path, main_input_name, config = "", "input", SimpleNamespace()

    model = CountingForCausalLM.from_pretrained(9 * torch.eye(8).roll(1, 1))
    ids = (torch.arange(5) + torch.arange(6)[:, None]) % 8

    assert row(evaluate(model, labelled(ids, ids)), "scores")["accuracy"] == 1
    assert auto_loss(model, labelled(ids, ids))[1] == pytest.approx(np.log1p(7 / np.exp(9)), 1e-3)


def test_labels_may_have_a_column_for_each_tag(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("b,x,a,y\n1,-2,0,2\n,2,TRUE,2\n1,2,1,-2\n")

    data = pipeline.load_data(path, label=["a", 0], inputs=[1, "y"])

    scores = row(evaluate(Head(2), data), "scores")
    assert (scores["accuracy"], scores["skipped_labels"]) == (4 / 5, 1)
    assert scores["f1"] == pytest.approx((1 + 2 / 3) / 2)
    path.write_text("a,b,x\n1,often,2\n")
    with pytest.raises(InputError, match="line 2, 'b'"):
        pipeline.load_data(path, label=["a", "b"])
    with pytest.raises(InputError, match="table"):
        pipeline.load_data((noise(2, 2),) * 3, label=[1, 2])


@pytest.mark.parametrize("task", ["binary", "multilabel", "segmentation", "regression"])
def test_a_task_that_does_not_fit_names_the_shapes(task):
    with pytest.raises(InputError, match=r"task=.*shape"):
        evaluate(Head(3), labelled(noise(4, 3), noise(4, 2)), task=task)


def test_the_loss_is_of_the_scores_where_the_model_gives_its_classes_first():
    x, y = noise(8, 3), torch.arange(8) % 3
    model = Head(3, lambda it: (it.argmax(1), it))

    expected = pytest.approx(float(functional.cross_entropy(x, y)))
    assert auto_loss(model, labelled(x, y)) == ("cross_entropy", expected)


def test_targets_for_unit_vectors_keep_squared_error():
    x = noise(8, 384)

    assert auto_loss(Head(384, functional.normalize), labelled(x, x))[0] == "mse"
