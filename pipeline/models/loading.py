"""Turns a file or a live object into a Model."""

from __future__ import annotations

import copy
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from pipeline.core.errors import InputError, with_home
from pipeline.models.base import Model, Provenance
from pipeline.models.checkpoints import with_weights
from pipeline.models.eager import EagerModel
from pipeline.models.graph.archive import NeedsTrustError, read_program, read_safetensors
from pipeline.models.graph.guards import stated_guards
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import adopt_module, is_exported_graph, module_from_program
from pipeline.models.name_map import NameMap
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.qat_weights import find_qat_weights
from pipeline.models.runtime_names import RUNTIME_OF_SUFFIX, built_in, runtime_of
from pipeline.models.shared_weights import whole_bytes

_COMPILED = "_orig_mod"  # where `torch.compile` keeps the module that it wraps
_EXPORT_IT = (
    "A module does not declare its inputs: export it first, or give `runtime` to `quantize`."
)
_OPT_IN = "If you trust the file, set trust_pickle=true beside the model's path."


def load_model(
    source: Any,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    trust_pickle: bool = False,
    names: Mapping[str, str] | None = None,
    runtime: Any = None,
    cut: str | bool = "auto",
) -> Model:
    """Loads an `nn.Module`, an `ExportedProgram`, or a `.pt2`, `.onnx`, `.xml` or `.pte` file.

    `checkpoint` is loaded into the module, in place. `trust_pickle` allows files that can run code
    when they are loaded. `names` maps this model's layer names, or module paths above them, to the
    reference's. `runtime` runs a file or lowers a graph, and is a runtime's name or the dotted path
    of your own. `cut` names the module after which the model stays in float Python, and False keeps
    a detector whole.
    """
    model = _as_model(with_weights(source, checkpoint, trust_pickle)[0], trust_pickle)
    if isinstance(model, EagerModel) and cut != "auto":
        model = copy.copy(model)
        model.cut = cut
    elif isinstance(cut, str) and cut != "auto":
        raise InputError("`cut` needs the model's own code: give its factory, not an exported file")
    if runtime is not None:
        chosen = runtime_of(runtime)
        if chosen.lowers_graphs and isinstance(model, GraphModel):
            model = chosen.lower(model).with_names(model.name_map)
        if model.form not in chosen.forms:
            fact = f"{chosen.name} cannot run this model, whose form is '{model.form}'"
            raise InputError(f"{fact}. {_EXPORT_IT}" if model.keeps_modules else fact)
        model = model.with_runtime(chosen)
    return model.with_names(NameMap(names)) if names else model


def _as_model(source: Any, trust_pickle: bool) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        return _read(with_home(source), trust_pickle)
    if isinstance(source, onnx.ModelProto):
        return OnnxModel(source)
    if isinstance(source, ExportedProgram):
        guards = stated_guards(source)
        return GraphModel(adopt_module(source.module(check_guards=False))).with_guards(guards)
    if not isinstance(source, nn.Module):
        raise InputError(f"expected an nn.Module or a path, not a {type(source).__name__}")
    if isinstance(source, GraphModule) and is_exported_graph(source):
        return GraphModel(adopt_module(source)).with_guards(stated_guards(source))
    is_compiled = [name for name, _ in source.named_children()] == [_COMPILED]
    return EagerModel(source).with_names(NameMap({_COMPILED: ""} if is_compiled else {}))


def _read(path: Path, trust_pickle: bool) -> Model:
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    if path.suffix.lower() == ".onnx":
        model = OnnxModel(OnnxFile.read(path))
        model.read_from = path.absolute()
        return model.with_qat_weights(_read_qat_weights(path, model.provenance, trusted=False))
    if runtime := RUNTIME_OF_SUFFIX.get(path.suffix.lower()):
        return built_in(runtime).read(path, trust_pickle)
    return read_graph(path, trust_pickle)  # `with_weights` has dealt with any other suffix


def read_graph(path: Path, trust_pickle: bool = False) -> GraphModel:
    try:
        graph = _graph(*read_program(path, trust_pickle))
    except NeedsTrustError as error:
        raise InputError(f"{path} {error}. {_OPT_IN}") from error
    tuned = _read_qat_weights(path, graph.provenance, trust_pickle)
    graph = GraphModel(graph.module, graph.provenance, tuned)
    graph.read_bytes = whole_bytes(path)
    return graph


def _graph(program: ExportedProgram, provenance: str | None) -> GraphModel:
    if provenance:
        return GraphModel(module_from_program(program), Provenance.from_json(provenance))
    guards = stated_guards(program)
    return GraphModel(module_from_program(program)).with_guards(guards)


def _read_qat_weights(beside: Path, provenance: Provenance, trusted: bool) -> GraphModel | None:
    """The fine-tuned float weights that were saved with a QAT model, if they are still there."""
    path = find_qat_weights(beside)
    wanted = provenance.precision == "quantized" and provenance.tuned_weights_id
    if not wanted or path is None:
        return None
    read = read_program if zipfile.is_zipfile(path) else read_safetensors  # format 1 is a .pt2
    try:
        tuned = _graph(*read(path, trusted))
    except NeedsTrustError as error:
        way_out = _OPT_IN if beside.suffix.lower() == ".pt2" else "No ONNX model needs that."
        raise InputError(
            f"{path} {error}. {way_out} Move the file away to open {beside.name} without it."
        ) from error
    return tuned if tuned.provenance.tuned_weights_id == wanted else None
