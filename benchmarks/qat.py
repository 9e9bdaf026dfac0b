"""Prints what QAT gains over calibration, on samples that neither has seen.

    python benchmarks/qat.py FOLDER [NAME...] [OVERRIDE=VALUE...]

FOLDER holds `imagenet/`, with a folder of photos for each WordNet id, and `stsb/dev.csv`.
A name is a model and its weights' bits, such as `digits:4`. QAT gains most where calibration
loses much, as with `mobilenetv3:4 recipe=integer`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.report.store.files import read_report

IMAGE_MODELS = {"resnet18": "resnet18.a1_in1k", "mobilenetv3": "mobilenetv3_small_100.lamb_in1k"}
NAMES = [f"{model}:{bits}" for model in ("digits", "minilm", *IMAGE_MODELS) for bits in (8, 4)]
UNUSED = """
    int8 onnx float_onnx shared fusion drift steps weights quantizers blame placement execution
    timing ops
"""


def arguments(model: str, folder: Path) -> list[str]:
    if model == "digits":
        return []
    if model == "minilm":
        name = "model.name=sentence-transformers/all-MiniLM-L6-v2"
        pairs = ["data=custom", f"data.path='{folder / 'stsb' / 'dev.csv'}'", "data.label=2"]
        return ["model=huggingface", name, *pairs, "++stages.calib_data.limit=64"]
    photos = ["data=custom", f"data.path='{folder / 'imagenet'}'", "data.batch_size=8"]
    return ["model=timm", f"model.name={IMAGE_MODELS[model]}", *photos]


def main() -> None:
    folder, *given = sys.argv[1:]
    overrides = [it for it in given if "=" in it]
    for name in [it for it in given if it not in overrides] or NAMES:
        model, bits = name.split(":")
        with tempfile.TemporaryDirectory() as root:
            command = [sys.executable, "-m", "pipeline", "+experiment=qat_vs_float"]
            command += [*arguments(model, Path(folder).absolute()), f"recipe.weights.bits={bits}"]
            command += [f"~stages.{stage}" for stage in UNUSED.split()]
            command += ["stages.scores.models=[float,calib,qat]", f"output_root='{root}'"]
            subprocess.run([*command, "name=run", "cache=false", *overrides], check=True)
            results = read_report(Path(root, "run", "v0001")).results
        print(f"{name}: {results['qat'].summary['reason']}")
        for row in results["scores"].tables["metrics"]:
            if row["value"] is not None:
                print(f"{name}, {row['model']}: {row['metric']} {row['value']:.4g}", flush=True)


if __name__ == "__main__":
    main()
