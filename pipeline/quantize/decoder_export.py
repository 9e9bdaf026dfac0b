"""Exports a causal language model of transformers with its key-value cache, through mobius."""

from __future__ import annotations

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from pipeline.core import plugins, progress, scratch
from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Data
from pipeline.data.model_facts import facts_of
from pipeline.models.base import Model
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.kv_cache import MASK, TOKENS
from pipeline.models.onnx.model import WEIGHT_NAMES_KEY, OnnxModel
from pipeline.quantize.export_check import SAME_KERNELS_DB, difference
from pipeline.quantize.onnx_graph.preparation import with_graph, with_notes

_WITHOUT_CACHE = "For a file that scores texts and cannot generate, set kv_cache=false."
_UNPACKED = "quantscope-cpu"
_TOKENS_ONE_BY_ONE, _TOKENS_TO_NAME = 2, 8


def is_decoder(model: Model) -> bool:
    facts = facts_of(model, None)
    return model.keeps_modules and facts.is_transformers and facts.is_causal


def export_decoder(model: Model, data: Data) -> OnnxModel:
    """Its weights go straight into a side file, so that memory holds no second copy of them."""
    if not is_decoder(model) or model.provenance.precision != "float":
        raise InputError("kv_cache needs a float causal language model of transformers")
    progress.announce("exporting to ONNX")
    source = model.on("cpu")
    built = _built(source.content())
    batch = data.first().resized(1)
    tokens = batch.named.get(TOKENS, batch.inputs[0])
    tokens = tokens[batch.named[MASK] != 0][None] if MASK in batch.named else tokens
    few = Batch((tokens[:, :_TOKENS_TO_NAME],), (TOKENS,))
    named = OnnxModel(OnnxFile.spilled(built), source.provenance).named_after([source], few)
    made = with_notes(with_graph(named, named.graph), named, source.provenance)
    progress.announce("checking the export")
    _require_same(made, source, tokens)
    return made


def _built(module: Any) -> ir.Model:
    plugins.require_module("mobius.build")
    import mobius

    kind = module.config.model_type
    if kind not in mobius.registry:
        raise InputError(f"the exporter, mobius, lacks the architecture '{kind}'. {_WITHOUT_CACHE}")
    logging.getLogger("mobius").setLevel(logging.ERROR)  # it warns of each buffer that it skips
    # Queries, keys and values stay three layers, unless they are one in torch.
    is_apart = any(name.endswith(".k_proj") for name, _ in module.named_modules())
    unpacked = replace(mobius.get_ep("cpu"), name=_UNPACKED, qkv_pack_dtypes=frozenset())
    mobius.register_ep(unpacked, overwrite=True)
    try:
        with scratch.folder() as folder:
            module.config.save_pretrained(folder)
            provider = _UNPACKED if is_apart else "cpu"
            parts = mobius.build(
                folder, dtype="f32", load_weights=False, execution_provider=provider
            )
        weights = mobius.registry.get(kind)(parts.config).preprocess_weights(module.state_dict())
        parts.apply_weights(weights)
        (built,) = parts.values()
    except Exception as error:
        raise InputError(
            f"mobius cannot export this '{kind}': {describe(error)}. {_WITHOUT_CACHE}"
        ) from error
    if lacking := [n for n, it in built.graph.initializers.items() if it.const_value is None]:
        raise InputError(f"mobius found no tensor for '{lacking[0]}'. {_WITHOUT_CACHE}")
    built.graph.name = kind  # in the place of the folder's path
    _tie(built.graph, weights)
    passes.RemoveUnusedNodesPass()(built)
    _name_nodes(built.graph, _owners(module, weights))
    stored = (name for name in built.graph.initializers if name in weights)
    built.metadata_props[WEIGHT_NAMES_KEY] = json.dumps(dict.fromkeys(stored, False))
    return built


def _tie(graph: ir.Graph, weights: Mapping[str, Tensor]) -> None:
    """For some architectures it stores a tied head again, transposed."""
    tables = {weights[n].data_ptr(): it for n, it in graph.initializers.items() if n in weights}
    for name, tensor in weights.items():
        if (head := graph.initializers.get(f"{name}_t")) and tensor.data_ptr() in tables:
            turned = ir.node("Transpose", [tables[tensor.data_ptr()]], {"perm": [1, 0]})
            graph.insert_before(graph[0], turned)
            head.replace_all_uses_with(turned.outputs[0])


def _owners(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The module behind each of mobius's weights. It renames and splits them, but seldom copies."""
    stored = {it.untyped_storage().data_ptr(): name for name, it in module.named_parameters()}
    return {
        name: stored.get(it.untyped_storage().data_ptr(), name).rpartition(".")[0]
        for name, it in weights.items()
    }


def _name_nodes(graph: ir.Graph, owners: Mapping[str, str]) -> None:
    """As torch's older exporter would: `/model/layers.0/mlp/up_proj/MatMul`."""
    seen: Counter[str] = Counter()
    for node in graph:
        names = (str(it.name) for it in node.inputs if it and it.is_initializer())
        found = (owners.get(name.partition("__")[0].removesuffix("_t")) for name in names)
        scopes = ast.literal_eval(node.metadata_props.get("pkg.onnxscript.name_scopes", "[]"))
        path = next(filter(None, found), ".".join(filter(None, scopes)))
        name = "/".join(["", *filter(None, re.split(r"\.(?!\d)", path)), node.op_type])
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
        node.metadata_props.clear()
    for number, value in enumerate(value for node in graph for value in node.outputs):
        if value.name and not value.is_graph_output():
            value.name = f"v{number}"  # the names would weigh 0.1 MB


@torch.no_grad()
def _require_same(made: OnnxModel, source: Model, tokens: Tensor) -> None:
    """On one text at once, and then in pieces through the cache."""
    expected = source.run(Batch((tokens,), (TOKENS,)))
    want = {"logits": expected.get("logits", next(iter(expected.values())))}
    end = max(tokens.shape[1] - _TOKENS_ONE_BY_ONE, 1)
    pieces = [*tokens[:, :end].chunk(2, 1), *tokens[:, end:].split(1, 1)]
    for how, parts in (("without its cache", [tokens]), ("with its cache", pieces)):
        past, found = None, []
        for part in (part for part in parts if part.numel()):
            logits, past = made.step(part, past)
            found.append(logits)
        if fault := difference(want, {"logits": torch.cat(found, 1)}, SAME_KERNELS_DB):
            raise InputError(
                f"the export differs from the torch model {how}: {fault}. mobius builds the graph "
                f"from the model's config, and does not see changes to its code. {_WITHOUT_CACHE}"
            )
