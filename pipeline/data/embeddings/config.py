"""Reads the files in which sentence-transformers says how a model's texts become vectors."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from pipeline.data.pretrained import fetching, hub_file

# The flags that older versions use, in the order in which their vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Module:
    """A sentence-transformers module that follows the transformer."""

    kind: str  # the name of its class
    config: Mapping[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class EmbeddingConfig:
    """A sentence-transformers config. The defaults describe a model that has none."""

    pooling: Sequence[str] = ()
    modules: Sequence[Module] = ()  # in their order, the pooling among them
    pools_prompt: bool = True
    prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False
    similarity: str = "cosine"
    kept_dimensions: int | None = None


def embedding_config(name: str | None, options: Mapping[str, Any]) -> EmbeddingConfig | None:
    """The config of a hub name or a folder. It is None for cross-encoders and sparse models."""
    # The transformer may lie in a subfolder, with the list of modules above it.
    at_root = {key: value for key, value in options.items() if key != "subfolder"}
    for place in (options, at_root) if "subfolder" in options else (options,):
        if name and hub_file(name, "modules.json", place):
            with fetching(name, "the sentence-transformers config of"):
                return _read(partial(hub_file, name, options=place))
    return None


def _read(find: Callable[[str], Path | None]) -> EmbeddingConfig | None:
    def file_of(folder: str, name: str) -> Path | None:
        return find(str(PurePosixPath(folder, name)))

    def content(folder: str, name: str) -> Any:
        file = file_of(folder, name)
        return json.loads(file.read_bytes()) if file else {}

    def weights(folder: str) -> Mapping[str, Tensor]:
        if file := file_of(folder, "model.safetensors"):
            return load_file(file)
        if file := file_of(folder, "pytorch_model.bin"):
            return torch.load(file, "cpu", weights_only=True)
        raise FileNotFoundError(f"{folder}/model.safetensors is missing")

    def module(entry: Mapping[str, str]) -> Module:
        kind, folder = entry["type"].rpartition(".")[2], entry["path"]
        if kind not in ("Pooling", "Dense"):
            return Module(kind)
        if not (config := content(folder, "config.json")):
            raise FileNotFoundError(f"{folder}/config.json is missing")
        return Module(kind, config, weights(folder) if kind == "Dense" else {})

    first, *rest = content("", "modules.json")
    if not any(entry["type"].endswith(".Pooling") for entry in rest):
        return None
    modules = list(map(module, rest))
    pooling = next(it.config for it in modules if it.kind == "Pooling")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    of_text = content(first["path"], "sentence_bert_config.json")
    of_model = content("", "config_sentence_transformers.json")
    return EmbeddingConfig(
        pooling=[modes] if isinstance(modes, str) else modes,
        modules=modules,
        pools_prompt=pooling.get("include_prompt", True),
        prompt=(of_model.get("prompts") or {}).get(of_model.get("default_prompt_name")) or "",
        max_length=of_text.get("max_seq_length"),
        lower_case=bool(of_text.get("do_lower_case")),
        similarity=of_model.get("similarity_fn_name") or "cosine",
        kept_dimensions=of_model.get("truncate_dim"),
    )
