"""The digits network with three faults, all planted on purpose.

`block1` has an outlier channel, `block2` calls one ReLU module twice, and an `erf` between the two
is an operator that the BPU targets lack.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.examples import digits

_OUTLIER_GAIN = 64
_EPOCHS, _BATCH_SIZE, _PEAK_LR = 6, 32, 0.01
# Each split takes these positions of every twenty images, so no stage scores on training images.
_SPLITS = {"train": range(12), "calibration": range(12, 15), "eval": range(15, 20)}


class TroubledNet(digits.DigitsNet):
    def __init__(self) -> None:
        super().__init__()
        self.block2.relu2 = self.block2.relu1

    def forward(self, image: Tensor) -> Tensor:
        features = torch.erf(self.block1(self.stem(image)))
        return self.fc(self.pool(self.block2(features)).flatten(1))


def samples(split: str = "all") -> dict[str, Tensor]:
    everything = digits.samples()
    places = torch.arange(len(everything["digit"])) % 20
    kept = torch.isin(places, torch.tensor(_SPLITS.get(split, range(20))))
    return {name: tensor[kept] for name, tensor in everything.items()}


def network() -> TroubledNet:
    """The trained network. It is trained here, because the outlier must be planted afterwards."""
    model, data = TroubledNet(), samples("train")
    orders = (torch.randperm(len(data["digit"])) for _ in range(_EPOCHS))
    batches = [rows for order in orders for rows in order.split(_BATCH_SIZE)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LR, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(data["image"][rows]), data["digit"][rows]).backward()
        optimizer.step()
        schedule.step()
    _plant_outlier(model.eval(), data["image"])
    return model


@torch.no_grad()
def _plant_outlier(model: TroubledNet, images: Tensor) -> None:
    """One channel grows and the weights that read it shrink, so the float output is unchanged."""
    block = model.block1
    strongest = block.bn1(block.conv1(model.stem(images))).amax((0, 2, 3)).argmax()
    block.bn1.weight[strongest] *= _OUTLIER_GAIN
    block.bn1.bias[strongest] *= _OUTLIER_GAIN
    block.conv2.weight[:, strongest] /= _OUTLIER_GAIN
