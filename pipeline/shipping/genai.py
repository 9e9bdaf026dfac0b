"""Writes the config that onnxruntime-genai needs to run a language model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import from_hub
from pipeline.models.onnx.kv_cache import MASK, POSITIONS, TOKENS, has_grouped_attention
from pipeline.models.onnx.model import OnnxModel

FILE = "genai_config.json"
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_MAX_LENGTH = 4096  # genai allocates the cache for this many tokens, unless the caller sets it


def write_for_genai(model: OnnxModel, facts: ModelFacts, folder: Path) -> list[str]:
    """Writes the config beside the tokenizer's files, and returns the names of the new files."""
    if (config := _config(model, facts, folder)) is None:
        return []
    (folder / FILE).write_text(json.dumps(config, indent=2), encoding="utf-8")
    stated = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").exists() and "tokenizer_class" not in (own := _read(stated)):
        # transformers takes these from the model's type, as for GPT-2. genai does not.
        with suppress(InputError, OSError, ValueError):
            tokenizer = from_hub("AutoTokenizer", str(folder), {})
            found = {"tokenizer_class": type(tokenizer).__name__.removesuffix("Fast")}
            stated.write_text(json.dumps(found | tokenizer.special_tokens_map | own, indent=2))
    return [FILE]


def _config(model: OnnxModel, facts: ModelFacts, folder: Path) -> dict[str, Any] | None:
    """The config, or None if the model has none. Shapes come from the graph, and the rest from the
    model's own configs."""
    beside = Path(getattr(facts.model, "read_from", None) or folder / FILE).parent
    own = _read(beside / FILE).get("model", {}) | _read(beside / "config.json")
    own |= facts.config.get_text_config().to_dict() if facts.config else {}
    generation = _read(beside / "generation_config.json") | _read(folder / "generation_config.json")
    own = {key: it for part in (own, generation) for key, it in part.items() if it is not None}
    lengths = map(own.get, ("max_position_embeddings", "n_positions", "context_length"))
    specs = {spec.name: spec for spec in model.inputs}
    if not (context := next(filter(None, lengths), None)) or "use_cache_branch" in specs:
        return None
    rope = own.get("rope_parameters") or own.get("rope_scaling") or {}
    if "long_factor" in rope:  # past this length torch rescales its rotary angles, unlike the graph
        context = (own | rope).get("original_max_position_embeddings", context)
    _, heads, _, head_size = specs[next(iter(model.cache_names))].shape or (None,) * 4
    logits = model.proto.graph.output[0].type.tensor_type.shape.dim
    vocabulary = (logits and logits[-1].dim_value) or own["vocab_size"]
    # genai requires an end token. If the model has none within its vocabulary, use the last token.
    ends = own.get("eos_token_id", [])
    ends = [it for it in (ends if isinstance(ends, list) else [ends]) if it < vocabulary]
    ends = ends or [vocabulary - 1]
    decoder = {
        "filename": "model.onnx",
        "num_hidden_layers": len(model.cache_names) // 2,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "inputs": {name: name for name in (TOKENS, MASK, POSITIONS) if name in specs},
    }
    described = {
        "type": "decoder",  # its other types expect the layouts of its own builder
        "vocab_size": vocabulary,
        "context_length": context,
        "bos_token_id": own.get("bos_token_id", ends[0]),
        "eos_token_id": ends,
        "pad_token_id": own.get("pad_token_id", ends[0]),
        "decoder": decoder,
    }
    search = {key: own[key] for key in _SEARCH if key in generation and key in own} | {
        "max_length": min(context, _MAX_LENGTH),
        "past_present_share_buffer": has_grouped_attention(model.proto),
    }
    return {"model": described, "search": search}


def _read(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(file.read_bytes()), Mapping):
            return dict(found)
    return {}
