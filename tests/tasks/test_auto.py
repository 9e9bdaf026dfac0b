"""What `task: auto` makes of an output without labels."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import pipeline
from tests.helpers import row
from tests.networks import Apply


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def with_winners(classes):
    return noise(40, classes) + 8 * torch.eye(classes)[torch.arange(40) * classes // 40]


def scored(model, data, **options):
    result = pipeline.evaluate({"a": model, "b": model}, data, **options)
    return result.summary["task"], row(result, "scores", model="b")["agreement"]


@pytest.mark.parametrize(
    "output",
    [
        with_winners(10),
        noise(40, 1) * torch.tensor([3.0, -3.0]),
        noise(40, 7).softmax(1),
        noise(40, 7).log_softmax(1),
    ],
    ids=["logits sorted by class", "two logits", "probabilities", "their logarithms"],
)
def test_class_scores_are_known_by_their_values(output):
    assert scored(nn.Identity(), output) == ("classification", 1)


@pytest.mark.parametrize(
    "output",
    [noise(40, 384) * 5, noise(40, 4) * 3, noise(40, 4).sigmoid() * 640, noise(40, 3, 8, 8) * 3],
    ids=["features", "offsets", "boxes", "pictures"],
)
def test_other_values_get_no_agreement(output):
    assert scored(nn.Identity(), output) == ("none", None)


def test_a_name_says_that_they_are_class_scores():
    head = nn.Sequential(OrderedDict(classifier=nn.Linear(4, 5)))

    assert scored(head, noise(8, 4)) == ("classification", 1)
    assert scored(Apply(lambda x: {"logits": x}), noise(8, 4)) == ("classification", 1)


def test_where_it_is_in_doubt_it_names_the_option_which_then_decides():
    result = pipeline.evaluate([nn.Identity()], noise(8, 4))

    assert "task=" in result.summary["task_reason"]
    assert scored(nn.Identity(), noise(8, 4), task="classification") == ("classification", 1)
