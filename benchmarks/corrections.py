"""What bias correction and compensated rounding gain on five models, and what they cost."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from subjects import Subject, distilbert, keep_quiet, of_images, of_sentences, resnet18

import pipeline
from pipeline.quantize.fusion import fuse

WEIGHTS: dict[str, dict[str, Any]] = {
    "uncorrected": {"bias_correction": False},
    "default": {},
    "compensated": {"rounding": "compensated"},
}
SUBJECTS: list[Callable[[], Subject]] = [
    resnet18,
    partial(of_images, "ResNet-50", "resnet50.a1_in1k"),
    distilbert,
    partial(of_sentences, "MiniLM", "sentence-transformers/all-MiniLM-L6-v2"),
    partial(of_sentences, "DistilGPT2", "distilbert/distilgpt2"),
]


def show(subject: Subject) -> None:
    fused = fuse(pipeline.load_model(subject.network), subject.calibration)
    models: dict[str, Any] = {"float": fused}
    seconds = {}
    for name, weights in WEIGHTS.items():
        started = time.process_time()
        models[name] = replace(subject, network=fused).calibrated(weights=weights)
        seconds[name] = time.process_time() - started
    scores = pipeline.evaluate(models, subject.held_out).tables["scores"][1:]
    figures = (
        f"{row['model']} {row['sqnr_db']:.1f} dB in "
        f"{seconds[row['model']] / seconds['uncorrected']:.1f}× the time"
        for row in scores
    )
    print(f"{subject.name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    keep_quiet()
    torch.set_num_threads(1)  # a waiting thread spins, and would count as CPU time
    for make in SUBJECTS:
        show(make())
