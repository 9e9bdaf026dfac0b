"""The CPU time of whole experiments, against that of an earlier commit. Linux only."""

from __future__ import annotations

import argparse
import ctypes
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.report.store.environment import processor_name
from pipeline.report.store.files import read_report

ROOT = Path(__file__).parents[1]
RUNS = {
    "digits": ["qat_vs_float", "model=digits", "data=digits"],
    "resnet18": ["ptq_vs_float", "model=resnet18", "data=photos"],
}
_PR_SET_CHILD_SUBREAPER = 36


def cpu_of_children() -> float:
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(tree: Path, experiment: str, *overrides: str) -> tuple[float, float, dict[str, float]]:
    """The CPU seconds of all its processes, the report's megabytes, and each stage's seconds."""
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "pipeline", f"+experiment={experiment}", *overrides]
        command += ["threads=1", "cache=false", f"output_root='{root}'"]
        before, settings = cpu_of_children(), os.environ | {"PYTHONPATH": str(tree)}
        subprocess.run(command, cwd=tree, env=settings, check=True, capture_output=True)
        cpu = cpu_of_children() - before
        files = {it.stat().st_ino: it.stat().st_size for it in Path(root).rglob("*")}
        stages = read_report(Path(root, experiment, "v0001")).manifest.stages
    seconds = {name: it.seconds or 0.0 for name, it in stages.items() if it.status == "ok"}
    return cpu, sum(files.values()) / 1e6, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--commit", default="989ca77")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that orphans count too
    print(processor_name())
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)
        for tree in (earlier, ROOT / "pipeline"):  # neither pays for compiling
            subprocess.run([sys.executable, "-m", "compileall", "-qq", tree], check=True)
        for name in options.runs or RUNS:
            old, new = (run(tree, *RUNS[name]) for tree in (Path(earlier), ROOT))
            if lost := old[2].keys() - new[2].keys():
                raise SystemExit(f"{name}: these stages no longer succeed: {sorted(lost)}")
            print(
                f"{name}: {old[0] / new[0]:.2f}× as fast as {options.commit} ({old[0]:.0f} and "
                f"{new[0]:.0f} s of CPU time). The report takes {old[1]:.0f} and {new[1]:.0f} MB"
            )
            for stage, seconds in new[2].items():
                print(f"  {stage:12}{old[2].get(stage, 0):7.1f}{seconds:7.1f}", flush=True)


if __name__ == "__main__":
    main()
