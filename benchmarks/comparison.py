"""What a per-layer comparison of ResNet-18 costs, against plain passes and beside the peers.

python benchmarks/comparison.py [--peers] [--rounds N] [PAIR ...]

Each job is a process of its own on one thread, and jobs take turns. Our time includes starting
sessions and pairing layers. The peers keep every tensor, so they get the images in parts of 32.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from comparison_jobs import BATCH_SIZE
from forms import Reader
from measuring import Cost, cost_of, show
from onnxruntime import quantization as ort
from subjects import keep_quiet

from pipeline.examples import photos

MANY, FEW = 320, 32
# The yardstick, and the peer.
PAIRS = {
    "onnx": ("float pass", "qdq_loss_debug"),
    "mixed": ("float pass", None),
    "fx": ("both passes", "Numeric Suite"),
    "pt2e": ("both passes", "torchao debugger"),
}


@torch.no_grad()
def prepare(folder: Path) -> None:
    torch.manual_seed(0)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    calibration, measured = torch.cat(list(photos.crops(BATCH_SIZE + MANY))).split(
        [BATCH_SIZE, MANY]
    )
    np.save(folder / "images.npy", measured.numpy())
    torch.save(network, folder / "float.pt")
    source, target = folder / "float.onnx", folder / "int8.onnx"
    options = {"input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(network, (calibration,), source, **options)  # type: ignore[arg-type]
    recipe = {"activation_type": ort.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    ort.quantize_static(source, target, Reader({"x": calibration}), **recipe)


def interleaved(folder: Path, pair: str, jobs: list[tuple[str, int]], rounds: int) -> list[Cost]:
    """Each job's median over the rounds."""
    script = Path(__file__).with_name("comparison_jobs.py")
    costs = [
        [cost_of(sys.executable, script, folder, pair, *job) for job in jobs] for _ in range(rounds)
    ]
    by_job = zip(*costs, strict=True)
    return [Cost(*map(statistics.median, zip(*own, strict=True))) for own in by_job]


def measure_alone(folder: Path, pair: str, rounds: int) -> None:
    yardstick = PAIRS[pair][0]
    jobs = [("local: false", MANY), (yardstick, MANY), ("local: true", MANY), ("local: true", FEW)]
    total, base, local, few = interleaved(folder, pair, jobs, rounds)
    print(f"{pair}, {MANY} images")
    show("local: false", total, yardstick, base)
    show("local: true", local, yardstick, base)
    show("local: true", local, f"{FEW} images", few)


def measure_beside_peer(folder: Path, pair: str, rounds: int) -> None:
    if (peer := PAIRS[pair][1]) is not None:
        jobs = [("local: false", MANY), (peer, MANY)]
        own, other = interleaved(folder, pair, jobs, rounds)
        print(f"{pair}, {MANY} images")
        show(peer, other, "ours with local: false", own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=f"of {', '.join(PAIRS)}")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_quiet()
    measure = measure_beside_peer if options.peers else measure_alone
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        for pair in options.pairs or PAIRS:
            measure(Path(folder), pair, options.rounds)


if __name__ == "__main__":
    main()
