import numpy as np
import pytest

from pipeline.core import configs
from tests.analysis.placement.graphs import deploy, graph, off_accelerator, partitions
from tests.helpers import alarms, findings, row, rows

HEAD = "a = Conv(x, w) p = GlobalAveragePool(a) y = Conv(p, w)"
OPEN_BATCH, OPEN_SIDES = ("n", 4, 8, 8), ("n", 4, "h", "w")


def test_an_open_batch_axis_is_pinned_and_is_no_news_to_a_compiler():
    result = deploy(graph(HEAD, OPEN_BATCH), batch_size=2)

    assert (off_accelerator(result), result.findings) == ([], [])
    assert row(result, "coverage")["input_shapes"] == {"x": [2, 4, 8, 8]}


def test_a_providers_user_is_told_to_fix_the_batch_axis():
    result = deploy(graph(HEAD, OPEN_BATCH), target="nnapi")

    assert (off_accelerator(result), alarms(result)) == ([], [])
    assert "make_dynamic_shape_fixed" in findings(result, "dynamic_shape")[0].advice
    assert deploy(graph(HEAD), target="nnapi").findings == []


def test_a_files_fixed_batch_wins_over_the_option():
    result = deploy(graph(HEAD, (129, 4, 1, 1)), target="bpu_bernoulli2")

    assert row(result, "coverage")["input_shapes"] == {"x": [129, 4, 1, 1]}
    assert "129" in row(result, "placement", layer="a")["reason"]


def test_a_compiler_fixes_other_open_axes_at_the_datas_lengths():
    result = deploy(graph(HEAD, OPEN_SIDES))

    assert (off_accelerator(result), alarms(result)) == ([], [])
    assert "x [1, 4, 8, 8]" in findings(result, "dynamic_shape")[0].message


def test_nnapi_leaves_what_follows_an_open_axis():
    model, target = graph(HEAD, OPEN_SIDES), "nnapi"
    fixing = configs.read_entry("target", target) | {"fixes_input_shapes": True}

    result = deploy(model, target=target)

    assert [item["layer"] for item in rows(result, "placement", cause="dynamic_shape")] == [
        "a",
        "p",
    ]
    assert off_accelerator(result) == ["a", "p"]  # after the pool, the shape is fixed
    only, note = result.findings
    assert (note.severity, note.layer) == ("info", "p")
    assert only.code == "cpu_fallback" and "make_dynamic_shape_fixed" in only.advice
    assert off_accelerator(deploy(model, target=fixing)) == []


@pytest.mark.parametrize("target", ["bpu_bernoulli2", "nnapi"])
def test_a_shape_that_follows_the_values_is_a_reason_of_its_own(target):
    body = "a = Conv(x, w) i = NonZero(a) f = Cast<to=1>(i) y = Relu(f)"

    found = row(deploy(graph(body), target=target), "placement", layer="y")

    assert (found["device"], found["cause"]) == ("cpu", "dynamic_shape")


def test_a_reduction_makes_such_a_shape_fixed_again():
    body = """
        i = NonZero(x) f = Cast<to=1>(i) r = ReduceSum(f, last) y = Tanh(r)
    """
    result = deploy(graph(body, last=np.array([1])), target="bpu_bernoulli2")

    assert row(result, "placement", layer="y")["device"] == "accelerator"  # it is 4×1 again
    assert row(result, "partitions")["bytes_in"] == 4


def test_a_shape_that_inference_misses_is_not_called_dynamic():
    body = """
        g = com.microsoft.QuickGelu(x)
        shape = Shape(g)
        computed = com.microsoft.Range(zero, four)
        same = Gather(shape, computed)
        r = Reshape(g, same)
        y = Conv(r, w)
    """
    result = deploy(graph(body, OPEN_BATCH, zero=np.int64(0), four=np.int64(4)))

    assert (off_accelerator(result), partitions(result)) == (["g"], 1)
    assert row(result, "coverage")["macs"] == 1024
