"""What ranking ResNet-18's layers costs us and aimet-onnx, on the same samples.

python benchmarks/sensitivity_peers.py PYTHON    # of an environment that has the peers
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from peer_runs import hand_over, run_peer
from sensitivity import RANKING_ALONE
from subjects import keep_quiet, resnet18

import pipeline
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx


def main(python: str) -> None:
    subject = resnet18()
    models = [subject.network, subject.calibrated()]
    fused = fuse(pipeline.load_model(subject.network), subject.calibration)

    def ours() -> tuple[float, float]:
        cpu, wall = time.process_time(), time.perf_counter()
        pipeline.sensitivity(models, subject.search, **RANKING_ALONE)
        return time.process_time() - cpu, time.perf_counter() - wall

    with tempfile.TemporaryDirectory() as folder:
        hand_over(subject, to_onnx(fused, subject.calibration), Path(folder))
        before, facts, after = ours(), run_peer(python, "aimet", Path(folder)), ours()
    cpu, wall = map(statistics.mean, zip(before, after, strict=True))
    if facts is not None:
        print(
            f"aimet-onnx: {facts['sensitivity_cpu_seconds'] / cpu:.1f}× our {cpu:.1f} s of CPU, "
            f"{facts['sensitivity_wall_seconds'] / wall:.1f}× our wall time"
        )


if __name__ == "__main__":
    keep_quiet()
    torch.set_num_threads(1)  # a waiting thread spins, and would count as CPU time
    main(sys.argv[1])
