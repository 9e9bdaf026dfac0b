"""Exports a causal language model of transformers with its key-value cache, through mobius."""

from __future__ import annotations

import ast
import copy
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from pipeline.core import plugins, progress, scratch
from pipeline.core.errors import InputError, describe
from pipeline.core.room import require_room
from pipeline.data.batch import Batch, Data
from pipeline.data.model_facts import facts_of
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.export_check import HALF_PRECISION_DB, SAME_KERNELS_DB, difference
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.kv_cache import MASK, PAD_RIGHT, TOKENS, is_right_padded
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.nodes import layer_id_of
from pipeline.models.onnx.notes import WEIGHT_NAMES_KEY
from pipeline.quantize.onnx_graph.preparation import with_graph, with_notes

_WITHOUT_CACHE = "For a file that scores texts and cannot generate, set kv_cache=false."
_UNPACKED = "quantscope-cpu"
_TOKENS_ONE_BY_ONE, _FEW_TOKENS = 2, 8


def is_decoder(model: Model) -> bool:
    if not model.keeps_modules or model.provenance.precision != "float":
        return False
    return (
        facts_of(model, None).is_transformers and facts_of(_inner(model.content()), None).is_causal
    )


def require_decoder(model: Model) -> None:
    """Refuses a model that cannot be exported with a cache. It reads only the config, so the
    weights may still be on the meta device."""
    if not is_decoder(model):
        given = type(model.content()).__name__ if model.keeps_modules else "an exported graph"
        raise InputError(
            "a key-value cache needs a float causal language model of transformers, and this is "
            f"{given} in {model.provenance.precision}. For other models, use +experiment=quantize."
        )
    plugins.require_module("mobius.build")
    import mobius

    module = _inner(model.content())
    known, kind = mobius.registry, module.config.model_type
    task = kind in known and (known.get_task(kind) or getattr(known.get(kind), "default_task", ""))
    if task not in ("text-generation", "") or getattr(module.config, "quantization_config", None):
        what = f"a key-value cache for the architecture '{kind}'"
        what = "support for quantized checkpoints" if task == "text-generation" else what
        raise InputError(f"the exporter, mobius, lacks {what}. {_WITHOUT_CACHE}")
    size = 4 * sum(it.numel() for it in module.parameters())
    to_load = sum(it.nbytes for it in module.parameters() if it.is_meta)
    require_room("the model's weights", to_load, size)


def export_decoder(model: Model, data: Data) -> OnnxModel:
    """Exports and checks the model. Weights go straight to a side file, to avoid a second copy."""
    require_decoder(model)
    module, tokens = model.on("cpu").content(), _text(data)
    # Unwraps torch.compile.
    source = EagerModel(getattr(module, "_orig_mod", module), model.provenance)
    # GroupQueryAttention is faster, but supports only some head sizes and kinds of attention.
    for is_grouped in (True, False):
        progress.announce("exporting to ONNX")
        made = _with_layer_ids(_built(source.content(), is_grouped), source, tokens)
        progress.announce("checking the export")
        if not (fault := _fault(copy.copy(made), source, tokens)):  # a copy, to free its session
            return made
    raise InputError(
        f"the export differs from the torch model {fault}. mobius builds the graph from the "
        f"model's config, and may miss a setting there, or a change to its code. {_WITHOUT_CACHE}"
    )


def _inner(root: nn.Module) -> Any:
    kind = plugins.locate("transformers.PreTrainedModel")
    return next((it for it in root.modules() if isinstance(it, kind)), root)


def _text(data: Data) -> Tensor:
    """The first text's tokens, extended if they are too few to exercise attention."""
    batch = data.first()
    if others := set(map(str, batch.names or range(1, len(batch.inputs)))) - {TOKENS, MASK}:
        raise InputError(f"a file with a cache takes no input {min(others)!r}. {_WITHOUT_CACHE}")
    if MASK in batch.named and not all(is_right_padded(it.named[MASK]) for it in data):
        raise InputError(f"{PAD_RIGHT} {_WITHOUT_CACHE}")
    tokens = batch.named.get(TOKENS, batch.inputs[0])[0]
    tokens = tokens[batch.named[MASK][0] != 0] if MASK in batch.named else tokens
    return torch.cat([tokens, torch.arange(_FEW_TOKENS)[len(tokens) :]])[None]


def _with_layer_ids(built: ir.Model, source: Model, tokens: Tensor) -> OnnxModel:
    few = Batch((tokens[:, :_FEW_TOKENS],), (TOKENS,))
    named = OnnxModel(OnnxFile.spilled(built), source.provenance).named_after([source], few)
    # The file gets shipped, so keep the names of the model's source files out of it.
    ids = {node: layer_id_of(node) for node in named.graph if LAYER_ID_KEY in node.metadata_props}
    named.source_lines = {own.key: own.source for own in ids.values() if own.source}
    for node, own in ids.items():
        node.metadata_props[LAYER_ID_KEY] = replace(own, source=None).to_json()
    count = sum(it.numel() for it in source.content().parameters())
    return with_notes(with_graph(named, named.graph), named, source.provenance, count)


