import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeline
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.fusion import fuse
from tests.helpers import alarms, sqnr_db
from tests.recipes import minmax


class Encoder(nn.Module):
    """One feature is nearly off, and rounding leaves nothing of it."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.mix.weight.data[3] *= 1e-4
        self.mix.bias.data[3] = 0

    def forward(self, input_ids, attention_mask):
        states = self.mix(self.table(input_ids))
        return {"last_hidden_state": states, "pooler_output": states[:, 0].tanh()}


@pytest.mark.slow
def test_layers_are_ranked_by_the_error_of_the_pooled_vectors():
    ids, mask = torch.randint(50, (40, 6)), (torch.arange(6) < torch.randint(2, 7, (40, 1))).long()
    data = pipeline.load_data({"input_ids": ids, "attention_mask": mask}, batch_size=40)
    other = pipeline.load_data({"input_ids": ids.flip(1), "attention_mask": mask})
    model = pipeline.load_model(Encoder())
    recipe = minmax(**{"weights": {"per_channel": False}})
    models = {"float": model, "int8": calibrate(fuse(model, other), other, recipe)}

    result = pipeline.sensitivity(models, data, method="exact")

    states = (it.run(data.first())["last_hidden_state"] for it in models.values())
    expected = sqnr_db(*(functional.normalize((it * mask[..., None]).sum(1)) for it in states))
    assert result.summary["models"]["int8"]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert result.tables["layers"][0]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert not alarms(result) and not alarms(pipeline.evaluate(models, data))
