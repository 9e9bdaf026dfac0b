"""On ResNet-18: `memory`'s figures against memray, which sees every malloc and mmap."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import memray
import onnxruntime
import timm
import torch

import pipeline
from pipeline.examples import photos
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe


def heap_peak(call: Callable[[], Any]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "capture.bin"
        with memray.Tracker(path):
            call()
        return memray.FileReader(path).metadata.peak_memory


def session_call(content: bytes, images: torch.Tensor, pooled: bool) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = pooled
    session = onnxruntime.InferenceSession(content, options)
    return partial(session.run, None, {session.get_inputs()[0].name: images.numpy()})


def serve(content: bytes, images: torch.Tensor) -> None:
    """A default session from its start. Its memory pattern comes into use at the second run."""
    call = session_call(content, images, pooled=True)
    for _ in range(5):
        call()


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    data = pipeline.load_data(photos.crops(), batch_size=8, limit=8)
    images, fused = data.first().inputs[0], fuse(pipeline.load_model(network), data)
    files = {
        "float_onnx": to_onnx(fused, data),
        "onnx": to_onnx(calibrate(fused, data, Recipe()), data),
    }
    contents = {name: model.proto.SerializeToString() for name, model in files.items()}
    print(
        "model: weights, activations, peak; memray over our activations;"
        " default peak; memray over that"
    )
    for row in pipeline.memory({"float": network, **files}, data, by_layer=False).tables["memory"]:
        name, ours = row["model"], row["activation_bytes"]
        call = (
            session_call(contents[name], images, False)
            if name in files
            else partial(network, images)
        )
        call()
        sizes = (row[column] for column in ("weight_bytes", "activation_bytes", "peak_bytes"))
        line = f"  {name}: {', '.join(f'{size / 1e6:.1f} MB' for size in sizes)}"
        line += f"; {heap_peak(call) / ours:.3f}×"
        line += f"; {row['default_peak_bytes'] / 1e6:.1f} MB"
        if name in files:
            seen = heap_peak(partial(serve, contents[name], images))
            line += f"; {(seen + images.nbytes) / row['default_peak_bytes']:.3f}×"
        print(line, flush=True)


if __name__ == "__main__":
    main()
