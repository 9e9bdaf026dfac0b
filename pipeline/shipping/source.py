"""Brings a model into the format that a runtime deploys, where `quantize` and `tune` start."""

from __future__ import annotations

import logging
from typing import Any, Literal

from pipeline.core.errors import InputError, UnfitRuntimeError
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.loading import load_model
from pipeline.models.onnx.model import OnnxModel, has_kv_cache
from pipeline.models.runtime_names import require_installed, runtime_of
from pipeline.quantize.calibration import convert
from pipeline.quantize.decoder_export import export_decoder, is_decoder
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe

_LOG = logging.getLogger(__name__)


def is_language_model(model: Model) -> bool:
    """Whether the model has a key-value cache, or will be exported with one."""
    return has_kv_cache(model) or is_decoder(model)


def exported(
    model: Model, data: Data, opset: int | None = None, kv_cache: bool | Literal["auto"] = "auto"
) -> OnnxModel:
    """Exports to ONNX. With `auto`, a language model falls back to an export without its cache."""
    if kv_cache is True and opset is not None:
        raise InputError("with kv_cache, the exporter picks the opset. Leave `opset` unset.")
    if kv_cache is True and not isinstance(model, OnnxModel):
        return export_decoder(model, data)
    if kv_cache and opset is None and is_decoder(model):
        try:
            return export_decoder(model, data)
        except InputError as error:
            _LOG.warning("exporting without a key-value cache: %s", error)
    return to_onnx(model, data, opset)


def deployed(model: Model, data: Data, runtime: Any = None, **for_onnx: Any) -> Model:
    """The model in the runtime's format: a file unchanged, or a torch model exported. Without a
    `runtime`, a file keeps the runtime that it has."""
    if isinstance(model, OnnxModel):
        model.require_onnx("quantizing or exporting")
    chosen = model.backend if runtime is None else runtime_of(runtime)
    if chosen.support.runtime == chosen.name:  # a built-in one
        require_installed(chosen.name)
    if model.why_no_layers:
        raise InputError(f"this file cannot be quantized or exported: {model.why_no_layers}")
    if not chosen.lowers_graphs:
        source = model.source_graph() or model
        return load_model(exported(source, data, **for_onnx), runtime=runtime)
    if model.form in chosen.forms:
        return model.with_runtime(chosen)
    if is_decoder(model):
        raise UnfitRuntimeError(
            f"a causal language model is not lowered to {chosen.name}: the program would have no "
            "key-value cache, so its speed would mislead. Use runtime=onnxruntime."
        )
    if model.runtime != "torch":
        raise UnfitRuntimeError(
            f"{chosen.name} deploys torch models, and cannot take a file whose form is "
            f"'{model.form}'. Give the model's factory or a .pt2 file, or choose another runtime."
        )
    if recipe := model.provenance.recipe:  # it may have been calibrated for another runtime
        chosen.support.require(recipe)
    is_float = model.provenance.precision == "float"
    graph = fuse(model, data) if is_float else convert(model).on("cpu")
    return chosen.lower(graph, data)


def float_source(
    model: Model, data: Data, runtime: Any = None, recipe: Recipe | None = None
) -> Model:
    """The float model to quantize. A `recipe` that the runtime cannot run is refused before the
    export."""
    if recipe:
        (runtime_of(runtime) if runtime else model.backend).support.require(recipe.to_mapping())
    if model.provenance.precision != "float":
        raise InputError(
            "this model is quantized already. Give the float model that it was made from or, to "
            "judge it as it is, run +experiment=compare 'models=[float.onnx,int8.onnx]'."
        )
    return deployed(model, data, runtime)
