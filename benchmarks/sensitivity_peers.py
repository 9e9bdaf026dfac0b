"""What ranking ResNet-18's layers costs us and aimet-onnx, on the same samples.

python benchmarks/sensitivity_peers.py PYTHON    # of an environment that has the peers
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Cost, cost_of, report_cost, show
from peer_runs import hand_over, run_peer
from sensitivity import RANKING_ALONE
from subjects import keep_quiet, resnet18

import pipeline
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx

OURS = "--ours"  # the same script, as the process that is measured


def rank() -> None:
    subject = resnet18()
    models = [subject.network, subject.calibrated()]
    report_cost(lambda: pipeline.sensitivity(models, subject.search, **RANKING_ALONE))


def main(python: str) -> None:
    subject = resnet18()
    fused = fuse(pipeline.load_model(subject.network), subject.calibration)
    with tempfile.TemporaryDirectory() as folder:
        hand_over(subject, to_onnx(fused, subject.calibration), Path(folder))
        before = cost_of(sys.executable, __file__, OURS)
        facts = run_peer(python, "aimet", Path(folder))
        after = cost_of(sys.executable, __file__, OURS)
    ours = Cost(*map(statistics.mean, zip(before, after, strict=True)))
    if facts is not None:
        print("ranking ResNet-18's layers")
        show("aimet-onnx", Cost(*facts["sensitivity_cost"]), "ours", ours)


if __name__ == "__main__":
    keep_quiet()
    if sys.argv[1] == OURS:
        rank()
    else:
        main(sys.argv[1])
