import pytest
import torch

import pipeline
from pipeline.quantize.losses import choose_loss
from tests.helpers import row
from tests.networks import Apply
from tests.tasks.own_task import samples

TASK = "tests.tasks.own_task.Angle"


def shifted(by):
    return Apply(lambda x: x + torch.tensor(by))


@pytest.fixture(scope="module")
def data():
    return pipeline.load_data(samples(), label=1)


@pytest.mark.parametrize(
    ("shift", "rmse", "decisions"),
    [((0.0, 9.0), 0.5, []), ((0.1, 0.0), 0.26**0.5, ["check"]), ((1.2, 0.0), 1.3, ["reject"])],
)
def test_its_metric_scores_the_model_and_decides(data, shift, rmse, decisions):
    result = pipeline.evaluate({"a": shifted((0.0, 0.0)), "b": shifted(shift)}, data, task=TASK)

    found = row(result, "metrics", model="b", metric="rmse")
    assert (found["value"], found["drop"]) == pytest.approx((rmse, rmse - 0.5), abs=1e-6)
    assert result.summary["task"] == "angle"
    assert [it.decision for it in result.objections["b"]][:1] == decisions


def test_without_labels_its_metric_is_null_and_the_error_decides():
    result = pipeline.evaluate([shifted((0.0, 0.0)), shifted((0.0, 9.0))], samples()[0], task=TASK)

    assert row(result, "metrics", model="model1", metric="rmse")["value"] is None
    assert result.objections["model1"][0].decision == "reject"


def test_its_loss_is_the_one_to_train_with(data):
    batch = data.first()

    name, loss = choose_loss("auto", pipeline.load_model(shifted((0.0, 0.0))), data, task=TASK)

    assert (name, float(loss(batch.inputs[0], batch))) == ("angle", pytest.approx(0.25))


def test_its_metric_need_not_be_defined_on_one_sample(data):
    class Precision(pipeline.Task):
        metrics = (
            pipeline.Metric(
                "precision",
                lambda found, labels: torch.stack([found & (labels > 0), found], 1),
                lambda sums: sums[0].item() / sums[1].item(),
            ),
        )

        def decode(self, output, batch):
            return output[:, 0] > 0

    result = pipeline.evaluate([shifted((0.0, 0.0)), shifted((-0.5, 0.0))], data, task=Precision())

    assert row(result, "metrics", model="model1", metric="precision")["value"] == 1
