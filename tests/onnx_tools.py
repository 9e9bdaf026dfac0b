"""Makes ONNX files as users do: with torch's two exporters and onnxruntime's quantizers."""

import onnx
import torch
from onnx import numpy_helper
from onnxruntime import quantization as ort
from onnxruntime.quantization.shape_inference import quant_pre_process


def export(module, inputs, path, exporter="legacy", fixed=False, opset=None, **options):
    """`inputs` maps names to tensors. Their first axis stays symbolic unless `fixed`."""
    if exporter == "legacy":
        axes = None if fixed else {name: {0: "batch"} for name in inputs}
        options = {"dynamo": False, "dynamic_axes": axes, **options}
    else:
        shapes = None if fixed else [{0: torch.export.Dim.AUTO}] * len(inputs)
        options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False, **options}
    arguments = tuple(inputs.values())
    torch.onnx.export(
        module, arguments, path, input_names=list(inputs), opset_version=opset, **options
    )
    return path


class Reader(ort.CalibrationDataReader):
    def __init__(self, inputs):
        self._batches = iter([{name: tensor.numpy() for name, tensor in inputs.items()}])

    def get_next(self):
        return next(self._batches, None)


def quantize(source, inputs, how, **options):
    """`how` is steps joined by `+`, from: optimized, qdq, qdq16, qoperator, dynamic."""
    for step in filter(None, how.split("+")):
        target = source.with_name(f"{source.stem}_{step}.onnx")
        if step == "optimized":
            quant_pre_process(source, target, skip_symbolic_shape=True)
        elif step == "dynamic":
            ort.quantize_dynamic(source, target, weight_type=ort.QuantType.QUInt8, **options)
        else:
            ort.quantize_static(source, target, Reader(inputs), **_STATIC[step], **options)
        source = target
    return source


_STATIC = {
    # Seven-bit weights, so that no processor saturates.
    "qdq": {"reduce_range": True},
    "qdq16": {"activation_type": ort.QuantType.QUInt16, "weight_type": ort.QuantType.QInt16},
    "qoperator": {
        "quant_format": ort.QuantFormat.QOperator,
        "activation_type": ort.QuantType.QUInt8,
        "reduce_range": True,
    },
}


def stored(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def without_traces(path):
    """A copy whose nodes and tensors are merely numbered, as some converters leave them."""
    model = onnx.load(path)
    graph = model.graph
    kept = {"", *(value.name for value in (*graph.input, *graph.output))}
    numbers = {}

    def numbered(name):
        return name if name in kept else numbers.setdefault(name, f"nt{len(numbers)}")

    for position, node in enumerate(graph.node):
        node.name = f"n{position}"
        node.input[:], node.output[:] = [*map(numbered, node.input)], [*map(numbered, node.output)]
        del node.metadata_props[:]
    for tensor in graph.initializer:
        tensor.name = numbered(tensor.name)
    del graph.value_info[:]
    target = path.with_name(f"{path.stem}_n.onnx")
    onnx.save(model, target)
    return target
