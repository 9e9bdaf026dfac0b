"""The default recipe on pretrained models and real held-out data, beside its peers.

It prints a Markdown table. Each model's files are scored and timed together, on one thread.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from peer_runs import run_peer, save_inputs
from subjects import SAMPLES, Subject, data_folder, distilbert, keep_quiet, of_hub, of_images
from task_scores import DETR, MINILM, spoken

import pipeline
from pipeline.data.batch import Data
from pipeline.models import hub
from pipeline.quantize.onnx_export import to_onnx

IMAGE_MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "MobileNetV3-L": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "DeiT-tiny": "deit_tiny_patch16_224.fb_in1k",
}
COLUMNS = "model", "made by", "scores", "SQNR", "MB", "size", "speed", "CPU time to make"


class Entries:
    """The files of one model, and the CPU seconds that each took to make."""

    def __init__(self, subject: Subject, folder: Path, source: Path | None = None) -> None:
        self.subject, self.folder, self.seconds = subject, folder, dict[str, float]()
        if source is None:
            exported = to_onnx(pipeline.load_model(subject.network), subject.calibration)
            source = exported.save(folder / "float.onnx")
        self.files = {"float": source}

    def quantize(self, *recipes: str) -> Entries:
        for recipe in recipes:
            started = time.process_time()
            made = pipeline.quantize(self.files["float"], self.subject.calibration, recipe=recipe)
            self.files[f"`{recipe}`"] = made.model.save(self.folder / f"{recipe}.onnx")
            self.seconds[f"`{recipe}`"] = time.process_time() - started
        return self

    def show(self) -> None:
        """Nothing is searched for, so the samples of a search are scored too."""
        parts, files = (self.subject.search, self.subject.held_out), self.files
        indices = dict.fromkeys(index for part in parts for index in part.indices)
        data = replace(self.subject.held_out, indices=list(indices))
        scored = pipeline.evaluate(files, data).tables
        timings = pipeline.latency(files, data, batch_size=1, threads=1).tables["timings"]
        for name, score, timing in zip(files, scored["scores"], timings, strict=True):
            own = (row for row in scored["metrics"] if row["model"] == name)
            scores = ", ".join(
                f"{row['metric']} {row['value']:.4f}"
                for row in own
                if row["metric"] not in ("sqnr_db", "f1") and row["value"] is not None
            )
            size, whole = (files[each].stat().st_size for each in (name, "float"))
            cells = [self.subject.name, name, scores, "", f"{size / 1e6:.1f}", "", "", ""]
            if name != "float":
                cells[3], cells[5] = f"{score['sqnr_db']:.1f} dB", f"{size / whole:.2f}×"
                low, speed, high = (timing[f"speedup{end}"] for end in ("_low", "", "_high"))
                cells[6] = f"{speed:.2f}× ({low:.2f} to {high:.2f})"
                cells[7] = f"{self.seconds[name]:.0f} s" if name in self.seconds else ""
            show_row(cells)


def show_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def export_for_peers(subject: Subject, path: Path) -> None:
    """By torch's TorchScript exporter, which is what they expect."""
    torch.onnx.export(
        subject.network,
        subject.calibration.first().inputs,
        path,
        dynamo=False,
        opset_version=17,
        input_names=["x"],
        output_names=["logits"],
        dynamic_axes={"x": {0: "batch"}, "logits": {0: "batch"}},
    )


def images(name: str, folder: Path, peers: str | None) -> Entries:
    subject, source = of_images(name, IMAGE_MODELS[name]), folder / "float.onnx"
    export_for_peers(subject, source)
    entries = Entries(subject, folder, source).quantize("default", "integer")
    if peers:
        save_inputs(subject.calibration, ["x"], folder / "calibration.npz")
        seconds = run_peer(peers, "defaults", folder) or {}
        entries.seconds |= seconds
        entries.files |= {tool: folder / f"{tool}.onnx" for tool in seconds}
    return entries


def minilm(folder: Path, peers: str | None) -> Entries:
    subject = of_hub("all-MiniLM-L6-v2", MINILM, "stsb/dev.csv", text=0)
    entries = Entries(subject, folder).quantize("default", "dynamic")
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    entries.files["Xenova"] = Path(file)
    return entries


def sentiment(folder: Path, peers: str | None) -> Entries:
    return Entries(distilbert(), folder).quantize("default", "minmax")


def detr(folder: Path, peers: str | None) -> Entries:
    network, coco = hub.huggingface(DETR), data_folder() / "coco"
    load = partial(pipeline.load_data, model=network, image_size=400, batch_size=1)
    scored = load(coco / "val2017", label=str(coco / "instances_val2017.json"))
    return apart("DETR", network, load(data_folder() / "imagenet", limit=SAMPLES), scored, folder)


def wav2vec2(folder: Path, peers: str | None) -> Entries:
    network = hub.huggingface("facebook/wav2vec2-base-960h")
    load = partial(pipeline.load_data, model=network, batch_size=1)
    scored = load(data_folder() / "speech", label="transcripts.tsv")
    return apart("wav2vec2", network, load(spoken(data_folder(), folder, SAMPLES)), scored, folder)


def apart(name: str, network: Any, calibration: Data, scored: Data, folder: Path) -> Entries:
    """For labelled sets so small that other samples must calibrate."""
    return Entries(Subject(name, network, calibration, scored, scored), folder).quantize("default")


CASES: dict[str, Callable[[Path, str | None], Entries]] = {
    **{name: partial(images, name) for name in IMAGE_MODELS},
    "MiniLM": minilm,
    "DistilBERT": sentiment,
    "DETR": detr,
    "wav2vec2": wav2vec2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--peers", metavar="PYTHON", help="of an environment that has NNCF")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    keep_quiet()
    torch.set_num_threads(1)  # a waiting thread spins, and would count as CPU time
    show_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder), options.peers).show()


if __name__ == "__main__":
    main()
