"""Quantizes and scores a Llama with a tokenizer like SmolLM2's, by llama.cpp's own programs."""

from __future__ import annotations

import json
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

CALIBRATION_WINDOWS = 32  # twice ours


class LlamaCpp:
    def __init__(self, programs: Path, source: Path, folder: Path, window: int) -> None:
        self._programs, self._folder, self._window = programs, folder, window
        self._float, self._logits = folder / "float.gguf", folder / "float.logits"
        _write_float(source, self._float)

    def quantized(self, text: Path, *kinds: str) -> dict[str, Path]:
        """With an importance matrix from that text."""
        matrix, files = self._folder / "imatrix.gguf", {}
        self._run("imatrix", self._float, "-f", text, "--chunks", CALIBRATION_WINDOWS, "-o", matrix)
        for kind in kinds:
            files[kind] = self._folder / f"{kind}.gguf"
            command: list[str | Path] = [
                self._programs / "llama-quantize",
                "--imatrix",
                matrix,
                self._float,
            ]
            subprocess.run([*command, files[kind], kind], check=True, capture_output=True)
        return files

    def read(self, text: Path, windows: int) -> torch.Tensor:
        """The tokens of the windows that `scores` then goes by."""
        saving = "--kl-divergence-base", self._logits
        self._run("perplexity", self._float, "-f", text, "--chunks", windows, *saving)
        tokens = np.fromfile(self._logits, np.int32, windows * self._window, offset=20)
        return torch.from_numpy(tokens).long().reshape(windows, -1)

    def scores(self, file: Path) -> list[float]:
        """Mean KL, its standard error, its 99th percentile, agreement and perplexity."""
        said = self._run(
            "perplexity", file, "--kl-divergence-base", self._logits, "--kl-divergence"
        )
        labels = r"Mean +KLD:", r"Mean +KLD: +\S+ ±", r"99.0% +KLD:", "Same top p:", r"PPL\(Q\) +:"
        found = [float(re.findall(rf"{label} +([\d.]+)", said)[0]) for label in labels]
        return [*found[:3], found[3] / 100, found[4]]

    def _run(self, program: str, file: Path, *options: object) -> str:
        sizes = "-c", self._window, "-b", self._window, "-t", torch.get_num_threads()
        command = map(str, (self._programs / f"llama-{program}", "-m", file, *sizes, *options))
        done = subprocess.run(list(command), check=True, capture_output=True, text=True)
        return done.stdout + done.stderr


def _write_float(source: Path, path: Path) -> None:
    """conda-forge's build comes without the conversion script."""
    config, words = (
        json.loads((source / f"{n}.json").read_bytes()) for n in ("config", "tokenizer")
    )
    width, heads = config["hidden_size"], config["num_attention_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(width)
    file.add_block_count(config["num_hidden_layers"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads)
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    numbers, special = words["model"]["vocab"], {it["id"] for it in words["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(numbers, key=numbers.get))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    file.add_token_types([kinds[number in special] for number in range(len(numbers))])
    file.add_token_merges(words["model"]["merges"])
    file.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring values
            tensor = tensor.reshape(-1, 2, width // heads // 2, width).transpose(1, 2).flatten(0, 2)
        file.add_tensor(str(names.get_name(name, [".weight"])), tensor.float().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
