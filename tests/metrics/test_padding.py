"""What a model computes at padded positions is in no error figure."""

import copy

import pytest
import torch
from torch import nn

import pipeline
from pipeline.core import configs
from pipeline.quantize.calibration import calibrate
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import Evaluator
from tests.helpers import row, sqnr_db
from tests.recipes import minmax

MASK = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]])
ONES = torch.ones(2, 4, 2) * torch.tensor([1.0, 3.0])


class Tagger(nn.Module):
    """Adds `slip` to the first feature of real positions, and far more to that of padded ones."""

    def __init__(self, slip=0.0, key=None):
        super().__init__()
        self.layer, self.key = Slip(slip), key

    def forward(self, x, attention_mask):
        result = self.layer(x, attention_mask)
        return {self.key: result} if self.key else result


class Slip(nn.Linear):
    def __init__(self, slip):
        super().__init__(2, 2, bias=False)
        self.weight.data = torch.eye(2)
        self.slip = slip

    def forward(self, x, mask):
        added = self.slip * torch.where(mask == 1, 1.0, 100.0)
        return super().forward(x) + torch.stack([added, 0 * added], -1)


def samples(mask=MASK, **more):
    label = {"label": "y"} if more else {}
    return pipeline.load_data({"x": ONES, "attention_mask": mask, **more}, **label)


def test_scores_are_of_real_positions():
    labels = torch.ones(2, 4, dtype=torch.long)

    result = pipeline.evaluate({"a": Tagger(), "b": Tagger(0.1)}, samples(y=labels), class_axis=-1)

    found = row(result, "scores", model="b")
    assert found["sqnr_db"] == pytest.approx(30, abs=1e-4)  # (1 + 9) / 0.01
    assert (found["agreement"], found["accuracy"]) == (1, 1)  # the padding predicts class 0


def test_a_mask_that_is_added_to_scores_marks_no_padding():
    added = torch.tensor([[1, 1, -9, -9], [1, 1, 1, -9]])

    result = pipeline.evaluate({"a": Tagger(), "b": Tagger(0.1)}, samples(added), class_axis=-1)

    assert row(result, "scores", model="b")["agreement"] == 5 / 8


def test_as_many_classes_as_positions_are_all_scored():
    class Classifier(Tagger):
        def forward(self, x, attention_mask):
            return super().forward(x, attention_mask)[..., 0]

    result = pipeline.evaluate({"a": Classifier(), "b": Classifier(0.1)}, samples())

    expected = sqnr_db([1] * 8, [1.1] * 5 + [11] * 3)
    assert row(result, "scores", model="b")["sqnr_db"] == pytest.approx(expected, abs=1e-4)


def test_the_comparison_and_its_metrics_see_real_positions():
    def length(reference, candidate):
        return reference.shape[1]

    models = [Tagger(), Tagger(0.1)]

    found = row(pipeline.featuremap_similarity(models, samples(), metrics=[length]), "outputs")

    assert found["sqnr_db"] == pytest.approx(30, abs=1e-4)
    assert found["mse"] == pytest.approx(0.01 / 2, rel=1e-4)
    assert found["length"] == 2.5


def test_the_worst_sample_is_not_the_most_padded():
    result = pipeline.featuremap_similarity([Tagger(), Tagger(0.1)], samples(), worst_samples=1)

    assert result.summary["sample_indices"] == [1]


def test_tuning_is_judged_on_real_positions():
    evaluator = Evaluator(pipeline.load_model(Tagger()), samples(), TuneOptions())

    quality = evaluator.quality("slipped", pipeline.load_model(Tagger(0.1)))

    assert quality.figures["sqnr_db"] == pytest.approx(30, abs=1e-4)


@pytest.mark.parametrize(
    ("key", "agreement"), [("last_hidden_state", None), ("text_embeds", None), ("logits", 1)]
)
def test_an_embedding_has_no_predictions_to_agree_on(key, agreement):
    result = pipeline.evaluate({"a": Tagger(key=key), "b": Tagger(0.1, key)}, samples())

    found = row(result, "scores", model="b")
    assert found["agreement"] == agreement
    assert result.summary["task"] == ("classification" if agreement else "embedding")


class TwoWays(nn.Module):
    """`unread` makes the padded positions alone, and they are a hundred times larger."""

    def __init__(self):
        super().__init__()
        self.read, self.unread = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, attention_mask):
        is_real = attention_mask.unsqueeze(-1) == 1
        return torch.where(is_real, self.read(x), 100 * self.unread(x.flip(-1)))


@pytest.mark.parametrize("method", ["estimate", "exact"])
def test_a_layer_that_only_spoils_padding_is_not_blamed(method):
    torch.manual_seed(0)
    x, mask = torch.randn(32, 4, 8), MASK.repeat(16, 1)
    module, data = TwoWays().eval(), pipeline.load_data({"x": x, "attention_mask": mask})
    recipe = minmax(**configs.read_entry("recipe", "default"))
    quantized = calibrate(pipeline.load_model(copy.deepcopy(module)), data, recipe)

    result = pipeline.sensitivity({"a": module, "b": quantized}, data, method=method, top=1)

    real = mask == 1
    expected = sqnr_db(module(x, mask).detach()[real], quantized.run(data.first())[""][real])
    assert [advice["layer"] for advice in result.tables["advice"]] == ["read"]
    assert result.tables["advice"][0]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert result.summary["models"]["b"]["sqnr_db"] == pytest.approx(expected, abs=0.01)
