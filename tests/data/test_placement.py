import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from pipeline import InputError, load_data

as_tensor = transforms.ToTensor()


def letterbox(image):
    return as_tensor(ImageOps.pad(image, (64, 64), Image.Resampling.NEAREST, color=(114,) * 3))


def standardised(image):
    pixels = as_tensor(image.resize((50, 30)))
    return (pixels - pixels.mean()) / pixels.std()


def placement(folder, preprocess):
    noise = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
    Image.fromarray(noise).save(folder / "a.png")
    return load_data(folder, preprocess=preprocess).source.placement(0)


@pytest.mark.parametrize(
    ("preprocess", "corners", "content"),
    [
        ({"size": [30, 50]}, [0, 0, 50, 30], [0, 0, 50, 30]),
        ({"size": 32, "resize": 40, "mean": 0.5}, [-24, -4, 56, 36], [0, 0, 32, 32]),
        ({"size": 300, "layout": "nhwc", "dtype": "uint8"}, [-150, 0, 450, 300], [0, 0, 300, 300]),
        ({"size": 32, "channels": 1, "interpolation": "lanczos"}, [-16, 0, 48, 32], [0, 0, 32, 32]),
        (letterbox, [0, 16, 64, 48], [0, 16, 64, 48]),
        (standardised, [0, 0, 50, 30], [0, 0, 50, 30]),
        (lambda it: as_tensor(it)[:, 30:70, 80:120], [-80, -30, 120, 70], [0, 0, 40, 40]),
    ],
)
def test_an_image_is_found_in_its_input(tmp_path, preprocess, corners, content):
    found, whole = placement(tmp_path, preprocess), torch.tensor([0.0, 0, 200, 100])

    assert found.to_input(whole).tolist() == pytest.approx(corners, abs=1e-4)
    assert found.to_original(found.to_input(whole)).tolist() == pytest.approx(whole, abs=1e-4)
    assert found.content.tolist() == pytest.approx(content, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        ImageOps.mirror,
        ImageOps.flip,
        lambda it: it.transpose(Image.Transpose.TRANSPOSE),
        lambda it: it.rotate(20),
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(90),
    ],
)
def test_a_transform_that_flips_turns_or_is_random_is_refused(tmp_path, change):
    with pytest.raises(InputError, match=r"data\.preprocess"):
        placement(tmp_path, lambda it: as_tensor(change(it)))
