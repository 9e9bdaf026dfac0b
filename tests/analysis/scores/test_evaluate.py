import math
import re

import pytest
import torch
from torch import nn

import pipeline
from pipeline import evaluate
from pipeline.quantize.capture import to_graph
from tests.helpers import findings, row
from tests.networks import Apply, Forward

SCORES = torch.tensor([[2.0, 1.0], [0.0, 1.0], [3.0, 0.0], [1.0, 4.0], [1.0, 0.5]])
LABELS = torch.tensor([0, 1, 0, 0, 1])
SAME = Apply(torch.clone)
LEANS_TO_ONE = Apply(lambda x: x + torch.tensor([0.0, 1.5]))  # predicts 1, 1, 0, 1, 1


def labelled(scores=SCORES, labels=LABELS, batch_size=2):
    return pipeline.load_data((scores, labels), label=1, batch_size=batch_size)


def test_accuracy_agreement_and_sqnr_on_a_hand_worked_case():
    result = evaluate({"float": SAME, "other": LEANS_TO_ONE}, labelled())

    reference, other = result.tables["scores"]
    assert (reference["accuracy"], reference["agreement"], reference["sqnr_db"]) == (3 / 5, 1, None)
    assert (other["accuracy"], other["agreement"], other["samples"]) == (3 / 5, 3 / 5, 5)
    assert other["sqnr_db"] == pytest.approx(10 * math.log10(33.25 / (5 * 1.5**2)))
    assert result.findings == []


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (SCORES, "no labels"),
        (labelled(labels=2 * LABELS), "a label is 2, but there are 2 classes"),
        (labelled(labels=LABELS + 0.5), "not whole numbers"),
        (labelled(scores=SCORES[:, :1]), "not class scores"),
    ],
)
def test_accuracy_that_cannot_be_measured_is_null_with_the_reason(data, reason):
    item = row(evaluate(SAME, data, task="classification"), "scores")

    assert item["accuracy"] is None
    assert reason in item["reason"]


def test_pixels_and_tokens_are_scored_one_by_one_and_negative_labels_ignored():
    tokens, labels = SCORES.reshape(1, 5, 2), torch.tensor([[0, 1, 0, -100, 1]])
    pixels = tokens.transpose(1, 2).unsqueeze(2)

    assert row(evaluate(SAME, labelled(tokens, labels)), "scores")["accuracy"] == 3 / 4
    assert row(evaluate(SAME, labelled(pixels, labels.unsqueeze(1))), "scores")["accuracy"] == 3 / 4


def test_nan_scores_are_wrong_and_an_error():
    result = evaluate([SAME, Apply(lambda x: x * math.nan)], labelled())

    assert row(result, "scores", model="model1")["accuracy"] == 0
    assert findings(result, "nonfinite")[0].severity == "error"


@pytest.mark.parametrize(("wrong", "fires"), [(3, False), (12, True)])
def test_an_accuracy_drop_is_only_raised_beyond_chance(wrong, fires):
    scores = torch.tensor([[1.0, 0.0]] * wrong + [[9.0, 0.0]] * (100 - wrong))

    result = evaluate([SAME, LEANS_TO_ONE], labelled(scores, torch.zeros(100, dtype=torch.long)))

    assert bool(findings(result, "accuracy_drop")) == fires


def test_the_users_metric_sees_all_samples_at_once():
    def median_of_true_class(scores, labels):
        return scores.gather(1, labels[:, None]).median()

    item = row(evaluate(SAME, labelled(), metrics=[median_of_true_class]), "scores")

    assert item["median_of_true_class"] == 1  # of 2, 1, 3, 1 and 0.5


def test_parameters_and_size():
    item = row(evaluate(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), SCORES), "scores")

    assert item["parameters"] == 6 + 3 + 3 + 3
    assert item["size_bytes"] == 4 * (15 + 3 + 3) + 8  # with the statistics and the batch counter


def test_quantized_forms_count_their_weights_and_not_their_scales(forms, held_out):
    result = evaluate(
        [forms.fused, forms.float_onnx, forms.calib, forms.int8, forms.onnx], held_out
    )

    assert {item["parameters"] for item in result.tables["scores"]} == {3 * (144 + 4) + 64 * 5 + 5}
    fused, _, _, int8, onnx = (item["size_bytes"] for item in result.tables["scores"])
    assert fused == 4 * 769
    assert 752 < min(int8, onnx) < max(int8, onnx) < fused / 2


def test_samples_used_for_calibration_are_reported(forms, calibration, held_out):
    mixed = torch.cat([calibration.first().inputs[0][:3], held_out.first().inputs[0]])

    result = evaluate({"float": forms.float, "onnx": forms.onnx}, mixed)

    (overlap,) = result.findings
    assert (overlap.code, overlap.model) == ("data_overlap", "onnx")
    assert re.match(r"3 \D*10 ", overlap.message)  # exactly 3, not a lower bound


def test_without_labels_the_classes_of_a_conv1d_are_its_channels():
    reference = nn.Conv1d(2, 2, 1, bias=False)
    reference.weight.data = torch.eye(2).unsqueeze(-1)
    shifted = nn.Sequential(reference, Apply(lambda x: x + torch.tensor([[0.0], [1.5]])))

    result = evaluate([reference, shifted], SCORES.T.unsqueeze(0), task="classification")

    assert row(result, "scores", model="model1")["agreement"] == 3 / 5


def test_a_ruined_regression_has_no_agreement_and_raises_a_warning():
    result = evaluate([SAME, Apply(lambda x: x + 50)], labelled(labels=SCORES + 0.25))

    assert row(result, "scores", model="model1")["agreement"] is None
    assert [(finding.code, finding.model) for finding in result.findings] == [
        ("score_drop", "model1")
    ]
    assert result.objections["model1"][0].decision == "reject"


def test_a_bare_squeeze_on_a_last_batch_of_one_still_counts():
    assert row(evaluate(Apply(torch.squeeze), labelled()), "scores")["accuracy"] == 3 / 5


def test_padded_positions_of_a_transformer_agree_with_its_graph():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    module = Forward(
        lambda m, x: m.encoder(x, src_key_padding_mask=x[..., 0] > 50),
        encoder=nn.TransformerEncoder(layer, 1),
    )
    tokens = torch.randn(4, 6, 8)
    tokens[:, 4:, 0] = 99
    model = pipeline.load_model(module)

    item = row(
        evaluate([model, to_graph(model, pipeline.load_data(tokens))], tokens),
        "scores",
        model="model1",
    )

    assert item["state"] == "identical" or item["sqnr_db"] > 80
    assert torch.backends.mha.get_fastpath_enabled()


def test_the_reference_has_no_drop_from_itself_though_a_copy_may():
    result = evaluate({"a": SAME, "b": Apply(lambda x: x + 0)}, labelled())

    own, copy = (row(result, "metrics", model=name, metric="accuracy") for name in "ab")
    assert (own["drop_low"], own["drop_high"]) == (0, 0)
    assert copy["drop_high"] == pytest.approx(1.96 * 2**0.5 / 7)
