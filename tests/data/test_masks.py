import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torch import nn
from torchvision.transforms.functional import to_tensor

from pipeline import InputError, evaluate, load_data
from tests.helpers import row

CLASSES = np.array([[0, 1, 2, 0], [2, 2, 1, 0]], np.uint8).repeat(16, 0).repeat(16, 1)
PHOTO = Image.fromarray(255 * np.eye(3, dtype=np.uint8)[CLASSES])  # a channel for each class
MASK = Image.fromarray(CLASSES)
COLOURS = ["#ff0000", "#00ff00", "#0000ff"]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def read(root, mask=MASK, photo=PHOTO, name="masks/a.png", **options):
    save(root / "images/a.png", photo, exif=photo.getexif())
    save(root / name, mask)
    options = {"preprocess": {"size": [32, 64]}, "label": "masks"} | options
    return load_data(root / "images", **options)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (MASK, {}, CLASSES),
        (MASK.convert("RGB"), {}, CLASSES),
        (MASK.convert("LA"), {}, CLASSES),
        (MASK.resize((32, 16), Image.Resampling.NEAREST), {}, CLASSES),
        (with_palette(CLASSES, [0, 0, 0, 128, 0, 0, 128, 128, 128]), {}, CLASSES),
        (with_palette(2 - CLASSES, [2, 2, 2, 1, 1, 1, 0, 0, 0]), {}, CLASSES),
        (Image.fromarray(300 * CLASSES.astype(np.uint16)), {}, 300 * CLASSES.astype(int)),
        (Image.fromarray(np.uint8([0, 0, 0, 255]) * (CLASSES == 1)[..., None]), {}, CLASSES == 1),
        (Image.fromarray(CLASSES == 1), {}, CLASSES == 1),
        (MASK.point(lambda it: 255 * (it == 1)), {}, CLASSES == 1),
        (MASK.point(lambda it: 255 if it == 2 else it), {}, np.choose(CLASSES, [0, 1, -1])),
        (MASK, {"ignore_label": 0}, np.choose(CLASSES, [-1, 1, 2])),
        (MASK.point(lambda it: [0, 128, 255][it % 3]), {"classes": [0, 128, 255]}, CLASSES),
        (PHOTO, {"classes": COLOURS}, CLASSES),
    ],
)
def test_masks_are_read_as_people_save_them(tmp_path, mask, options, expected):
    assert read(tmp_path, mask, **options).first().labels[0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "preprocess",
    [
        {"size": 24, "resize": 32, "interpolation": "nearest"},
        {"size": [16, 16], "interpolation": "nearest"},
        lambda it: to_tensor(ImageOps.pad(it, (32, 32), Image.Resampling.NEAREST)),
    ],
)
def test_a_mask_is_moved_as_its_image_is(tmp_path, preprocess):
    result = evaluate(nn.Identity(), read(tmp_path, preprocess=preprocess))

    assert (result.summary["task"], row(result, "scores")["miou"]) == ("segmentation", 1)


@pytest.mark.parametrize("is_upright", [True, False])
def test_the_mask_of_a_turned_photo_is_upright_or_turned_alike(tmp_path, is_upright):
    photo, mask = (it.transpose(Image.Transpose.ROTATE_90) for it in (PHOTO, MASK))
    photo.getexif()[ExifTags.Base.Orientation] = 6

    batch = read(tmp_path, MASK if is_upright else mask, photo).first()

    assert batch.labels.equal(batch.inputs[0].argmax(1))
    assert batch.labels[0].tolist() == CLASSES.tolist()


@pytest.mark.parametrize("name", ["A_mask.png", "mask_a.gif", "a.png.png", "a-seg.tif"])
def test_masks_are_paired_by_name_and_an_image_without_one_is_left_out(tmp_path, name):
    save(tmp_path / "images/b.png", PHOTO)

    data = read(tmp_path, name=f"masks/{name}")

    assert data.samples == 1 and data.first().labels[0].tolist() == CLASSES.tolist()
    assert any("b.png" in note for note in data.notes)


def test_subfolders_tell_masks_of_one_name_apart(tmp_path):
    for number, folder in enumerate("xy"):
        save(tmp_path / "images" / folder / "a.png", PHOTO)
        save(tmp_path / "masks" / folder / "a.png", Image.new("L", PHOTO.size, number))

    data = load_data(tmp_path, label="masks", preprocess={"size": 32})

    assert data.first().labels.amax((1, 2)).tolist() == [0, 1]


@pytest.mark.parametrize(("name", "label"), [("masks/a.png", "masks"), ("a_mask.png", "")])
def test_masks_among_the_images_are_neither_samples_nor_a_class(tmp_path, name, label):
    save(tmp_path / "a.png", PHOTO)
    save(tmp_path / name, MASK)

    plain, labelled = (
        load_data(tmp_path, label=it, preprocess={"size": 32})
        for it in (None, str(tmp_path / label))
    )

    assert (plain.samples, plain.labelled) == (1, False)
    assert labelled.first().labels.shape == torch.Size([1, 32, 32])


def test_a_class_that_is_called_mask_stays_one(tmp_path):
    for name in ("mask/1.png", "plain/1.png"):
        save(tmp_path / name, Image.radial_gradient("L"))

    assert load_data(tmp_path, preprocess={"size": 8}).first().labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mask": PHOTO}, "#00ff00"),
        ({"mask": PHOTO, "classes": COLOURS[:2]}, "#0000ff"),
        ({"mask": MASK.resize((32, 32))}, "32×32"),
        ({"name": "masks/other.png"}, r"other\.png"),
        ({"name": "masks/a.jpg"}, "JPEG"),
    ],
)
def test_masks_that_do_not_fit_are_refused(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, **options).first()
