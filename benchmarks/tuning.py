"""What `tune` reaches on pretrained models, alone or beside AIMET and NNCF on the same samples."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from peer_runs import hand_over, run_peer
from subjects import Subject, distilbert, keep_quiet, resnet18, with_outlier_channel

import pipeline
from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.onnx_export import to_onnx

PEERS = ("aimet", "nncf")
FAULTY_BLOCK = "layer2.0"


def tuned(subject: Subject, **goals: float) -> OnnxModel:
    started = time.process_time()
    result = pipeline.tune(
        subject.network,
        subject.search,
        calibration=subject.calibration,
        holdout=subject.held_out,
        threads=1,
        **goals,
    )
    seconds = time.process_time() - started
    chosen = next(row for row in result.tables["frontier"] if row["chosen"])
    print(f"  tune: {seconds:.0f} s of CPU without timing; met: {result.summary['goals_met']}")
    print(f"    {chosen['changes']}", flush=True)
    assert isinstance(result.model, OnnxModel)
    return result.model


def run_peers(
    python: str, subject: Subject, float_onnx: OnnxModel, min_sqnr_db: float, folder: Path
) -> dict[str, Any]:
    hand_over(subject, float_onnx, folder)
    models = {}
    for peer in PEERS:
        if (facts := run_peer(python, peer, folder, f"--min-sqnr-db={min_sqnr_db}")) is None:
            continue
        passes = facts["cpu_seconds"] / facts["float_pass_cpu_seconds"]
        print(f"  {peer}: {facts['cpu_seconds']:.0f} s of CPU, {passes:.0f} float ONNX passes")
        models[peer] = pipeline.load_model(folder / f"{peer}.onnx")
    return models


def show(subject: Subject, models: Mapping[str, Any]) -> None:
    """Quality on the held-out samples, and the speeds of all in one measurement."""
    scores = pipeline.evaluate(models, subject.held_out).tables["scores"]
    timings = [
        pipeline.latency(models, subject.held_out, batch_size=size, threads=1).tables["timings"]
        for size in (1, 8)
    ]
    for score, *timed in list(zip(scores, *timings, strict=True))[1:]:
        counts, _ = kernel_summary(score["model"], models[score["model"]])
        speeds = ", ".join(
            f"{row['speedup']:.2f}× ({row['speedup_low']:.2f} to {row['speedup_high']:.2f}) "
            f"at batch {row['batch_size']}"
            for row in timed
        )
        print(
            f"  {score['model']}: {score['sqnr_db']:.1f} dB, agreement {score['agreement']:.3f}, "
            f"{counts['integer_kernels']} integer kernels; {speeds}",
            flush=True,
        )


def compare(subject: Subject, python: str | None, **goals: float) -> None:
    print(f"{subject.name}, goals {goals}")
    float_onnx = to_onnx(pipeline.load_model(subject.network), subject.calibration)
    models = {
        "float": float_onnx,
        "default recipe": pipeline.quantize(float_onnx, subject.calibration).model,
        "tuned": tuned(subject, **goals),
    }
    with tempfile.TemporaryDirectory() as folder:
        if python:
            models |= run_peers(python, subject, float_onnx, goals["min_sqnr_db"], Path(folder))
        show(subject, models)


CASES: dict[str, Callable[[str | None], None]] = {
    "resnet18": lambda python: compare(resnet18(), python, min_sqnr_db=36, min_speedup=1.5),
    "planted": lambda python: compare(
        with_outlier_channel(resnet18(), FAULTY_BLOCK), python, min_sqnr_db=36, min_speedup=1.5
    ),
    "distilbert": lambda python: compare(distilbert(), python, min_sqnr_db=30, min_speedup=1.4),
    "raised": lambda _: compare(resnet18(), None, min_sqnr_db=40, min_speedup=1.2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--peers", metavar="PYTHON", help="of an environment that has the peers")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    keep_quiet()
    torch.set_num_threads(1)  # a waiting thread spins, and would count as CPU time
    for name in options.cases or CASES:
        CASES[name](options.peers)


if __name__ == "__main__":
    main()
