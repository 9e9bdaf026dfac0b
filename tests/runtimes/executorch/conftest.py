"""One small network as a float and as a quantized program. Each is lowered once, when first run."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pipeline
from pipeline.shipping.source import deployed
from tests import networks
from tests.recipes import minmax


class Net(nn.Module):
    """XNNPACK has no `erf`, so it takes the layers before that one and those after it."""

    def __init__(self):
        super().__init__()
        self.stem, self.bn, self.relu = networks.conv(4, 16), nn.BatchNorm2d(16), nn.ReLU()
        self.conv = networks.conv(16, 16)
        self.erf = networks.Apply(torch.erf)
        self.fc = nn.Linear(16 * 8 * 8, 5)

    def forward(self, x):
        x = self.relu(self.bn(self.stem(x)))
        return self.fc(self.erf(self.conv(x) + x).flatten(1))


@pytest.fixture(scope="session")
def net():
    """The torch module, with its data. The programs take one sample at a time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = networks.settled(Net()).to(memory_format=torch.channels_last)
    return SimpleNamespace(
        module=module,
        model=pipeline.load_model(module),
        calibration=pipeline.load_data(networks.images(32, seed=2), batch_size=16),
        held_out=pipeline.load_data(networks.images(4, seed=3), batch_size=1),
    )


@pytest.fixture(scope="session")
def float_pte(net):
    return deployed(net.model, net.calibration, "executorch")


@pytest.fixture(scope="session")
def int8_pte(net, float_pte):
    recipe = minmax(overrides=[{"match": "fc", "activations": {"dynamic": True}}])
    return pipeline.quantize(float_pte, net.calibration, recipe=recipe).model
