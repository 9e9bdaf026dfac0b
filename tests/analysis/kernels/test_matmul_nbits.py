import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import pipeline
from pipeline.models.onnx import files
from tests.helpers import alarms, row

K, N = 256, 8
INPUTS = torch.randn(4, K, generator=torch.Generator().manual_seed(0))


def model_of(nodes, **stored):
    ends = ([helper.make_tensor_value_info(n, 1, ["m", it])] for n, it in (("x", K), ("y", N)))
    tensors = [numpy_helper.from_array(it, name) for name, it in stored.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "g", *ends, tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def packed(bits=4, block_size=32, z=None, g=None, **level):
    levels = np.random.default_rng(0).integers(0, 256, (N, K * bits // 8), np.uint8)
    stored = {"w": levels.reshape(N, K // block_size, -1)}
    stored |= {"s": np.full((N, K // block_size), 0.1, np.float32), "z": z, "g": g}
    inputs = ["x", *(name * (it is not None) for name, it in stored.items())]
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block_size}
    node = helper.make_node(
        "MatMulNBits", inputs, ["y"], "layer", domain="com.microsoft", **sizes, **level
    )
    return model_of([node], **{name: it for name, it in stored.items() if it is not None})


def plainly(proto, inputs=INPUTS):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {"x": inputs.numpy()})[0]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"accuracy_level": 4}, None),
        ({"accuracy_level": 4, "bits": 8}, None),
        ({"accuracy_level": 4, "block_size": 16}, None),
        ({}, "float_math"),
        ({"accuracy_level": 3}, "float_math"),
        ({"bits": 8}, "accuracy_level"),
        ({"bits": 8, "accuracy_level": 0}, "accuracy_level"),
        ({"accuracy_level": 4, "g": np.arange(K, dtype=np.int32) // 32}, "group_index"),
        ({"accuracy_level": 4, "z": np.full((N, K // 32), 7.5, np.float32)}, "float_zero_points"),
        ({"accuracy_level": 4, "bits": 2, "block_size": 16}, "block_size"),
    ],
)
def test_a_kernel_is_called_integer_only_where_it_really_rounds_its_input(setting, cause):
    proto = packed(**setting)
    in_float = plainly(packed(**setting | {"accuracy_level": 1}))

    result = pipeline.kernels([pipeline.load_model(proto)], INPUTS)

    own = row(result, "kernels")
    assert own["integer"] == (not np.allclose(plainly(proto), in_float, atol=1e-3))
    assert own["causes"] == ([cause] if cause else [])
    assert [it.cause for it in alarms(result)] == ([] if cause in (None, "float_math") else [cause])


@pytest.mark.parametrize(("bits", "codes"), [(4, []), (8, ["input_rounding"])])
def test_input_rounding_far_under_the_weights_own_error_is_no_alarm(bits, codes):
    """An outlier of 127 makes each block's step 1. Its weights are 0, so the rest, with a variance
    of 100, keeps 10 log(100 × 12) = 31 dB."""
    proto, inputs = packed(bits, accuracy_level=4), 10 * INPUTS
    levels = numpy_helper.to_array(proto.graph.initializer[0]).copy()
    levels[..., 0], inputs[:, ::32] = {4: 0x88, 8: 0x80}[bits], 127
    proto.graph.initializer[0].CopyFrom(numpy_helper.from_array(levels, "w"))

    result = pipeline.kernels([pipeline.load_model(proto)], inputs)

    assert row(result, "input_rounding")["sqnr_db"] == pytest.approx(31, abs=3)
    assert [it.code for it in alarms(result)] == codes


def test_weights_in_a_side_file_run_on_the_kernel_that_users_get(tmp_path, monkeypatch):
    """onnxruntime makes a MatMulNBits of these two, which rounds its input only if it may pack."""
    nodes = [
        helper.make_node("DequantizeLinear", ["w", "s"], ["weight"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "weight"], ["y"]),
    ]
    levels = np.random.default_rng(0).integers(-127, 128, (K, N), np.int8)
    proto = model_of(nodes, w=levels, s=np.full((K // 32, N), 0.1, np.float32))
    expected = plainly(proto)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    monkeypatch.setattr(files, "MAX_BYTES_HELD", 1024)

    model = pipeline.load_model(tmp_path / "model.onnx")

    assert model.file.path is not None
    (found,) = model.run(pipeline.load_data(INPUTS).first()).values()
    assert np.array_equal(found, expected)
