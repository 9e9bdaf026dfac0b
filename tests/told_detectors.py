"""Detectors that give what a test tells them to, and folders of images with boxes."""

import json

import torch
from PIL import Image
from torch import nn

import pipeline
from tests.helpers import row

SIDE = 64


class Told(nn.Module):
    """An image is a plain colour, whose red value is its number. `shape` lays the outputs out."""

    def __init__(self, *tables, shape=None):
        super().__init__()
        self.tables, self.shape = [torch.as_tensor(it) for it in tables], shape

    def forward(self, images):
        numbers = (images[:, 0, SIDE // 2, SIDE // 2] * 255).round().long()
        parts = [it[numbers] for it in self.tables]
        return self.shape(*parts) if self.shape else parts[0]


def numbered(count):
    return (torch.arange(count) / 255)[:, None, None, None].expand(count, 3, SIDE, SIDE).clone()


def as_dicts(rows):
    """From rows of a box, a score and a class, in which a score of 0 is no detection."""
    kept = [it[it[:, 4] != 0] for it in rows]
    return [{"boxes": it[:, :4], "scores": it[:, 4], "labels": it[:, 5].long()} for it in kept]


def final(rows):
    return Told(torch.as_tensor(rows).float(), shape=as_dicts)


def scored(reference, other, data, **options):
    return pipeline.evaluate({"float": reference, "other": other}, data, **options)


def metric(result, name, model="other"):
    return row(result, "metrics", model=model, metric=name)


def save_images(folder, count, size=(SIDE, SIDE)):
    folder.mkdir(parents=True)
    for number in range(count):
        Image.new("RGB", size, (number, 0, 0)).save(folder / f"{number:03}.png")
    return folder


def coco(boxes, categories, size=(SIDE, SIDE)):
    """`boxes` has rows of left, top, width, height, category and perhaps iscrowd for each image."""
    rows = [(image, box) for image, own in enumerate(boxes) for box in own]
    return {
        "images": [
            {"id": 10 + it, "file_name": f"{it:03}.png", "width": size[0], "height": size[1]}
            for it in range(len(boxes))
        ],
        "annotations": [
            {"id": number, "image_id": 10 + image, "bbox": list(box[:4]), "category_id": box[4]}
            | {"iscrowd": int(box[5:] == (1,))}
            for number, (image, box) in enumerate(rows)
        ],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }


def labelled(folder, content, preprocess=None, **options):
    """Saves the images of a COCO file beside it."""
    first = content["images"][0]
    save_images(folder / "images", len(content["images"]), (first["width"], first["height"]))
    (folder / "boxes.json").write_text(json.dumps(content))
    preprocess = preprocess or {"size": [SIDE, SIDE]}
    return pipeline.load_data(
        folder / "images", label="boxes.json", preprocess=preprocess, **options
    )
