"""One quantized layer written node by node, so that a test can change one thing about it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WEIGHT_SHAPES = {"Conv": (8, 8, 1, 1), "ConvTranspose": (8, 8, 1, 1)}
_OUTPUT_AXIS = {"Conv": 0}


def layer(
    op="Conv",
    *,
    x="uint8",  # None: not quantized, and so too for `w` and `y`
    w="int8",
    y="uint8",
    bias=None,  # "float" or "int32"
    bias_factor=1.0,  # on the scale that it should have
    axis=None,  # of the weight's scales; "output" for the usual one
    block=0,
    x_axis=None,
    weights=None,
    scales=(1.0, 1.0, 1.0),
    zero_point=0,  # the weight's
    folded=True,  # False: the weight is stored as floats, before a quantizer of its own
    after=None,  # an operator between the layer and its quantizer
    also=(),  # inner tensors that are outputs too
    **attributes,
):
    """`x` → quantizer → the layer, named `layer` → quantizer → `y`."""
    nodes, stored = [], {}

    def add(op_type, inputs, output, **options):
        nodes.append(helper.make_node(op_type, inputs, [output], **{"name": output, **options}))
        return output

    def qparams(name, scale, dtype, shape=(), zero=0):
        stored[f"{name}_scale"] = np.full(shape, scale, np.float32)
        stored[f"{name}_zero"] = np.full(shape, zero, dtype)
        return [f"{name}_scale", f"{name}_zero"]

    def rounded(source, name, parameters, **options):
        integers = add("QuantizeLinear", [source, *parameters], f"{name}_q", **options)
        return add("DequantizeLinear", [integers, *parameters], f"{name}_dq", **options)

    weights = np.ones(_WEIGHT_SHAPES.get(op, (8, 8))) if weights is None else np.asarray(weights)
    is_conv = op.startswith("Conv")
    width = weights.shape[1] * attributes.get("group", 1) if op == "Conv" else weights.shape[0]
    inputs = ["x"]
    if x:
        along = {} if x_axis is None else {"axis": x_axis}
        inputs = [rounded("x", "x", qparams("x", scales[0], x, (width,) * len(along)), **along)]
    if op in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        axis = _OUTPUT_AXIS.get(op, 1) if axis == "output" else axis
        shape, along = ((), {}) if axis is None else ((weights.shape[axis],), {"axis": axis})
        if block:
            shape = [n // block if i == axis else n for i, n in enumerate(weights.shape)]
            along["block_size"] = block
        stored["w"] = weights.astype(w if w and folded else np.float32)
        parameters = qparams("w", scales[1], w, shape, zero_point) if w else None
        if w and folded:
            inputs.append(add("DequantizeLinear", ["w", *parameters], "w_dq", **along))
        else:
            inputs.append(rounded("w", "w", parameters, **along) if w else "w")
    elif op in ("Add", "Mul", "Sub"):
        inputs.append(rounded("x", "other", qparams("other", 2, w)) if w else "x")
    if bias:
        stored["b"] = np.ones(weights.shape[_OUTPUT_AXIS.get(op, 1)], bias.replace("float", "f"))
        parameters = (
            qparams("b", scales[0] * scales[1] * bias_factor, "int32") if bias == "int32" else None
        )
        inputs.append(add("DequantizeLinear", ["b", *parameters], "b_dq") if parameters else "b")
    last = add(op, inputs, "result", name="layer", **attributes)
    last = add(after, [last], "after") if after else last
    last = rounded(last, "y", qparams("y", scales[2], y)) if y else last

    def tensor(name, shape=None):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        nodes,
        "one layer",
        [tensor("x", ["batch", width, *[4] * (weights.ndim - 2) * is_conv])],
        [tensor(name) for name in (last, *also)],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
