"""Small ONNX models from a few lines of ONNX's text syntax. A layer goes by its output's name."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import pipeline
from pipeline.models.onnx.model import OnnxModel

MAP = (1, 4, 8, 8)
SCALARS = {"s": np.float32(0.1), "z": np.uint8(128), "z16": np.int16(0)}


def graph(body, shape=MAP, outputs="y", opset=18, **stored):
    """The input is `x`. A stored tensor is an array, or a tuple that gives the shape of one.

    `w` is a 1×1 kernel from 4 to 4 channels; `s`, `z` and `z16` are a scale and zero points.
    """
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f"g (x) => ({outputs}) {{ {body} }}"
    )
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    used = {name for node in model.graph.node for name in node.input} | set(stored)
    for name, value in {"w": (4, 4, 1, 1), **SCALARS, **stored}.items():
        array = np.ones(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
        if name in used:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return onnx.shape_inference.infer_shapes(model)


def rounded(source, name, zero_point="z"):
    """Lines that quantize and dequantize a tensor."""
    return f"""
        {name}_q = QuantizeLinear({source}, s, {zero_point})
        {name} = DequantizeLinear({name}_q, s, {zero_point})
    """


def deploy(model, target="bpu_bayes", **options):
    """Open axes get a length of 8."""
    lengths = [axis.dim_value or 8 for axis in model.graph.input[0].type.tensor_type.shape.dim]
    models = {"net": OnnxModel(model)}
    return pipeline.deploy_device(models, torch.randn(lengths), target=target, **options)


def devices(result):
    return {item["layer"]: item["device"] for item in result.tables["placement"]}


def off_accelerator(result):
    return [layer for layer, device in devices(result).items() if device != "accelerator"]


def partitions(result):
    return result.summary["partitions"]["net"]
