"""On pretrained ResNet-18: simulation against real kernels, and what the thresholds catch."""

from __future__ import annotations

import copy
import logging
import warnings
from typing import Any

import timm
import torch
from torch import nn

import pipeline
from pipeline import configs
from pipeline.data.batch import Data
from pipeline.examples import photos
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe

RECIPES: dict[str, dict[str, Any]] = {
    "default": configs.read_entry("recipe", "default"),
    "full_range": configs.read_entry("recipe", "full_range"),
    "full range, asymmetric": {"weights": {"range": "full", "symmetric": False}},
    "per tensor": {"weights": {"per_channel": False}},
}
BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
OUTLIER_GAIN = 64


def crops(split: Any, limit: int | None = None) -> Data:
    torch.manual_seed(0)
    return pipeline.load_data(photos.crops(), split=split, batch_size=8, limit=limit)


def compare_recipes(network: nn.Module, calibration: Data, held_out: Data) -> None:
    print("recipe: output SQNR simulated, and on real kernels")
    model = pipeline.load_model(network)
    for name, options in RECIPES.items():
        simulated = calibrate(model, calibration, Recipe.model_validate(options))
        models = [model, simulated, to_onnx(simulated, calibration)]
        _, first, second = pipeline.evaluate(models, held_out).tables["scores"]
        print(f"  {name}: {first['sqnr_db']:.1f} dB, {second['sqnr_db']:.1f} dB", flush=True)


@torch.no_grad()
def with_outlier_channel(network: nn.Module, path: str, data: Data) -> nn.Module:
    """Scale one channel up and the next conv's input down, which keeps the float output."""
    faulty = copy.deepcopy(network)
    block: Any = faulty.get_submodule(path)
    peaks = []
    with block.act1.register_forward_hook(lambda _, __, out: peaks.append(out.amax((0, 2, 3)))):
        faulty(*data.first().inputs)
    strongest = peaks[0].argmax()
    block.bn1.weight[strongest] *= OUTLIER_GAIN
    block.bn1.bias[strongest] *= OUTLIER_GAIN
    block.conv2.weight[:, strongest] /= OUTLIER_GAIN
    return faulty


def show_thresholds(name: str, network: nn.Module, calibration: Data, held_out: Data) -> None:
    model = pipeline.load_model(network)
    simulated = calibrate(model, calibration, Recipe())
    result = pipeline.featuremap_similarity([model, simulated], held_out)
    lowest = [
        min(row[column] for row in result.tables["layers"] if row[column] is not None)
        for column in ("local_sqnr_db", "local_channel_sqnr_db", "sqnr_db")
    ]
    flagged = [finding.layer for finding in result.findings]
    print(f"  {name}: {', '.join(f'{value:.1f} dB' for value in lowest)}; {flagged}")
    checked = pipeline.check_quantizers([simulated], held_out)
    peak = max(row["peak_ratio"] or 0 for row in checked.tables["quantizers"])
    faults = [(finding.code, finding.layer) for finding in checked.findings]
    print(f"    highest peak ratio {peak:.1f}; {faults}", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    calibration, few = crops("calibration"), crops("eval", limit=16)
    compare_recipes(network, calibration, crops("eval"))
    print("model: lowest local, median-channel and accumulated SQNR; layers flagged")
    show_thresholds("healthy", network, calibration, few)
    for path in BLOCKS:
        faulty = with_outlier_channel(network, path, calibration)
        show_thresholds(f"outlier in {path}", faulty, calibration, few)


if __name__ == "__main__":
    main()
