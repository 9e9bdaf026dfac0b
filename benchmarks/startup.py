"""How long the commands that do no work take, against the import of torch."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time

REPEATS = 5
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "--help": ["-m", "pipeline", "--help"],
    "a config error": ["-m", "pipeline", "+experiment=qat_vs_float", "++stages.qat.step=1"],
    "report list": ["-m", "pipeline.report", "list"],
}


def seconds(arguments: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=False)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[seconds(own, folder) for own in COMMANDS.values()] for _ in range(REPEATS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name}: {median:.2f} s, {median / medians[0]:.2f}× the import of torch")


if __name__ == "__main__":
    main()
