"""Hands a model and its samples to a peer's script, which runs in an environment of its own."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from subjects import Subject

from pipeline.data.batch import Data
from pipeline.models.onnx.model import OnnxModel

PEER_SECONDS = 900


def hand_over(subject: Subject, float_onnx: OnnxModel, folder: Path) -> None:
    float_onnx.save(folder).rename(folder / "float.onnx")
    names = [value.name for value in float_onnx.proto.graph.input]
    save_inputs(subject.calibration, names, folder / "calibration.npz")
    save_inputs(subject.search, names, folder / "search.npz")


def run_peer(python: str, peer: str, folder: Path, *flags: str) -> dict[str, Any] | None:
    """What it noted of its run. None if it had to be stopped."""
    command = [python, str(Path(__file__).parent / "peers" / f"run_{peer}.py"), str(folder), *flags]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    try:
        subprocess.run(
            command, check=True, timeout=PEER_SECONDS, env=one_thread, stdout=subprocess.DEVNULL
        )
    except subprocess.TimeoutExpired:
        print(f"  {peer}: stopped after {PEER_SECONDS} s")
        return None
    return json.loads((folder / f"{peer}.json").read_text())


def save_inputs(data: Data, names: list[str], path: Path) -> None:
    columns = zip(*(batch.inputs for batch in data), strict=True)
    arrays: dict[str, Any] = {n: torch.cat(c).numpy() for n, c in zip(names, columns, strict=True)}
    np.savez(path, **arrays)
