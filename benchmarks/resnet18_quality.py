"""On pretrained ResNet-18: simulation against real kernels, and what the thresholds catch."""

from __future__ import annotations

from typing import Any

from subjects import BLOCKS, Subject, crops, keep_quiet, resnet18, with_outlier_channel

import pipeline
from pipeline.data.batch import Data
from pipeline.quantize.onnx_export import to_onnx

UNCORRECTED: dict[str, Any] = {"bias_correction": False}
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "compensated rounding": {"rounding": "compensated"},
    "uncorrected": UNCORRECTED,
    "uncorrected, full range": UNCORRECTED | {"range": "full"},
    "uncorrected, full range, asymmetric": UNCORRECTED | {"range": "full", "symmetric": False},
    "uncorrected, per tensor": UNCORRECTED | {"per_channel": False},
}


def compare_recipes(subject: Subject) -> None:
    print("weights: output SQNR simulated, and on real kernels")
    for name, weights in RECIPES.items():
        simulated = subject.calibrated(weights=weights)
        models = [subject.network, simulated, to_onnx(simulated, subject.calibration)]
        _, first, second = pipeline.evaluate(models, subject.held_out).tables["scores"]
        print(f"  {name}: {first['sqnr_db']:.1f} dB, {second['sqnr_db']:.1f} dB", flush=True)


def show_thresholds(subject: Subject, data: Data) -> None:
    simulated = subject.calibrated()
    result = pipeline.featuremap_similarity([subject.network, simulated], data)
    lowest = [
        min(row[column] for row in result.tables["layers"] if row[column] is not None)
        for column in ("local_sqnr_db", "local_channel_sqnr_db", "sqnr_db")
    ]
    flagged = [finding.layer for finding in result.findings]
    print(f"  {subject.name}: {', '.join(f'{value:.1f} dB' for value in lowest)}; {flagged}")
    checked = pipeline.check_quantizers([simulated], data)
    peak = max(row["peak_ratio"] or 0 for row in checked.tables["quantizers"])
    faults = [(finding.code, finding.layer) for finding in checked.findings]
    print(f"    highest peak ratio {peak:.1f}; {faults}", flush=True)


def main() -> None:
    keep_quiet()
    healthy, few = resnet18(), crops("eval", limit=16)
    compare_recipes(healthy)
    print("model: lowest local, median-channel and accumulated SQNR; layers flagged")
    show_thresholds(healthy, few)
    for path in BLOCKS:
        show_thresholds(with_outlier_channel(healthy, path), few)


if __name__ == "__main__":
    main()
