import pytest
import torch
from torch import nn

from pipeline import evaluate
from tests.networks import Apply


def detector(gain):
    return nn.Sequential(Apply(lambda x: {"logits": x, "boxes": gain * x, "ids": x.argmax(1)}))


def test_each_float_output_is_measured_unless_one_is_chosen():
    models, data = {"a": detector(1), "b": detector(1.1)}, torch.randn(6, 3)

    result = evaluate(models, data)

    assert result.tables["scores"][1]["state"] == "identical"
    (boxes,) = result.tables["other_outputs"]
    assert (boxes["model"], boxes["output"]) == ("b", "boxes")
    assert boxes["sqnr_db"] == pytest.approx(20, abs=1e-4)
    chosen = evaluate(models, data, output="logits").tables
    assert [row["output"] for row in chosen["outputs"]] == ["logits"]
    assert "other_outputs" not in chosen
