import numpy as np
import onnx.parser
import pytest
import timm
import torch
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.binding import conform
from pipeline.models.eager.input_faults import explain_failure
from tests.helpers import row


def onnx_model(signature, body):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return pipeline.load_model(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"))


def explained(module, tensor):
    with pytest.raises(Exception) as caught:
        module(tensor)
    return explain_failure(module, Batch((tensor,), ("x",)), caught.value)


@pytest.mark.parametrize(
    ("expected", "found", "hint"),
    [
        ((None, 3, 8, 8), (2, 8, 8, 3), r"\[any, 3, 8, 8\], not \[2, 8, 8, 3\].*looks like NHWC"),
        ((1, 3, 8, 8), (2, 9, 9, 3), "looks like NHWC"),
        ((None, 8, 8, 3), (2, 3, 8, 8), "model takes NHWC"),
        ((None, 1, 8, 8), (2, 8, 8), "channel axis"),
        ((None, 3, 8, 8), (2, 1, 3, 8, 8), "batch axis of its own"),
        ((4, 3), (2, 3), "batch_size to 4"),
        ((None, 3, 8, 8), (2, 3, 9, 9), r"9, 9\]\.$"),
    ],
)
def test_a_wrong_shape_gets_the_hint_that_fits(expected, found, hint):
    with pytest.raises(InputError, match=hint):
        conform(Batch((torch.zeros(found),)), [InputSpec("x", torch.float32, expected)])


def test_integers_are_not_wrapped_round():
    with pytest.raises(InputError, match="do not fit"):
        conform(Batch((torch.tensor([300]),)), [InputSpec("x", torch.uint8, None)])


def test_an_eager_failure_is_explained_only_where_the_input_may_be_at_fault():
    convs = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(5, 4, 1))
    transformer = timm.create_model("test_vit")

    assert "[any, 3, any, any], not [2, 8, 8, 3]. The data looks like NHWC" in explained(
        convs, torch.zeros(2, 8, 8, 3)
    )
    assert "[any, 4], not [2, 5]" in explained(nn.Linear(4, 1), torch.zeros(2, 5))
    assert "[any, 3, 160, 160], not" in explained(transformer, torch.zeros(1, 3, 8, 8))
    assert "raw pixels" in explained(convs, torch.zeros(2, 3, 8, 8, dtype=torch.uint8))
    assert "must have" not in explained(convs, torch.zeros(2, 3, 8, 8))
    assert explained(nn.Module(), torch.zeros(1)) == ""


@pytest.mark.parametrize("mask", ["attention_mask", "input_mask"])
def test_token_types_that_a_file_does_not_take_are_dropped(mask):
    model = onnx_model(
        f"(int64[n] input_ids, int64[n] {mask}) => (int64[n] y)", f"y = Sub(input_ids, {mask})"
    )
    values = torch.tensor([[7], [100], [1]])
    names = ("input_ids", "token_type_ids", "attention_mask")

    assert model.run(Batch(tuple(values), names))[""].tolist() == [6]
    with pytest.raises(InputError, match=rf"takes \(input_ids, {mask}\), but the data holds"):
        model.run(Batch(tuple(values[:2]), names[:2]))


def test_text_takes_the_length_and_inputs_that_a_file_fixes(text_folder):
    model = onnx_model("(int32[n, 4] input_ids) => (int32[n, 4] y)", "y = Identity(input_ids)")

    (batch,) = load_data(["good", "bad film good"], model=model, preprocess=text_folder)

    assert model.run(batch)[""].tolist() == [[2, 5, 3, 0], [2, 6, 7, 3]]


def test_lengths_of_five_and_nine_and_a_short_last_batch_all_count():
    model = onnx_model("(float[n, t] x) => (float[n, t] y)", "y = Identity(x)")
    # Each sample's highest score is its first, so it is right where its label is 0.
    batches = [
        (-np.arange(float(length)).repeat(len(labels)).reshape(length, -1).T, np.array(labels))
        for length, labels in [(5, [0, 0, 1]), (9, [0, 1]), (5, [0, 0])]
    ]

    result = pipeline.evaluate([nn.Identity(), model], load_data(batches, label=1, batch_size=4))

    scores = row(result, "scores", model="model1")
    assert (scores["samples"], scores["accuracy"]) == (7, 5 / 7)


def test_an_analysis_of_an_eager_model_shows_the_hint():
    with pytest.raises(InputError, match=r"not \[2, 8, 8, 3\]. The data looks like NHWC"):
        pipeline.check_shared(nn.Sequential(nn.Conv2d(3, 4, 1)), torch.zeros(2, 8, 8, 3))
