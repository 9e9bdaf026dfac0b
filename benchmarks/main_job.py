"""Runs the main experiments as a user would, on three models, and prints their figures."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pipeline.report.store.files import read_report

RUNS = {
    "digits": ["qat_vs_float"],
    "resnet18": ["qat_vs_float", "model=resnet18", "data=photos"],
    "distilbert": ["ptq_vs_float", "model=distilbert", "data=sentences"],
}


def main() -> None:
    for name in sys.argv[1:] or RUNS:
        experiment, *overrides = RUNS[name]
        with tempfile.TemporaryDirectory() as root:
            command = [sys.executable, "-m", "pipeline", f"+experiment={experiment}", *overrides]
            start = time.perf_counter()
            subprocess.run([*command, f"output_root='{root}'"], check=True)
            seconds = time.perf_counter() - start
            report = read_report(Path(root, experiment, "v0001"))
        export = report.results["onnx"].summary
        timing = report.results["timing"].tables["timings"][-1]
        print(
            f"{name}: {seconds:.0f} s in all; "
            f"{export['integer_kernels']} of {export['quantized_layers']} layers on "
            "integer kernels; "
            f"{timing['speedup']:.2f}× float ONNX "
            f"({timing['speedup_low']:.2f} to {timing['speedup_high']:.2f})\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
