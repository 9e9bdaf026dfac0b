"""A residual network of any depth. Its tensors are tiny, so that bookkeeping is what costs."""

from __future__ import annotations

import torch
from torch import Tensor, nn

CHANNELS, LAYERS_IN_A_BLOCK = 8, 4


class Block(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.norm = nn.BatchNorm2d(CHANNELS)
        self.relu = nn.ReLU()
        nn.init.constant_(self.norm.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.relu(self.norm(self.conv(x)))


def build(layers: int) -> nn.Module:
    count = layers // LAYERS_IN_A_BLOCK
    blocks = [Block(count**-0.5) for _ in range(count)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, 10))


def samples() -> list[Tensor]:
    return list(torch.randn(64, CHANNELS, 8, 8).split(16))
