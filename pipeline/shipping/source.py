"""The float ONNX model that `quantize` and `tune` start from."""

from __future__ import annotations

from typing import Literal

from pipeline.core.errors import InputError
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.decoder_export import export_decoder, is_decoder
from pipeline.quantize.onnx_export import to_onnx


def exported(
    model: Model, data: Data, opset: int | None = None, kv_cache: bool | Literal["auto"] = "auto"
) -> OnnxModel:
    if (
        is_decoder(model) and model.provenance.precision == "float"
        if kv_cache == "auto"
        else kv_cache
    ):
        return export_decoder(model, data)
    return to_onnx(model, data, opset)


def float_onnx(model: Model, data: Data) -> OnnxModel:
    """An ONNX file as it is, or a torch model's export."""
    if model.provenance.precision != "float":
        raise InputError(
            "this model is quantized already. Give the float model that it was made from or, to "
            "judge it as it is, run +experiment=compare 'models=[float.onnx,int8.onnx]'."
        )
    return exported(model, data)
