"""SmolLM2 in 4 bits: its quality at each size and by each method, beside llama.cpp's.

It prints a Markdown table for each text. All rows are scored on the same tokens, as llama.cpp
does it: on the second half of each window.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from llm_peer import LlamaCpp
from subjects import data_folder, keep_quiet
from transformers import AutoTokenizer

import pipeline
from pipeline.core import configs
from pipeline.models import hub
from pipeline.quantize.algorithms.block_weights import roundings
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.mixed_precision import Mixer
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.mix import Mix
from pipeline.shipping.source import float_source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, SCORED_WINDOWS, CALIBRATION_WINDOWS, SIZES = 512, 12, 16, (105, 92)
_UNSCALED = {"activations": {"equalize": 0}}
METHODS: dict[str, dict[str, Any]] = {
    "min-max": _UNSCALED | {"weights": {"rounding": "nearest", "scale_search": False}},
    "searched scales": _UNSCALED | {"weights": {"rounding": "nearest"}},
    "with GPTQ": _UNSCALED,
    "with scaling (`int4`)": {},
}


def our_files(text: Path, folder: Path) -> dict[str, Path]:
    """Those that `+experiment=llm` makes. One sweep serves them all."""
    model = pipeline.load_model(hub.huggingface(MODEL))
    data = pipeline.load_data(
        text, model=model, split="calibration", calibration_size=CALIBRATION_WINDOWS
    )
    exported = float_source(model, data)
    calibrator, int4 = (
        Calibrator(prepared(exported, data), data),
        configs.read_entry("recipe", "int4"),
    )
    recipes = {n: Recipe.model_validate(configs.merged(int4, it)) for n, it in METHODS.items()}
    mixers = (Mixer(calibrator.statistics, recipe) for recipe in recipes.values())
    choices = [choice for mixer in mixers for choice in mixer.choices]
    wanted = [it.narrow for it in choices] + [it.wide for it in choices if it.wide.scheme.equalize]
    roundings(calibrator.statistics, wanted)
    mix = Mix(calibrator, Recipe.model_validate(int4))
    recipes |= {f"`max_size_mb={size}`": mix.fitted(size) for size in SIZES}
    files = {"float": exported.save(folder / "float")}
    for number, (name, recipe) in enumerate(recipes.items()):
        files[name] = calibrator.calibrate(recipe, check=False).save(folder / str(number))
    return files


def our_scores(files: dict[str, Path], windows: torch.Tensor) -> dict[str, list[float]]:
    """As `LlamaCpp.scores`."""
    models: dict[str, Any] = {name: pipeline.load_model(file) for name, file in files.items()}
    rows: dict[str, list[torch.Tensor]] = {name: [] for name in files}
    for tokens in windows:
        expected = None
        for name, model in models.items():
            own = model.step(tokens[None])[0][0, WINDOW // 2 : -1].log_softmax(1)
            expected = own if expected is None else expected
            kl = (expected.exp() * (expected - own)).sum(1)
            losses = -own.gather(1, tokens[WINDOW // 2 + 1 :, None])[:, 0]
            rows[name].append(torch.stack([kl, own.argmax(1) == expected.argmax(1), losses]))
    found = {}
    for name, parts in rows.items():
        kl, agrees, losses = torch.cat(parts, 1)
        spread = kl.std() / len(kl) ** 0.5
        figures = kl.mean(), spread, kl.quantile(0.99), agrees.mean(), losses.mean().exp()
        found[name] = list(map(float, figures))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="that has its programs")
    programs = parser.parse_args().llama_cpp
    keep_quiet()
    texts, tokenizer = data_folder() / "wikitext2", AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder, peer, theirs = Path(name), None, {}
        manual = folder / "Python's manual.txt"
        manual.write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")
        ours = our_files(texts / "calibration.txt", folder)
        if programs:
            source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
            peer = LlamaCpp(programs, Path(source), folder, WINDOW)
            theirs = peer.quantized(texts / "calibration.txt", "Q4_K_M", "IQ4_NL")
        for text in (texts / "eval.txt", manual):
            tokens = tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids
            windows = torch.tensor(tokens[: SCORED_WINDOWS * WINDOW]).reshape(-1, WINDOW)
            scores = our_scores(ours, windows)
            if peer:
                assert peer.read(text, SCORED_WINDOWS).equal(windows), "its tokens are not ours"
                scores |= {kind: peer.scores(file) for kind, file in theirs.items()}
            print(f"\n| {text.name} | MB | KL | 99% KL | agreement | perplexity |\n{'|---' * 6}|")
            for made_by, (kl, spread, tail, agreement, perplexity) in scores.items():
                file = (ours | theirs)[made_by]
                size = sum(it.stat().st_size for it in file.parent.glob(f"{file.name}*")) / 1e6
                cells = f"{size:.1f} | {kl:.4f} ± {spread:.4f} | {tail:.2f} | {agreement:.1%}"
                print(f"| {made_by} | {cells} | {perplexity:.2f} |", flush=True)


if __name__ == "__main__":
    main()
