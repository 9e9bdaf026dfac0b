"""Each output, channel and sample is judged on its own scale, and shares get intervals."""

import math
from types import SimpleNamespace

import pytest
import torch
from onnx import TensorProto, helper
from scipy.stats import binomtest

import pipeline
from pipeline import evaluate
from pipeline.analysis.comparison.findings import _beyond_rounding
from pipeline.core.errors import InputError
from pipeline.metrics.error_sums import ErrorSums
from pipeline.metrics.intervals import drop_interval, share_interval
from tests.helpers import row
from tests.networks import Apply

SAME = Apply(torch.clone)


def compared(values, change, labels=None, **options):
    data = values if labels is None else pipeline.load_data((values, labels), label=1)
    return evaluate({"float": SAME, "other": Apply(change)}, data, **options)


def codes(result):
    return [finding.code for finding in result.findings]


def rounded(step):
    return lambda x: (x / step).round() * step


def boxes_and_scores(classes):
    torch.manual_seed(0)
    return torch.cat([640 * torch.rand(40, 4, 100), torch.rand(40, classes, 100)], 1)


@pytest.mark.parametrize("classes", [3, 80])
@pytest.mark.parametrize("axis", [1, 2])
def test_scores_that_round_to_zero_beside_boxes_are_ruined_channels(classes, axis):
    result = compared(boxes_and_scores(classes).transpose(1, axis), rounded(640 / 255))

    output = row(result, "outputs")
    assert output["sqnr_db"] > 40
    assert (output["channel_axis"], output["ruined_channels"]) == (axis, [*range(4, 4 + classes)])
    assert output["worst_channel_sqnr_db"] == pytest.approx(0, abs=1e-6)
    assert codes(result) == ["ruined_channels"]


def test_rare_classes_and_dead_or_constant_channels_are_not_ruined():
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(64, 300) - torch.linspace(0, 20, 300)).softmax(1)
    features = torch.cat([torch.randn(64, 8), 1e-30 * torch.randn(64, 1)], 1)
    features = torch.cat([features, torch.full((64, 1), -0.001)], 1)

    for values in (probabilities, features):
        result = compared(values, rounded(1 / 255))
        assert (row(result, "outputs")["ruined_channels"], codes(result)) == ([], [])


def test_a_last_batch_of_one_keeps_the_channels_of_a_flattened_output():
    rows = Apply(lambda x: x.flatten(0, 1))
    ruined = Apply(lambda x: rounded(640 / 255)(x).flatten(0, 1))

    result = evaluate([rows, ruined], boxes_and_scores(2).transpose(1, 2)[:33])

    assert row(result, "outputs")["ruined_channels"] == [4, 5]


def test_the_edges_of_a_window_are_not_ruined_channels():
    torch.manual_seed(0)
    waves = 0.3 * torch.randn(200, 1, 256) * torch.hann_window(256)

    assert codes(compared(waves, rounded(2.5 / 255))) == []


def test_a_missing_label_is_skipped():
    result = compared(torch.eye(3), torch.clone, torch.tensor([0, math.nan, 2]))

    other = row(result, "scores", model="other")
    assert (other["accuracy"], other["skipped_labels"]) == (1, 1)


def test_three_classes_counted_from_minus_one_are_refused_for_a_weak_model_too():
    classes = torch.arange(30) % 3
    predicted = torch.where(torch.arange(30) < 15, classes, 0)

    with pytest.raises(InputError, match=r"data\.classes=\[-1,0,1\]"):
        compared(torch.eye(3)[predicted], torch.clone, classes - 1)


def test_signed_labels_are_two_classes_beside_ones_to_skip():
    labels = torch.tensor([-1, 1, -100, 1, -1])

    other = row(compared(torch.eye(2)[[1] * 5], torch.clone, labels), "scores", model="other")

    assert (other["accuracy"], other["skipped_labels"]) == (0.5, 1)


def test_an_output_of_raw_integers_is_refused():
    with pytest.raises(InputError, match="int8"):
        compared(torch.eye(3), lambda x: x.to(torch.int8))


def test_a_small_positive_channel_is_not_taken_for_a_rare_class():
    torch.manual_seed(0)
    values = torch.rand(200, 5) * torch.tensor([1, 1, 1, 1, 0.0019])

    assert row(compared(values, rounded(1 / 255)), "outputs")["ruined_channels"] == [4]


def test_a_sparse_mask_that_is_lost_has_changed_wholly():
    models = [Apply(lambda x, level=level: (x, x > level)) for level in (0.5, 2)]

    assert row(evaluate(models, torch.eye(50)), "outputs", output="1")["changed_share"] == 1


