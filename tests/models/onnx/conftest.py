from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests import networks, onnx_tools


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = networks.conv(bias=False), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = networks.conv(), nn.BatchNorm2d(4)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + x)


class Mixer(nn.Module):
    """Attention written out, with square linears that a missed transpose would not betray."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(4, 4) for _ in range(3))
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        scores = self.query(x) @ self.key(x).transpose(1, 2)
        return self.norm(x + scores.softmax(-1) @ self.value(x))


class Hybrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(networks.conv(), nn.ReLU6())
        self.stages = nn.Sequential(Residual())
        self.mixers = nn.ModuleList([Mixer()])
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        tokens = self.stages(self.stem(x)).flatten(2).transpose(1, 2)
        return self.fc(self.mixers[0](tokens)[:, 0])


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """`file(exporter, how)` is the model as ONNX; see `onnx_tools.quantize` for `how`."""
    module, inputs = networks.build(Hybrid), {"x": networks.images()}
    torch.nn.init.uniform_(module.mixers[0].norm.weight, 0.5, 1.5)
    folder, made = tmp_path_factory.mktemp("hybrid"), {}

    def file(exporter, how=""):
        if (exporter, how) not in made:
            made[exporter, how] = (
                onnx_tools.quantize(file(exporter), inputs, how)
                if how
                else onnx_tools.export(module, inputs, folder / f"{exporter}.onnx", exporter)
            )
        return made[exporter, how]

    return SimpleNamespace(module=module, inputs=inputs, file=file)
