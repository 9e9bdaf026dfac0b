"""Writes a quantized model, the recipe that rebuilds it, and the files that prepare its input."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pipeline.analysis.ranges.tensor_files import made_folder
from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import PROCESSOR_FILES, TOKENIZER_FILES, hub_file
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.genai import write_for_genai

RECIPE_FILE = "recipe.yaml"
_HUB_FILES = (
    *("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model", "spm.model"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def unused_folder(path: str | Path) -> Path:
    """Creates the output folder. Call it before quantizing, so that a bad folder wastes no work."""
    folder = made_folder(Path(path))
    for file in (folder / name for name in ("model.onnx", "model.pte", RECIPE_FILE)):
        if file.exists():
            raise InputError(f"{file} already exists. Move it, or name another `folder`.")
    return folder


def write_model(model: Model, recipe: Recipe, data: Data, folder: Path | None) -> dict[str, Any]:
    """Saves the model and the files beside it, and returns the summary's entries about them."""
    if folder is None:
        return {"file": None, "recipe_file": None}
    return {"file": model.save(folder).name, **write_beside(model, recipe, data, folder)}


def write_beside(model: Model, recipe: Recipe, data: Data, folder: Path) -> dict[str, Any]:
    plain = recipe.to_mapping()
    lines = "".join(f"  - {override.to_text()}\n" for override in recipe.overrides)
    del plain["overrides"]
    text = (
        f"# Rebuilds model.{model.form}: `quantize` the float model with it, on the same samples,\n"
        f"# with runtime={model.provenance.made_for or 'onnxruntime'}.\n"
        f"{yaml.safe_dump(plain, sort_keys=False)}overrides:{'' if lines else ' []'}\n{lines}"
    )
    (folder / RECIPE_FILE).write_text(text, encoding="utf-8")
    facts = data.source.reading.facts if data.source.reading else ModelFacts()
    written = list(_write_preprocessing(facts, folder))
    if isinstance(model, OnnxModel) and model.cache_names:
        written += write_for_genai(model, facts, folder)
    return {"recipe_file": RECIPE_FILE, "preprocessing_files": written}


def _write_preprocessing(facts: ModelFacts, folder: Path) -> Iterator[str]:
    """Writes the preprocessing files under the names that transformers and timm look for, and
    yields those names. Existing files are kept."""
    if facts.own_preprocess is not None:
        return  # the model was calibrated with the user's preprocessing, not its own
    if (config := facts.timm_config) and not (file := folder / "config.json").exists():
        kept = {key: it for key, it in config.items() if key not in ("file", "state_dict")}
        classes = facts.class_count or config.get("num_classes")
        top = {"architecture": config.get("architecture"), "num_classes": classes}
        file.write_text(json.dumps(top | {"pretrained_cfg": kept}, indent=2), encoding="utf-8")
        yield file.name
    names = list(_HUB_FILES) if facts.hub_name else []
    for name in names:
        found = hub_file(str(facts.hub_name), name, facts.hub_options)
        if found and not (folder / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, folder / name)
            yield name
        if found and name == "modules.json":  # of sentence-transformers: pooling and the like
            places = (Path(it["path"]).name for it in json.loads(found.read_bytes()))
            names += [f"{at}/{it}" for at in places if at.strip(".") for it in _MODULE_FILES]
