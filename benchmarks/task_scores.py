"""Prints each task's own score for pretrained models in int8, and what `tune` makes of two.

    python benchmarks/task_scores.py FOLDER [NAME...]

FOLDER holds `stsb/dev.csv`, `coco/` with `val2017` and its JSON file, other photos
in `imagenet/`, and `speech/` with its `transcripts.tsv`. Speech to calibrate on needs espeak-ng.
"""

from __future__ import annotations

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from pipeline.report.store.files import read_report

MINILM, DETR = "sentence-transformers/all-MiniLM-L6-v2", "facebook/detr-resnet-50"
MODELS = {
    "minilm": (MINILM, "pairs"),
    "e5": ("intfloat/e5-small-v2", "pairs"),
    "ner": ("dslim/bert-base-NER", "sentences"),
    "detr": (DETR, "photos"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "clips"),
    "whisper": ("openai/whisper-tiny", "clips"),
}
GOALS = {
    "minilm": ["max_drop.spearman=0.01", "min.neighbour_overlap=0.92"],
    "detr": ["max_drop.map=0.02", "max_seconds=3600"],
}
NAMES = (*MODELS, "xenova", *(f"tune-{name}" for name in GOALS))
ANALYSES = ("shared", "fusion", "drift", "weights", "quantizers", "placement", "timing", "ops")
_CLIPS, _VOICES = 16, ("en-us", "en-gb", "en-us+f3", "en-gb-scotland")


def data(kind: str, folder: Path, scratch: Path) -> list[str]:
    options: dict[str, Path | str | int] = {"path": folder / "stsb" / "dev.csv", "label": 2}
    if kind == "sentences":
        options = {"path": folder / "stsb" / "dev.csv", "text": 0}
    elif kind == "photos":
        coco = folder / "coco"
        options = {"path": coco / "val2017", "label": coco / "instances_val2017.json"}
        options |= {"calibration_path": folder / "imagenet", "limit": 16}
        options |= {"image_size": 400, "batch_size": 1}
    elif kind == "clips":
        options = {"path": folder / "speech", "label": "transcripts.tsv"}
        options |= {"calibration_path": spoken(folder, scratch), "batch_size": 1}
    quoted = {key: f"'{it}'" if isinstance(it, Path) else it for key, it in options.items()}
    return ["data=custom", *(f"data.{key}={it}" for key, it in quoted.items())]


def spoken(folder: Path, scratch: Path, count: int = _CLIPS) -> Path:
    """Clips of short sentences, since calibration takes seconds for each second of speech."""
    with (folder / "stsb" / "dev.csv").open(encoding="utf-8", newline="") as file:
        texts = list(dict.fromkeys(row[0] for row in csv.reader(file) if len(row[0]) <= 40))
    (clips := scratch / "clips").mkdir()
    for number, text in enumerate(texts[:: len(texts) // count][:count]):
        voice, clip = _VOICES[number % len(_VOICES)], clips / f"{number}.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", clip], input=text.encode(), check=True)
    return clips


def arguments(name: str, folder: Path, scratch: Path) -> list[str]:
    """Only the stages that the scores need."""
    dropped = [f"~stages.{stage}" for stage in ANALYSES]
    if name == "xenova":
        files = ("onnx/model.onnx", "onnx/model_quantized.onnx")
        wanted = ["*.json", "*.txt", *files]
        home = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=wanted))
        listed = ",".join(f"'{home / file}'" for file in files)
        own = ["+experiment=compare", f"models=[{listed}]", "~stages.stats", *dropped]
        return [*own, *data("pairs", folder, scratch)]
    model, kind = MODELS[name.removeprefix("tune-")]
    own = ["model=huggingface", f"model.name={model}", *data(kind, folder, scratch)]
    own += ["~stages.blame", *["+stages.calib_data.limit=64"] * (kind in ("pairs", "sentences"))]
    if name in MODELS:
        dropped += ["~stages.steps", "~stages.float_onnx", "stages.scores.models=[float,onnx]"]
        return ["+experiment=ptq_vs_float", *own, *dropped]
    own += [f"++stages.tuned.{goal}" for goal in GOALS[name.removeprefix("tune-")]]
    own += ["stages.search_data.limit=8"] * (kind == "photos")
    return ["+experiment=tune", *own, "~stages.calib", "~stages.scores"]


def main() -> None:
    folder, *names = sys.argv[1:]
    for name in names or NAMES:
        with tempfile.TemporaryDirectory() as root:
            own = arguments(name, Path(folder).absolute(), Path(root))
            settings = [f"output_root='{root}'", "name=run", "cache=false"]
            done = subprocess.run([sys.executable, "-m", "pipeline", *own, *settings], check=False)
            results = read_report(Path(root, "run", "v0001")).results
        print(f"{name}: exit status {done.returncode}")
        tables = (results.get("tuned") or results["scores"]).tables
        for row in (*tables["metrics"], *tables.get("frontier", ())):
            shown = {key: round(it, 4) if isinstance(it, float) else it for key, it in row.items()}
            print(", ".join(f"{key} {it}" for key, it in shown.items() if it is not None))
        print(flush=True)


if __name__ == "__main__":
    main()
