"""Small but real versions of the files that the manual's examples take for the reader's own."""

import csv
import itertools
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper
from onnxruntime import quantization
from PIL import Image

from pipeline.runtimes.openvino.library import core, openvino
from tests.manual.pages import ROOT, example
from tests.speech_models import write_clips
from tests.told_detectors import coco, save_images

MY_NET = """
from collections import OrderedDict

from torch import nn


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def build(width=8):
    return named(
        stem=named(conv=nn.Conv2d(3, width, 3), relu=nn.ReLU()),
        head=named(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(width, 4, False)),
    )
"""
# What the manual tells the reader to save, and where.
SAVED = {
    "configs/experiment/mine.yaml": ("extending", "yaml"),
    "configs/hydra/launcher/cluster.yaml": ("ci", "yaml"),
    "my_checks.py": ("extending", "python", 1),
}


def write_files(folder):
    texts = {"my_net.py": MY_NET} | {path: example(*block) for path, block in SAVED.items()}
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "docs").mkdir()
    rows = (ROOT / "pipeline/examples/sentences.tsv").read_text(encoding="utf-8").splitlines()
    sentences = "\n".join(row.partition("\t")[2] for row in rows[1:])
    for name in ("sentences.txt", "text.txt"):
        (folder / name).write_text(sentences, encoding="utf-8")
    shutil.copy(ROOT / "pipeline/examples/sentences.tsv", folder / "reviews.tsv")
    _write_pairs(folder, sentences.splitlines())
    _write_tags(folder)

    torch.manual_seed(0)
    net = runpy.run_path(folder / "my_net.py")["build"]().eval()
    x = torch.randn(64, 3, 8, 8) + torch.randn(64, 3, 1, 1)
    torch.save(net.state_dict(), folder / "best.pt")
    np.savez(folder / "x.npz", x=x.numpy(), y=net(x).argmax(1).numpy())
    onnx.save(_as_onnx(net), folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", _OneBatch(x))
    openvino().save_model(core().read_model(folder / "int8.onnx"), folder / "int8.xml")

    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)
    (folder / "imagenet/val/n01440764").mkdir(parents=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"imagenet/val/n01440764/{number}.png")
    _write_boxes(folder)
    _write_masks(folder, pixels)
    write_clips(folder / "other_clips", [1.0, 1.5], seed=1)
    (write_clips(folder / "clips", [1.0]) / "transcripts.tsv").write_text("file\ttext\n0.wav\toh\n")


def _write_pairs(folder, texts):
    """Each with the number of words that its texts share."""
    pairs = [(a, b, len({*a.split()} & {*b.split()})) for a, b in itertools.pairwise(texts)]
    with (folder / "dev.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(pairs)


def _write_tags(folder):
    places = itertools.product(("Anna", "Peter", "Maria", "John"), ("Paris", "Rome", "Oslo"))
    tags = ["B-PER", "O", "B-LOC"]
    rows = (json.dumps({"tokens": [who, "left", town], "ner_tags": tags}) for who, town in places)
    (folder / "dev.jsonl").write_text("\n".join(rows), encoding="utf-8")


def _write_masks(folder, pixels):
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = transformers.SegformerConfig(num_labels=2, decoder_hidden_size=8, **sizes)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(folder / "segformer")
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    processor.save_pretrained(folder / "segformer")
    for kind, images in (("images", pixels), ("masks", pixels[..., 0] // 128)):
        (folder / "val" / kind).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(image).save(folder / f"val/{kind}/{number}.png")


def _write_boxes(folder):
    save_images(folder / "coco/val2017", 4)
    labels = coco([[(8, 8, 32, 32, 1)]] * 4, {1: "person"})
    (folder / "coco/instances_val2017.json").write_text(json.dumps(labels), encoding="utf-8")


def supply_reports(arguments):
    """A stored report, with a tuned recipe, wherever a command reads one that is not there."""
    for argument in arguments:
        named = re.search(r"[\w/]+/v\d{4}|^baseline$", argument)
        if named and not (folder := Path(named[0])).exists():
            shutil.copytree(ROOT / "tests/report/stored/tiny/v0001", folder)
            shutil.copy(ROOT / "conf/recipe/default.yaml", folder / "stages/tuned/recipe.yaml")


class _OneBatch(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = [{"x": x.numpy()}]

    def get_next(self):
        return self.left.pop() if self.left else None


def _as_onnx(net):
    """As another exporter would write it, with nodes named by their position."""
    weights = net.state_dict() | {"head.fc.weight": net.head.fc.weight.detach().T}
    nodes = [
        helper.make_node("Conv", ["x", "stem.conv.weight", "stem.conv.bias"], ["a"], "Conv_0"),
        helper.make_node("Relu", ["a"], ["b"], "Relu_1"),
        helper.make_node("GlobalAveragePool", ["b"], ["c"], "GlobalAveragePool_2"),
        helper.make_node("Flatten", ["c"], ["d"], "Flatten_3"),
        helper.make_node("MatMul", ["d", "head.fc.weight"], ["logits"], "MatMul_7"),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 8, 8])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 4])],
        [numpy_helper.from_array(value.numpy(), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