def _built(root: nn.Module, is_grouped: bool) -> ir.Model:
    import mobius

    module = _inner(root)
    kind = module.config.model_type
    logging.getLogger("mobius").setLevel(logging.ERROR)  # it warns of each buffer that it skips
    # Queries, keys and values stay three layers, unless they are one in torch.
    is_apart = any(name.endswith(".k_proj") for name, _ in module.named_modules())
    unpacked = replace(mobius.get_ep("cpu"), name=_UNPACKED, qkv_pack_dtypes=frozenset())
    mobius.register_ep(unpacked, overwrite=True)
    try:
        with scratch.folder() as folder:
            module.config.save_pretrained(folder)
            provider = "default" if not is_grouped else _UNPACKED if is_apart else "cpu"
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
    built.graph.name = kind  # instead of the temporary folder's path
    _tie(built.graph, weights)
    _set_windows(built.graph, module.config)
    passes.RemoveUnusedNodesPass()(built)
    _name_nodes(built.graph, _owners(root, weights), root)
    stored = (name for name in built.graph.initializers if name in weights)
    built.metadata_props[WEIGHT_NAMES_KEY] = json.dumps(dict.fromkeys(stored, False))
    return built


def _tie(graph: ir.Graph, weights: Mapping[str, Tensor]) -> None:
    """Shares a tied head with the embedding again. mobius stores some a second time, transposed."""
    tables = {weights[n].data_ptr(): it for n, it in graph.initializers.items() if n in weights}
    for name, tensor in weights.items():
        if (head := graph.initializers.get(f"{name}_t")) and tensor.data_ptr() in tables:
            turned = ir.node("Transpose", [tables[tensor.data_ptr()]], {"perm": [1, 0]})
            graph.insert_before(graph[0], turned)
            head.replace_all_uses_with(turned.outputs[0])


def _set_windows(graph: ir.Graph, config: Any) -> None:
    """Sets each layer's sliding window, which mobius loses if only some layers have one. The export
    check would catch that only on a text that is longer than the window."""
    found = (node for node in graph if node.op_type == "GroupQueryAttention")
    for node, kind in zip(found, getattr(config, "layer_types", None) or (), strict=False):
        window = config.sliding_window if kind == "sliding_attention" else -1
        node.attributes.add(ir.AttrInt64("local_window_size", window))


def _owners(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """The module that each of mobius's weights came from. It is found by shared storage, since
    mobius renames and splits weights but seldom copies them."""
    stored = {it.untyped_storage().data_ptr(): name for name, it in module.named_parameters()}
    return {
        name: stored.get(it.untyped_storage().data_ptr(), name).rpartition(".")[0]
        for name, it in weights.items()
    }


def _name_nodes(graph: ir.Graph, owners: Mapping[str, str], module: nn.Module) -> None:
    """Names the nodes as torch's older exporter does: `/model/layers.0/mlp/up_proj/MatMul`."""
    seen: Counter[str] = Counter()
    silus = (name for name, it in module.named_modules() if "SiLU" in type(it).__name__)
    silu_in = {name.rpartition(".")[0]: name for name in silus}
    for node in graph:
        names = (str(it.name) for it in node.inputs if it and it.is_initializer())
        found = (owners.get(name.partition("__")[0].removesuffix("_t")) for name in names)
        scopes = ast.literal_eval(node.metadata_props.get("pkg.onnxscript.name_scopes", "[]"))
        path = next(filter(None, found), ".".join(filter(None, scopes)))
        if any(it.op_type == "Sigmoid" for it in (node, *node.predecessors())):
            path = silu_in.get(path, path)  # mobius expands SiLU, and gives it no module
        name = "/".join(["", *filter(None, re.split(r"\.(?!\d)", path)), node.op_type])
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
        node.metadata_props.clear()
    for number, value in enumerate(value for node in graph for value in node.outputs):
        if value.name and not value.is_graph_output():
            value.name = f"v{number}"  # the original names would add 0.1 MB


@torch.no_grad()
def _fault(made: OnnxModel, source: Model, tokens: Tensor) -> str | None:
    """How the export differs from the source, or None. It runs one text whole, and then in pieces
    through the cache."""
    (_, want), *others = source.run(Batch((tokens,), (TOKENS,))).items()
    if more := [path for path, _ in others if not path.startswith("past_key_values")]:
        raise InputError(f"a file with a cache has no output '{more[0]}'. {_WITHOUT_CACHE}")
    is_half = any(it.element_size() < 4 for it in source.content().parameters())
    least_db, count = HALF_PRECISION_DB if is_half else SAME_KERNELS_DB, tokens.shape[1]
    ends = [count // 2, *range(count - _TOKENS_ONE_BY_ONE, count + 1)]
    for how, stops in (("without its cache", [count]), ("with its cache", ends)):
        past = None
        for start, stop in pairwise([0, *stops]):
            try:
                found, past = made.step(tokens[:, start:stop], past)
            except InputError as error:
                return f"{how}: {error}"
            if fault := difference({"": want[:, start:stop]}, {"": found}, least_db):
                return f"{how}: {fault}"
            del found
    return None
