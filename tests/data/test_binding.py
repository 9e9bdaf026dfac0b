import re

import numpy as np
import onnx.parser
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import pipeline
from pipeline import InputError, load_data
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.binding import call_arguments, conform
from pipeline.models.eager.failure import explain_failure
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
        ((None, 3, 8, 8), (2, 8, 8, 3), r"\[any, 3, 8, 8\].*\[2, 8, 8, 3\].*NHWC"),
        ((1, 3, 8, 8), (2, 9, 9, 3), "looks like NHWC"),
        ((None, 8, 8, 3), (2, 3, 8, 8), "model takes NHWC"),
        ((None, 1, 8, 8), (2, 8, 8), "channel axis"),
        ((None, 3, 8, 8), (2, 1, 3, 8, 8), "batch axis of its own"),
        ((4, 3), (2, 3), "batch_size.* 4"),
        ((None, 3, 8, 8), (2, 3, 9, 9), r"9, 9\]\.$"),
    ],
)
def test_a_wrong_shape_gets_the_hint_that_fits(expected, found, hint):
    with pytest.raises(InputError, match=hint):
        conform(Batch((torch.zeros(found),)), [InputSpec("x", torch.float32, expected)])


def test_integers_are_not_wrapped_round():
    with pytest.raises(InputError, match="uint8"):
        conform(Batch((torch.tensor([300]),)), [InputSpec("x", torch.uint8, None)])


def test_an_eager_failure_is_explained_only_where_the_input_may_be_at_fault():
    convs = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(5, 4, 1))
    transformer = timm.create_model("test_vit")

    channels_last = explained(convs, torch.zeros(2, 8, 8, 3))
    assert re.search(r"\[any, 3, any, any\].*\[2, 8, 8, 3\].*NHWC", channels_last)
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
    with pytest.raises(InputError, match=rf"\(input_ids, {mask}\)"):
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
    with pytest.raises(InputError, match=r"\[2, 8, 8, 3\].*NHWC"):
        pipeline.check_shared(nn.Sequential(nn.Conv2d(3, 4, 1)), torch.zeros(2, 8, 8, 3))


class Fusion(nn.Module):
    def forward(self, image, depth):
        return image - 2 * depth


@pytest.fixture(scope="module", params=["eager", "exported", "onnx"])
def fusion(request):
    if request.param == "onnx":
        signature = "(float[n, 1] image, float[n, 1] depth) => (float[n, 1] y)"
        return onnx_model(signature, "d = Add(depth, depth) y = Sub(image, d)")
    if request.param == "exported":
        example = (torch.ones(1, 1), torch.ones(1, 1))
        return pipeline.load_model(torch.export.export(Fusion(), example))
    return pipeline.load_model(Fusion())


@pytest.fixture(params=["dict", "npz", "safetensors"])
def saved(request, tmp_path):
    def save(**values):
        tensors = {name: torch.tensor([[value]]).float() for name, value in values.items()}
        path = tmp_path / f"x.{request.param}"
        if request.param == "dict":
            return tensors
        np.savez(path, **tensors) if request.param == "npz" else save_file(tensors, path)
        return path

    return save


def test_arrays_go_by_name_in_any_case_or_in_the_order_of_inputs(fusion, saved):
    def output(source, **options):
        return fusion.run(load_data(source, **options).first())[""].item()

    assert output(saved(Depth=1, Image=10)) == 8
    assert output(saved(z=1, image=10)) == 8
    assert output(saved(arr_0=10, arr_1=1)) == 8
    assert output(saved(depths=1, images=10), inputs=["images", "depths"]) == 8
    with pytest.raises(InputError, match=r"data\.inputs"):
        output(saved(depths=1, images=10))


def test_arrays_go_in_order_where_no_other_order_fits():
    wide, narrow = torch.ones(1, 3), torch.ones(1, 2)
    specs = [InputSpec("a", torch.float32, (None, 3)), InputSpec("b", torch.float32, (None, 2))]
    open_specs = [InputSpec(name, torch.float32, (None, None)) for name in "ab"]
    batch = Batch((wide, narrow), ("x", "y"))

    assert [tensor.shape[1] for tensor in conform(batch, specs)] == [3, 2]
    assert len(call_arguments(lambda a, b: a, Batch((wide, wide[0, :1]), ("x", "y")))[0]) == 2
    for bind in (lambda: conform(batch, open_specs), lambda: call_arguments(lambda *a: a, batch)):
        with pytest.raises(InputError, match=r"data\.inputs"):
            bind()


@pytest.mark.parametrize("names", [None, ("x", "y")])
def test_labels_do_not_slip_into_an_optional_input(names):
    def forward(image, mask=None):
        pass

    tensors = (torch.ones(2, 3), torch.arange(2))
    source = dict(zip(names, tensors, strict=True)) if names else tensors

    with pytest.raises(InputError, match=r"data\.label"):
        call_arguments(forward, load_data(source).first())
    assert len(call_arguments(forward, load_data(source, inputs=[0, 1]).first())[0]) == 2


def test_inputs_orders_a_tokenizers_outputs(text_folder):
    def forward(ids, segments, visible):
        pass

    options = {"preprocess": text_folder, "max_length": 3}
    order = ["input_ids", "token_type_ids", "attention_mask"]

    with pytest.raises(InputError, match=r"data\.inputs"):
        call_arguments(forward, load_data(["good"], **options).first())
    args, _ = call_arguments(forward, load_data(["good"], inputs=order, **options).first())
    assert [tensor.tolist() for tensor in args] == [[[2, 5, 3]], [[0, 0, 0]], [[1, 1, 1]]]


def test_one_number_beside_the_arrays_goes_to_every_batch():
    (batch,) = load_data({"x": np.ones((3, 2)), "heat": np.array(2.0)})
    specs = [InputSpec("x", torch.float32, (None, 2)), InputSpec("heat", torch.float32, ())]

    assert call_arguments(lambda x, heat: x, batch)[0][1].tolist() == 2
    assert conform(batch, specs)[1].tolist() == 2
