"""MACs and the bytes that cross boundaries, worked by hand. A map of 4×8×8 has 256 values."""

import re

import numpy as np
import pytest

from tests.analysis.placement.graphs import deploy, graph, rounded
from tests.helpers import row, rows

CUT = "a = Conv(x, w) t = Tanh(a) e = Erf(t) y = Conv(e, narrow)"
NARROW = (2, 4, 1, 1)


def crossing(result):
    columns = ("partition", "direction", "tensor", "dtype", "bytes")
    return [tuple(item[name] for name in columns) for item in result.tables["boundaries"]]


def test_a_float_model_crosses_as_its_compiler_would_quantize_it():
    result = deploy(graph(CUT, narrow=NARROW))

    assert crossing(result) == [
        (0, "in", "x", "int8", 256),
        (0, "out", "t", "int8", 256),
        (1, "in", "e", "int8", 256),
        (1, "out", "y", "int32", 4 * 128),  # a last conv hands over its accumulators
    ]
    assert all(item["assumed"] for item in result.tables["boundaries"])
    assert [(p["bytes_in"], p["bytes_out"]) for p in result.tables["partitions"]] == [
        (256, 256),
        (256, 512),
    ]
    assert row(result, "coverage")["boundary_bytes"] == 1280


def test_a_provider_passes_floats_and_the_batch_size_multiplies_them():
    result = deploy(graph(CUT, ("n", 4, 8, 8), narrow=NARROW), target="nnapi", batch_size=3)

    assert [item[3:] for item in crossing(result)] == [("float32", 3072)] * 3 + [("float32", 1536)]
    assert not any(item["assumed"] for item in result.tables["boundaries"])
    assert row(result, "coverage")["macs"] == 3 * (1024 + 512)


@pytest.mark.parametrize(
    ("zero_point", "dtype", "size"), [("z", "uint8", 256), ("z16", "int16", 512)]
)
def test_a_quantized_tensor_crosses_at_its_quantizers_type(zero_point, dtype, size):
    body = f"""
        first = Transpose<perm=[0,1,3,2]>(x)
        {rounded("first", "a", zero_point)}
        t = Tanh(a)
        {rounded("t", "b", zero_point)}
        last = Transpose<perm=[0,1,3,2]>(b)
        y = Add(last, e)
        e = Erf(b)
    """
    result = deploy(graph(body, opset=21))

    assert {item[3:] for item in crossing(result) if item[0] == 0} == {(dtype, size)}
    assert not row(result, "boundaries", tensor="t")["assumed"]
    assert row(result, "boundaries", tensor="last", direction="out")["assumed"]


def test_a_tensor_leaves_once_and_enters_each_partition_that_reads_it():
    body = "t = Tanh(x) e = Erf(t) n = Neg(t) m = Mul(e, n) y = Add(m, t)"

    result = deploy(graph(body))

    found = rows(result, "boundaries", tensor="t")
    assert [(item["partition"], item["direction"], item["other_side"]) for item in found] == [
        (0, "out", ["cpu", "partition 1"]),
        (1, "in", ["partition 0"]),
    ]
    assert row(result, "partitions", partition=1)["bytes_in"] == 3 * 256


def test_indices_keep_their_type():
    result = deploy(graph("y = ArgMax<axis=1>(x)"))

    assert crossing(result)[-1] == (0, "out", "y", "int64", 8 * 64)


def test_the_share_of_macs():
    body = "a = Conv(x, w) b = Conv<pads=[4,4,4,4]>(a, big) y = Conv<strides=[2,2]>(b, narrow)"

    result = deploy(graph(body, big=(4, 4, 9, 9), narrow=NARROW), target="bpu_bernoulli2")

    macs = [256 * 4, 256 * 4 * 81, 32 * 4]
    assert [item["macs"] for item in result.tables["placement"]] == macs
    assert [item["mac_share"] for item in result.tables["partitions"]] == [
        1024 / 84096,
        128 / 84096,
    ]
    assert result.summary["mac_share"] == {"net": 1152 / 84096}
    assert "98.6%" in result.findings[0].message


LOOP = """
    a = Conv(x, w)
    y = Loop(n, go, a) <body = inner (int64 i, bool c, float[1,4,8,8] v)
                                  => (bool d, float[1,4,8,8] u) {
        d = Identity(c)
        u = Conv(v, w)
    }>
"""
SELECTED = """
    a = Conv(x, w) i = NonZero(a) f = Cast<to=1>(i) y = MatMul(square, f)
"""


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Tanh(x)", "convolution"),
        (LOOP, "^y: .*Loop"),
        (SELECTED, "^y: .*shape.*MatMul"),
        ("y = com.microsoft.FusedMatMul(x, x)", "^y: .*FusedMatMul.*com.microsoft"),
    ],
)
def test_a_share_that_cannot_be_counted_is_null_with_the_reason(body, reason):
    result = deploy(graph(body, n=np.int64(2), go=np.bool_(True), square=(4, 4)))

    assert row(result, "coverage")["mac_share"] is None
    assert re.search(reason, row(result, "coverage")["reason"])
