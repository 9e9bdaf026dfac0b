"""The pretrained models that the benchmarks measure, their data, and the fault planted in one."""

from __future__ import annotations

import copy
import logging
import os
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import pipeline
from pipeline.core import configs
from pipeline.data.batch import Data
from pipeline.data.splits import without
from pipeline.models import hub
from pipeline.models.graph.model import GraphModel
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.recipe import Recipe

BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
OUTLIER_GAIN = 64
SAMPLES = 64


@dataclass(frozen=True)
class Subject:
    """The three sets of samples share none."""

    name: str
    network: Any
    calibration: Data
    search: Data
    held_out: Data

    def calibrated(self) -> GraphModel:
        """Plainly, since the default recipe would mend a planted fault."""
        recipe = configs.read_entry("recipe", "minmax")
        model = pipeline.load_model(self.network)
        return calibrate(model, self.calibration, Recipe.model_validate(recipe))


def keep_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def data_folder() -> Path:
    if not (folder := os.environ.get("BENCH_DATA")):
        sys.exit("Name the folder of public data that docs/benchmarks.md describes: DATA=FOLDER")
    return Path(folder).absolute()


def three_parts(data: Data) -> tuple[Data, Data, Data]:
    """Samples in a random order, of which 64 calibrate and 64 are searched on."""
    torch.manual_seed(0)
    rest = data.shuffled()
    one, other = (replace(rest, indices=rest.indices[n : n + SAMPLES]) for n in (0, SAMPLES))
    return one, other, without(without(rest, one), other)


def head(data: Data, samples: int) -> Data:
    return replace(data, indices=data.indices[:samples])


def resnet18() -> Subject:
    return of_images("ResNet-18", "resnet18.a1_in1k")


def distilbert() -> Subject:
    name = configs.read_entry("model", "distilbert")["name"]
    return of_hub("DistilBERT", name, "sst2/dev.tsv", label="label")


def of_images(name: str, timm_name: str) -> Subject:
    network = hub.timm(timm_name)
    photos = pipeline.load_data(data_folder() / "imagenet", model=network, batch_size=8)
    return Subject(name, network, *three_parts(photos))


def of_hub(name: str, hub_name: str, file: str, **options: Any) -> Subject:
    network = hub.huggingface(hub_name)
    texts = pipeline.load_data(data_folder() / file, model=network, batch_size=8, **options)
    return Subject(name, network, *three_parts(texts))


@torch.no_grad()
def with_outlier_channel(resnet: Subject, path: str) -> Subject:
    """Scale one channel up and the next conv's input down, which keeps the float output."""
    faulty = copy.deepcopy(resnet.network)
    block: Any = faulty.get_submodule(path)
    peaks = []
    with block.act1.register_forward_hook(lambda _, __, out: peaks.append(out.amax((0, 2, 3)))):
        faulty(*resnet.calibration.first().inputs)
    strongest = peaks[0].argmax()
    block.bn1.weight[strongest] *= OUTLIER_GAIN
    block.bn1.bias[strongest] *= OUTLIER_GAIN
    block.conv2.weight[:, strongest] /= OUTLIER_GAIN
    return replace(resnet, name=f"outlier in {path}", network=faulty)
