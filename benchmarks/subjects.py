"""The pretrained models that the benchmarks measure, their data, and the fault planted in one."""

from __future__ import annotations

import copy
import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

import timm
import torch

import pipeline
from pipeline.core import configs
from pipeline.data.batch import Data
from pipeline.examples import photos, sentences
from pipeline.models import hub
from pipeline.models.graph.model import GraphModel
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.recipe import Recipe

BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
OUTLIER_GAIN = 64
SEARCH_SAMPLES = 64


@dataclass(frozen=True)
class Subject:
    """The three sets of samples share none."""

    name: str
    network: Any
    calibration: Data
    search: Data
    held_out: Data

    def calibrated(self, **changes: Any) -> GraphModel:
        """By the default recipe, with these changes."""
        recipe = configs.merged(configs.read_entry("recipe", "default"), changes)
        model = pipeline.load_model(self.network)
        return calibrate(model, self.calibration, Recipe.model_validate(recipe))


def keep_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def crops(split: Any, limit: int | None = None) -> Data:
    torch.manual_seed(0)
    return pipeline.load_data(photos.crops(), split=split, batch_size=8, limit=limit)


def resnet18() -> Subject:
    return of_images("ResNet-18", "resnet18.a1_in1k")


def distilbert() -> Subject:
    return of_sentences(
        "DistilBERT", configs.read_entry("model", "distilbert")["name"], "sentiment"
    )


def of_images(name: str, timm_name: str) -> Subject:
    network = timm.create_model(timm_name, pretrained=True).eval()
    parts = crops("calibration"), crops("train", SEARCH_SAMPLES), crops("eval")
    return Subject(name, network, *parts)


def of_sentences(name: str, hub_name: str, label: str | None = None) -> Subject:
    network = hub.huggingface(hub_name)

    def reviews(split: Any, limit: int | None = None) -> Data:
        options: dict[str, Any] = {"label": label, "max_length": 32, "batch_size": 8}
        return pipeline.load_data(
            sentences.reviews(), model=network, split=split, limit=limit, **options
        )

    parts = reviews("calibration"), reviews("train", SEARCH_SAMPLES), reviews("eval")
    return Subject(name, network, *parts)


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
