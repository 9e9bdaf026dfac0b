"""An input of rank 0, such as a temperature, is one number for a whole batch."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.quantize.capture import to_graph

X = np.float32([[2, 4], [6, 8]])


class Cooled(nn.Module):
    def forward(self, x, t):
        assert t.ndim == 0
        return x / t


@pytest.fixture(params=["N", 4])
def model(request, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        cooled (float[{request.param}, 2] x, float t) => (float[{request.param}, 2] y)
        {{ y = Div(x, t) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return pipeline.load_model(tmp_path / "model.onnx")


def output(model, data):
    (tensor,) = model.run(data.first()).values()
    return tensor.tolist()


@pytest.mark.parametrize("t", [np.array(2, "f4"), np.float32([2, 2])])
def test_a_file_takes_it_once_or_repeated(t, model):
    assert output(model, load_data({"x": X, "t": t})) == [[1, 2], [3, 4]]


def test_one_that_differs_within_a_batch_is_refused(model):
    with pytest.raises(InputError, match="batch_size"):
        output(model, load_data({"x": X, "t": np.float32([1, 2])}))


def test_random_input_gives_it_as_one(model):
    data = load_data(random=True, model=model, batch_size=3)

    assert output(model, data) == data.first().inputs[0].tolist()


def test_a_module_and_its_graph_get_it_with_no_batch_axis():
    eager, data = pipeline.load_model(Cooled()), load_data({"x": X, "t": torch.tensor(2.0)})

    assert output(eager, data) == output(to_graph(eager, data), data) == [[1, 2], [3, 4]]
