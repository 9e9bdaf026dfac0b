"""A small residual network, and the handwritten digits that scikit-learn ships.

The digits are the test set of the UCI "Optical Recognition of Handwritten Digits" data,
by E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

_MAX_INK = 16


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu2 = nn.ReLU()
        self.shortcut = None
        if stride != 1 or inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
        return self.relu2(y + (x if self.shortcut is None else self.shortcut(x)))


class DigitsNet(nn.Module):
    example_input_array = torch.zeros(1, 1, 8, 8)  # gives data=random its shape

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.block1 = ResidualBlock(width, width, stride=1)
        self.block2 = ResidualBlock(width, 2 * width, stride=2)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(2 * width, 10)

    def forward(self, image: Tensor) -> Tensor:
        features = self.stem(image)
        if self.training:  # channels-last trains about 10% faster on a CPU
            features = features.contiguous(memory_format=torch.channels_last)
        return self.fc(self.pool(self.block2(self.block1(features))).flatten(1))


def samples() -> dict[str, Tensor]:
    """All 1,797 images, 1×8×8 in [0, 1], with their labels."""
    table = _table()
    images = torch.tensor(table[:, :-1] / _MAX_INK, dtype=torch.float32).view(-1, 1, 8, 8)
    return {"image": images, "digit": torch.tensor(table[:, -1], dtype=torch.int64)}


def _table() -> np.ndarray:
    """Rows of 64 pixels and a label. The file is read directly, as importing sklearn is slow."""
    spec = importlib.util.find_spec("sklearn")
    file = Path(spec.origin if spec and spec.origin else "").parent / "datasets/data/digits.csv.gz"
    if file.is_file():
        return np.loadtxt(file, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))