def test_a_quiet_sample_among_loud_ones_is_found():
    torch.manual_seed(0)
    values = 100 * torch.randn(40, 16)
    values[7] /= 10_000

    result = compared(values, rounded(1))

    output = row(result, "outputs")
    assert (output["worst_sample"], output["ruined_samples"]) == (7, 1)
    assert output["worst_sample_sqnr_db"] == pytest.approx(0, abs=1e-6)
    assert codes(result) == ["ruined_samples"]


@pytest.mark.parametrize("mask", [-math.inf, -1e9])
def test_masked_positions_hide_nothing(mask):
    torch.manual_seed(0)
    values = torch.randn(40, 16).masked_fill(torch.rand(40, 16) < 0.2, mask)

    output = row(compared(values, lambda x: torch.where(x > -100, 1.1 * x, x)), "outputs")

    assert output["worst_channel_sqnr_db"] == pytest.approx(20, abs=1e-3)


def test_an_offset_does_not_hide_that_the_variation_is_lost():
    values = 1000 + torch.tensor([[1.0], [-1.0]]).repeat(20, 1)

    output = row(compared(values, rounded(10)), "outputs")

    assert output["sqnr_db"] == pytest.approx(60, abs=1e-3)
    assert output["variation_sqnr_db"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(("hits", "trials"), [(0, 10), (45, 50), (250, 250)])
def test_a_shares_interval_is_wilsons(hits, trials):
    expected = binomtest(hits, trials).proportion_ci(method="wilson")

    assert share_interval(hits / trials, trials) == pytest.approx(tuple(expected), abs=1e-4)


def test_the_interval_of_a_drop_is_paired():
    # With one more of each, 8 and 2 of 100: 0.06 ± 1.96 · √((0.1 − 0.06²) / 100)
    assert drop_interval(7 / 98, 1 / 98, 98) == pytest.approx((-0.00085, 0.12085), abs=1e-5)


def test_skipped_labels_are_counted():
    labels = torch.tensor([0, 1, 2, -100, -100, 2])

    result = compared(torch.eye(3).repeat(2, 1), torch.clone, labels)

    other = row(result, "scores", model="other")
    assert (other["accuracy"], other["skipped_labels"]) == (1, 2)


@pytest.mark.parametrize(("seen", "shift"), [(5, 1), (3, 1), (4, -1)])
def test_labels_that_are_off_by_one_are_refused_with_the_key(seen, shift):
    classes = torch.arange(30) % seen + (shift < 0)

    with pytest.raises(InputError, match=r"data\.classes"):
        compared(torch.eye(5)[classes], torch.clone, classes + shift)


def test_labels_that_the_reference_only_guesses_at_are_called_unfit():
    classes = torch.arange(40) % 2

    result = compared(torch.eye(2)[classes], torch.clone, torch.arange(40) // 20)

    assert codes(result) == ["labels_unfit"]


def test_a_files_lone_output_that_is_named_as_an_embedding_has_no_agreement():
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 4])
        for name in ("x", "last_hidden_state")
    )
    graph = helper.make_graph([helper.make_node("Tanh", [x.name], [y.name])], "g", [x], [y])
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

    result = evaluate([file, file], torch.randn(8, 4))

    assert [item["agreement"] for item in result.tables["scores"]] == [None, None]


def test_kl_is_a_column():
    result = compared(
        torch.zeros(3, 2), lambda x: x + torch.tensor([0, math.log(3)]), metrics=["kl"]
    )

    expected = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    assert row(result, "scores", model="other")["kl"] == pytest.approx(expected)


class FirstOutput(pipeline.Task):
    unused = ("state",)

    def channel_axis(self, graph, path):
        return None


@pytest.mark.parametrize(("task", "blamed"), [("none", 2), (FirstOutput(), 0)])
def test_layers_are_compared_with_the_outputs_judged_as_the_task_does(task, blamed):
    def both(change):
        return Apply(lambda x: {"scores": change(x), "state": change(x + 1e-3) * 2})

    result = pipeline.featuremap_similarity(
        [both(torch.clone), both(rounded(640 / 255))], boxes_and_scores(3), task=task, local=False
    )

    assert codes(result).count("divergence") == blamed
    assert [it["output"] for it in result.tables["outputs"]] == ["scores", "state"]


@pytest.mark.parametrize(("off", "is_fault"), [(26, False), (50, True)])
def test_an_averages_ties_are_not_beyond_rounding(off, is_fault):
    """Half the averages of two values are ties, and two rounding modes differ on about half of
    those. Always rounding down is one step off in half of all values."""
    local = ErrorSums()
    local.add(torch.full((100,), 9.0), 9.0 + (torch.arange(100) < off))

    assert bool(_beyond_rounding(SimpleNamespace(local=local, scale=1.0), False)) == is_fault
