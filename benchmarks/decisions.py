"""Prints the decision and the warnings for pretrained models, healthy and not, on real data.

    python benchmarks/decisions.py FOLDER [NAME...]

FOLDER holds `imagenet/`, with a folder of photos for each WordNet id, and `sst2/dev.tsv`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from pipeline.report.decisions.topics import topics
from pipeline.report.store.files import read_report

IMAGE_MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
}
NAMES = (*IMAGE_MODELS, "distilbert")


def arguments(name: str, folder: Path) -> list[str]:
    sentences = ["data=custom", f"data.path='{folder / 'sst2' / 'dev.tsv'}'"]
    # The share meant for training is scored, since nothing is trained and it is the largest.
    ptq = ["+experiment=ptq_vs_float", "stages.eval_data.split=train", "~stages.steps"]
    ptq += ["recipe=minmax"]  # the default leaves no model to reject
    if name == "distilbert":
        return [*ptq, "model=distilbert", *sentences, "data.label=label"]
    photos = ["data=custom", f"data.path='{folder / 'imagenet'}'", "data.batch_size=8"]
    layers_on_few = [f"stages.{stage}.data=few" for stage in ("drift", "blame")]
    few = "+stages.few={kind:load_data,model:source,split:eval,limit:32}"
    return [*ptq, "model=timm", f"model.name={IMAGE_MODELS[name]}", *photos, few, *layers_on_few]


def main() -> None:
    folder, *names = sys.argv[1:]
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as root:
            own = arguments(name, Path(folder).absolute())
            command = [sys.executable, "-m", "pipeline", *own]
            settings = [f"output_root='{root}'", "name=run", "~stages.timing", "~stages.ops"]
            subprocess.run([*command, *settings, "cache=false"], check=True)
            report = read_report(Path(root, "run", "v0001"))
        alarms = [topic.code for topic in topics(report) if topic.severity != "info"]
        for candidate in report.manifest.candidates:
            print(f"{name}, {candidate.model}: {candidate.decision}. {candidate.reason}")
        print(f"{name}: warnings and errors: {', '.join(alarms) or 'none'}\n", flush=True)


if __name__ == "__main__":
    main()
