"""`deploy_device` on a model that gives no graph."""

import pytest
import torch
from torch import nn

import pipeline
from tests.helpers import findings


class Branching(nn.Module):
    def forward(self, x):
        return x.relu() if x.sum() > 0 else x


def test_an_untraceable_model_fails_with_its_line_unless_no_graph_is_required():
    models, data = {"net": Branching()}, torch.ones(2, 3)

    with pytest.raises(pipeline.InputError, match=r"\bnet\b.*if x\.sum\(\) > 0"):
        pipeline.deploy_device(models, data)
    result = pipeline.deploy_device(models, data, require_graph=False)

    assert (result.tables["placement"], result.summary["partitions"]) == ([], {})
    assert "if x.sum() > 0" in findings(result, "not_placed")[0].message
