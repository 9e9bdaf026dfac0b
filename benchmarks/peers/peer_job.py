"""What the peers' scripts share: the folder they are handed, the metric and the clock.

FOLDER holds float.onnx, calibration.npz and search.npz, with arrays under the model's input names
and samples on the first axis. OMP_NUM_THREADS, where set, is the thread count of every session.

Import this before onnxruntime or a peer: it switches their telemetry off.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"

import numpy as np
import onnx
import onnxruntime

# NNCF builds its telemetry client before it reads NNCF_CI, unless this import fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

BATCH_SIZE = 8
# Stands for an exact output: NNCF subtracts from the float model's score, so it must be finite.
MAX_SQNR_DB = 200.0

Feed = dict[str, np.ndarray]


class _SessionOptions(onnxruntime.SessionOptions):
    """Idle threads sleep, since spinning would count as CPU time."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        self.add_session_config_entry("session.intra_op.allow_spinning", "0")


# The peers open sessions of their own, and NNCF takes no options for them.
onnxruntime.SessionOptions = _SessionOptions


@dataclass(frozen=True)
class Case:
    """A batch, and the float model's first output for it."""

    feed: Feed
    reference: np.ndarray


@dataclass(frozen=True)
class Job:
    folder: Path
    model: onnx.ModelProto
    calibration: list[Feed]
    search: list[Case]
    started: float

    @classmethod
    def start(cls, folder: Path) -> Job:
        started = time.process_time()
        model = onnx.load(folder / "float.onnx")
        session = open_session(model)
        search = [Case(feed, session.run(None, feed)[0]) for feed in feeds(folder / "search.npz")]
        return cls(folder, model, feeds(folder / "calibration.npz"), search, started)

    def finish(self, tool: str, quantized: onnx.ModelProto, **facts: Any) -> None:
        """Write TOOL.onnx and stop the clock, then check the file and write TOOL.json."""
        path = self.folder / f"{tool}.onnx"
        onnx.save(quantized, path)
        facts["cpu_seconds"] = time.process_time() - self.started
        facts["float_pass_cpu_seconds"] = self._float_pass_cpu_seconds()
        facts["search_sqnr_db"] = sqnr_db(open_session(path), self.search)[0]
        text = json.dumps(facts, indent=2)
        path.with_suffix(".json").write_text(text + "\n")
        print(text)

    def _float_pass_cpu_seconds(self) -> float:
        session = open_session(self.folder / "float.onnx")
        session.run(None, self.search[0].feed)  # the first call allocates
        started = time.process_time()
        for case in self.search:
            session.run(None, case.feed)
        return time.process_time() - started


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=_folder, help="with float.onnx and the two .npz files")
    parser.add_argument("--min-sqnr-db", type=float, default=36.0, help="default: %(default)s")
    return parser


def open_session(model: onnx.ModelProto | Path) -> onnxruntime.InferenceSession:
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, _SessionOptions(), ["CPUExecutionProvider"])


def sqnr_db(
    session: onnxruntime.InferenceSession, cases: Iterable[Case]
) -> tuple[float, list[float]]:
    """Of the first output: over all the cases, and for each."""
    signals, noises = [], []
    for case in cases:
        reference = case.reference.astype(np.float64)
        signals.append(np.square(reference).sum())
        noises.append(np.square(reference - session.run(None, case.feed)[0]).sum())
    return _decibels(sum(signals), sum(noises)), list(map(_decibels, signals, noises))


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_SQNR_DB
    if not np.isfinite(noise):  # a NaN would not sort
        return -MAX_SQNR_DB
    return min(float(10 * np.log10(signal / noise)), MAX_SQNR_DB)


def _folder(text: str) -> Path:
    for name in ("float.onnx", "calibration.npz", "search.npz"):
        if not Path(text, name).is_file():
            raise argparse.ArgumentTypeError(f"no {name} in {text}")
    return Path(text)


def feeds(path: Path, size: int = BATCH_SIZE) -> list[Feed]:
    with np.load(path) as file:
        arrays = dict(file)
    samples = len(next(iter(arrays.values())))
    return [
        {name: array[start : start + size] for name, array in arrays.items()}
        for start in range(0, samples, size)
    ]
