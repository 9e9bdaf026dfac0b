"""The stages that make a model, as Python functions. Each takes its options from its stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core import configs, notebook
from pipeline.core.configs.schemas import signature_with
from pipeline.core.errors import InputError
from pipeline.data.loading import as_data
from pipeline.models.base import Model
from pipeline.models.cut.pairing import cut_alike, prepared_like
from pipeline.models.loading import load_model
from pipeline.shipping.options import with_entries
from pipeline.shipping.result import WithModel
from pipeline.stages import making
from pipeline.stages.base import Context, Product

Function = TypeVar("Function", bound=Callable[..., WithModel])

_PRODUCTS = {"float": Product.FLOAT, "fake_quantized": Product.FAKE_QUANTIZED}
_ONLY_IN_EXPERIMENTS = ("kind", "model", "data", "save", "optional")


def _options_of(stage: type[making.Maker]) -> Callable[[Function], Function]:
    """Shows the stage's options and details in `help` and in a notebook's completion."""

    def described(function: Function) -> Function:
        vars(function)["__signature__"] = signature_with(function, stage, _ONLY_IN_EXPERIMENTS)
        function.__doc__ = f"{function.__doc__}\n\n    {stage.__doc__}"
        return function

    return described


@_options_of(making.Train)
def train(model: Any, data: Any, **options: Any) -> WithModel:
    """Gives a trained copy of a float module as `.model`. Set `epochs`, which is 0 by default."""
    return _run(making.Train, "train", model, data, options)


@_options_of(making.Fuse)
def fuse(model: Any, data: Any, **options: Any) -> WithModel:
    """Gives a float torch model's fused graph as `.model`."""
    return _run(making.Fuse, "fuse", model, data, options)


@_options_of(making.Calibrate)
def calibrate(model: Any, data: Any, *, runtime: Any = None, **options: Any) -> WithModel:
    """Gives a fake-quantized graph as `.model`, planned for `runtime` (onnxruntime by default)."""
    return _run(making.Calibrate, "calibrate", model, data, options, runtime)


@_options_of(making.Qat)
def qat(model: Any, data: Any, *, runtime: Any = None, **options: Any) -> WithModel:
    """Gives a fake-quantized graph after quantization-aware training as `.model`."""
    return _run(making.Qat, "qat", model, data, options, runtime)


@_options_of(making.Convert)
def convert(model: Any, **options: Any) -> WithModel:
    """Gives the converted form of a fake-quantized graph as `.model`."""
    return _run(making.Convert, "convert", model, None, options)


@_options_of(making.ExportOnnx)
def export_onnx(model: Any, data: Any, *, runtime: Any = None, **options: Any) -> WithModel:
    """Gives a torch model in the format of `runtime` (onnxruntime by default) as `.model`."""
    return _run(making.ExportOnnx, "export_onnx", model, data, options, runtime)


@notebook.progress_bar()
def _run(
    stage_class: type[making.Maker],
    kind: str,
    model: Any,
    data: Any,
    options: dict[str, Any],
    runtime: Any = None,
) -> WithModel:
    """Runs one stage with no experiment around it. Nothing is written or cached."""
    for name in options.keys() & _ONLY_IN_EXPERIMENTS:
        raise InputError(
            f"{kind}: `{name}` is only for experiments. To save, use .model.save(path)"
        )
    source = load_model(model)
    if (found := _product(source)) not in (wanted := stage_class.takes["model"]):
        hint = " For an ONNX file, use quantize." * (found is Product.DEPLOYED)
        raise InputError(f"{kind} needs {wanted}, and was given {found}.{hint}")
    values: dict[str, Any] = {"model": source}
    if "data" in stage_class.takes:
        named, samples = cut_alike(values, as_data(data, source))
        values = {**named, "data": samples}
        if "holdout" in stage_class.takes and options.get("holdout") is not None:
            values["holdout"] = prepared_like(options["holdout"], samples, source)
    fields = with_entries(options) | {edge: edge for edge in values} | {"kind": kind, "save": False}
    stage = configs.parse(stage_class, fields, kind, strict=False)
    entry = runtime if isinstance(runtime, Mapping) else {"name": runtime or "onnxruntime"}
    context = Context(kind, list(options), Path(), 0, "cpu", values, {kind: stage}, runtime=entry)
    stage.require_runtime(context)
    outcome = stage.run(context)
    result = WithModel(**dict(outcome.result))
    result._model = outcome.value
    return result


def _product(model: Model) -> Product:
    if model.form not in ("eager", "graph"):
        return Product.DEPLOYED
    return _PRODUCTS.get(model.provenance.precision, Product.QUANTIZED)
