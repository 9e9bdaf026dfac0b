"""What the cache costs a first run, and what it saves the next.

python benchmarks/cache.py [digits] [resnet18] [distilbert]
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from against_release import RUNS

from pipeline.report.store.files import read_manifest

MAKERS = ("train", "fuse", "calibrate", "qat", "convert", "export_onnx")
PASSES = {"cache=false": "false", "first run": "true", "second run": "true"}


def main() -> None:
    for name in sys.argv[1:] or ("digits", "resnet18"):
        experiment, *overrides = RUNS[name]
        command = [sys.executable, "-m", "pipeline", f"+experiment={experiment}", *overrides]
        makings = []
        with tempfile.TemporaryDirectory() as root:
            for number, (label, cache) in enumerate(PASSES.items(), 1):
                start = time.perf_counter()
                own = [f"output_root='{root}'", f"cache={cache}"]
                subprocess.run([*command, *own], check=True, capture_output=True)
                seconds = time.perf_counter() - start
                stages = read_manifest(Path(root, experiment, f"v{number:04}")).stages.values()
                makers = [stage for stage in stages if stage.kind in MAKERS]
                makings.append(sum(stage.seconds for stage in makers))
                print(
                    f"{name}, {label}: {seconds:.0f} s in all, {makings[-1]:.1f} s making models "
                    f"({makings[-1] / makings[0]:.2f}×), "
                    f"{sum(stage.status == 'cached' for stage in makers)} of {len(makers)} cached",
                    flush=True,
                )


if __name__ == "__main__":
    main()
