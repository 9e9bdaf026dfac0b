"""Where a plan for OpenVINO puts its quantizers."""

import torch
from torch import nn

import pipeline
from tests.helpers import row, rows
from tests.networks import Forward

CHANNELS = 16


def residual_with_one_loud_channel():
    """Channel 0 of the residual stream is 50 times the others, and its readers undo that."""
    first, inner, last = (nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False) for _ in range(3))
    with torch.no_grad():
        first.weight[0] *= 50
        inner.weight[0] *= 50
        inner.weight[:, 0] /= 50
        last.weight[:, 0] /= 50

    def forward(m, x):
        x = m.pool(m.first(x).relu())
        return m.last((m.inner(x) + x).relu())

    return Forward(forward, first=first, pool=nn.MaxPool2d(2), inner=inner, last=last).eval()


def test_a_residual_is_added_inside_the_conv_and_equalized_with_it():
    module, x = residual_with_one_loud_channel(), torch.randn(64, CHANNELS, 8, 8)

    made = pipeline.quantize(module, x, recipe="integer", runtime="openvino").model

    nodes = made.file.proto.graph.node
    writers = {name: node.op_type for node in nodes for name in node.output}
    ((add,), (pool,)) = ([it for it in nodes if it.op_type == op] for op in ("Add", "MaxPool"))
    assert sorted(writers[name] for name in add.input) == ["Conv", "DequantizeLinear"]
    assert writers[pool.input[0]] == "DequantizeLinear"
    assert {it["integer"] for it in rows(pipeline.kernels(made, x), "kernels")} <= {True, None}
    # With one range for all channels, the quiet ones would get 5 levels, which is about 20 dB.
    scores = pipeline.evaluate({"float": module, "int8": made}, torch.randn_like(x))
    assert row(scores, "scores", model="int8")["sqnr_db"] > 28
