"""The time and memory of the whole `+experiment=llm`, and the speed of the model that it makes.

`--large` runs it on a Llama with random weights and ten times the parameters, on less text.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from llm import MODEL
from measuring import peaks
from subjects import data_folder

LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 28}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 4}
LESS_TEXT = ["data.max_length=64", "stages.calib_data.calibration_size=4"]
LESS_TEXT += ["++stages.eval_data.limit=2"]


def save_large(folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(MODEL, **LARGE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(f"{model.num_parameters() * 4 / 1e9:.2f} GB of float32 weights", flush=True)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def run(model: object, outputs: Path, *overrides: str) -> Path:
    texts = data_folder() / "wikitext2"
    command = [sys.executable, "-m", "pipeline", "+experiment=llm"]
    command += ["model=huggingface", "data=custom"]
    command += [f"model.name={model}", f"data.path={texts / 'eval.txt'}", f"output_root={outputs}"]
    command += [f"data.calibration_path={texts / 'calibration.txt'}", *overrides]
    started, (resident, anonymous) = time.monotonic(), peaks(command)
    memory = f"{resident / 1e9:.2f} GB resident, and {anonymous / 1e9:.2f} GB anonymous"
    print(f"{time.monotonic() - started:.0f} s; at most {memory}")
    return max((outputs / "llm").glob("v*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("overrides", nargs="*", help="for the command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.large:
            save_large(folder / "large")
            run(folder / "large", folder, *LESS_TEXT, "~stages.timing", *options.overrides)
            return
        timed = run(MODEL, folder, *options.overrides) / "stages/timing/result.json"
        for row in json.loads(timed.read_bytes())["tables"]["timings"]:
            rates = (f"{row[f'{it}_tokens_per_s']:.0f} {it}" for it in ("prefill", "decode"))
            ratio = row["speedup"] or 1  # the reference has none
            print(f"{row['model']}: {' and '.join(rates)} tokens a second, {ratio:.2f}×")


if __name__ == "__main__":
    main()
