"""The limits on nested outputs."""

import pytest
import torch
from torch import nn

import pipeline
from pipeline.data.batch import Batch


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x + 1)


def nested(value, depth, copies=1):
    for _ in range(depth):
        value = [value] * copies
    return value


def holding_itself(value):
    outputs = {"logits": value}
    outputs["all"] = outputs
    return outputs


def test_an_output_at_the_limit_keeps_its_path():
    model = pipeline.load_model(Returns(lambda x: nested(x, 64)))

    assert model.run(Batch((torch.ones(1),))) == {".".join("0" * 64): 2}


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda x: nested(x, 65), "nested over 64 deep"),
        (lambda x: nested(x, 5000), "nested over 64 deep"),
        (lambda x: nested(x, 5, copies=100), "over 1,000,000 values"),
        (holding_itself, "contains itself"),
    ],
)
def test_an_output_past_a_limit_is_refused(wrap, cause):
    with pytest.raises(pipeline.InputError, match=cause):
        pipeline.featuremap_similarity([Returns(wrap), Returns(wrap)], torch.ones(2, 1))
