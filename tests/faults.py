"""Small networks with one planted fault each, and recipes to quantize them by."""

import torch
from torch import nn

import pipeline
from pipeline.quantize.calibration import calibrate
from tests import networks
from tests.recipes import minmax


def quantized(module, data, **recipe):
    data = pipeline.load_data(data) if isinstance(data, torch.Tensor) else data
    return calibrate(pipeline.load_model(module), data, minmax(**recipe))


def chain(depth=4, width=16):
    """Blocks named `0`, `1`, ..., of a conv, a BatchNorm and a ReLU, and then a head."""
    blocks = [
        nn.Sequential(networks.conv(width if n else 4, width), nn.BatchNorm2d(width), nn.ReLU())
        for n in range(depth)
    ]
    return networks.build(lambda: nn.Sequential(*blocks, networks.conv(width, 6, 1)))


@torch.no_grad()
def with_outlier(module, block):
    """The strongest channel grows and its readers shrink, so the float output is unchanged."""
    channel = module[: block + 1](networks.images()).amax((0, 2, 3)).argmax()
    norm, reader, gain = module[block][1], module[block + 1], 64
    norm.weight[channel] *= gain
    norm.bias[channel] *= gain
    (reader[0] if isinstance(reader, nn.Sequential) else reader).weight[:, channel] /= gain
    return module


def features(count=64, width=16, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def mlp(*widths):
    layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.ReLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1]).eval()
