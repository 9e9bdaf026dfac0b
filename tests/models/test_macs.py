import pytest

from pipeline.models.onnx.macs import UncountableError, count_macs

WORKED_BY_HAND = [
    # 8 × 4 × 4 outputs, each of 3 × 3 × 3 products
    ("Conv", [(1, 3, 6, 6), (8, 3, 3, 3), (8,)], (1, 8, 4, 4), 3456),
    # depthwise, two samples: 2 × 8 × 16 outputs of 9
    ("Conv", [(2, 8, 6, 6), (8, 1, 3, 3)], (2, 8, 4, 4), 2304),
    # 4 × 25 inputs, each spread over 6 × 2 × 2 outputs
    ("ConvTranspose", [(1, 4, 5, 5), (4, 6, 2, 2)], (1, 6, 10, 10), 2400),
    ("Gemm", [(2, 16), (10, 16)], (2, 10), 320),
    ("Gemm", [(16, 2), (16, 10)], (2, 10), 320),
    ("MatMul", [(2, 3, 5, 7), (7, 4)], (2, 3, 5, 4), 840),
    ("MatMul", [(5, 7), (6, 7, 4)], (6, 5, 4), 840),
    ("MatMul", [(7,), (7,)], (), 7),
    # 5 steps × 2 samples × 2 directions × 4 gates × 6 units × (3 inputs + 6 states)
    ("LSTM", [(5, 2, 3), (2, 24, 3), (2, 24, 6)], None, 4320),
    # 2 heads × 5 queries × 7 keys × (8 for the scores + 4 for the values)
    ("Attention", [(1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 4)], (1, 2, 5, 4), 840),
    ("Relu", [None], None, 0),
]


@pytest.mark.parametrize(("op_type", "inputs", "output", "expected"), WORKED_BY_HAND)
def test_macs(op_type, inputs, output, expected):
    assert count_macs(op_type, inputs, output) == expected


@pytest.mark.parametrize(
    ("equation", "inputs", "expected"),
    [
        ("bij, bjk -> bik", [(2, 3, 5), (2, 5, 7)], 210),
        ("...ij,...jk", [(4, 1, 3, 5), (2, 5, 7)], 840),
        ("ij->ji", [(3, 5)], 0),
    ],
)
def test_einsum(equation, inputs, expected):
    assert count_macs("Einsum", inputs, None, {"equation": equation}) == expected


def test_what_cannot_be_counted_says_why():
    with pytest.raises(UncountableError, match=r"shape.*MatMul.*run time"):
        count_macs("MatMul", [None, (4, 4)], None)
    with pytest.raises(UncountableError, match="Einsum"):
        count_macs("Einsum", [(2, 2)] * 3, (2, 2), {"equation": "ij,jk,kl->il"})
