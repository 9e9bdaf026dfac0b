"""A float ONNX model in which one layer is known to matter most."""

import torch
from torch import nn

from tests import networks, onnx_tools


def branches(path):
    """Three layers alike, of which `b` counts thirty times as much."""
    torch.manual_seed(0)
    parts = {name: nn.Linear(128, 128) for name in "abc"}
    module = networks.Forward(lambda m, x: m.a(x) + 30 * m.b(x).tanh() + m.c(x), **parts)
    return onnx_tools.export(module.eval(), {"x": torch.randn(2, 128)}, path)
