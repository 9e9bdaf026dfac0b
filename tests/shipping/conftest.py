"""A float ONNX file as a colleague would hand it over, with samples beside it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def write_float(path, batch="n"):
    """Two linears with a Softsign, which nothing quantizes, between them."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (32, 64), "w2": (64, 64)}
    stored = [
        numpy_helper.from_array(rng.normal(0, 0.2, it).astype("f4"), name)
        for name, it in shapes.items()
    ]
    nodes = [
        helper.make_node("MatMul", ["features", "w1"], ["a"], "first"),
        helper.make_node("Softsign", ["a"], ["b"], "bend"),
        helper.make_node("MatMul", ["b", "w2"], ["logits"], "second"),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, width])]
        for name, width in (("features", 32), ("logits", 64))
    ]
    graph = helper.make_graph(nodes, "net", *ends, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"licence": "ours"})
    onnx.save(model, path)
    return path


@pytest.fixture
def x():
    return np.random.default_rng(1).normal(size=(120, 32)).astype("f4")


@pytest.fixture
def float_file(tmp_path, x, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=x)
    (tmp_path / "given").mkdir()
    return write_float(tmp_path / "given/float.onnx", getattr(request, "param", "n"))
