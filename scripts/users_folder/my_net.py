"""A user's own model and data. Run it to write the checkpoint and the files."""

import wave
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Net(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Linear(width, 4)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).mean((2, 3)))


class Boxes(nn.Module):
    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        scores = images.flatten(1)[:, :2]
        return {"boxes": scores[..., None] * torch.arange(4), "scores": scores}


class Noise(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(index))


def loader() -> DataLoader[torch.Tensor]:
    """Where workers are spawned, as on macOS, each must import this module again."""
    return DataLoader(Noise(), batch_size=16, num_workers=1, persistent_workers=True)


if __name__ == "__main__":
    torch.save(Net(width=16).state_dict(), "best.pt")
    Image.new("RGB", (8, 8), "white").save("photo.png")
    Path("photo.txt").write_text("0 0.5 0.5 0.2 0.2", encoding="utf-8")
    with wave.open("clip.wav", "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(bytes(32000))
