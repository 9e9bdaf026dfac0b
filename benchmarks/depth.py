"""How each stage and the report grow with ten times the layers.

python benchmarks/depth.py [LAYERS LAYERS] [OVERRIDE ...]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.report.store.files import read_manifest

SHORT = ("++stages.qat.steps=4", "++stages.timing.runs=5", "cache=false")
EXTRA = {"stats": "featuremap_stats", "memory": "memory"}


def run(layers: int, root: str, overrides: list[str]) -> dict[str, tuple[float, int]]:
    """By stage, its seconds and the peak of the run's memory."""
    command = [sys.executable, "-m", "pipeline", "+experiment=qat_vs_float", f"name=deep{layers}"]
    command += ["model=custom", f"model.factory={{_target_:deep_network.build,layers:{layers}}}"]
    command += ["data=custom", "data.factory=deep_network.samples", f"output_root='{root}'"]
    command += [f"+stages.{n}={{kind:{k},models:[onnx],data:eval_data}}" for n, k in EXTRA.items()]
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([*command, *SHORT, *overrides], check=True, env=environment, stdout=sys.stderr)
    manifest = read_manifest(Path(root, f"deep{layers}", "v0001"))
    costs = {name: (own.seconds, own.peak_bytes or 0) for name, own in manifest.stages.items()}
    return costs | {"in all": (manifest.seconds or 0, max(peak for _, peak in costs.values()))}


def main() -> None:
    depths = [int(word) for word in sys.argv[1:] if word.isdigit()] or [200, 2000]
    overrides = [word for word in sys.argv[1:] if not word.isdigit()]
    with tempfile.TemporaryDirectory() as root:
        shallow, deep = (run(layers, root, overrides) for layers in depths)
    print(f"{'layers':12}{depths[0]:8}{depths[1]:8}    time  memory")
    for name, (seconds, peak) in shallow.items():
        longer, higher = deep[name]
        print(
            f"{name:12}{seconds:7.1f}s{longer:7.1f}s{longer / seconds:7.1f}×{higher / peak:7.1f}×"
        )


if __name__ == "__main__":
    main()
