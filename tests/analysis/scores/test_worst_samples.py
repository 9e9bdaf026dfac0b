"""The samples that `evaluate` finds worst under each task, and what it shows of them."""

import base64
import io
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

import pipeline
from pipeline import evaluate
from pipeline.tasks.speech.words import Transcript
from pipeline.tasks.viewers.transcripts import Transcripts
from tests.helpers import sqnr_db
from tests.tasks.own_task import Angle


class Answers(nn.Module):
    """Gives each sample's stored output. An input is filled with its sample's number."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, x):
        rows = x.flatten(1)[:, 0].long()
        is_named = isinstance(self.outputs, dict)
        return {k: it[rows] for k, it in self.outputs.items()} if is_named else self.outputs[rows]


def worst(before, after, labels=None, shape=(1,), **options):
    count = len(before["boxes"] if isinstance(before, dict) else before)
    x = torch.arange(float(count)).reshape(-1, *[1] * len(shape)).expand(-1, *shape).clone()
    source, label = (x, None) if labels is None else ((x, labels), 1)
    data = pipeline.load_data(source, label=label, batch_size=3)
    models = {"float": Answers(before), "int8": Answers(after)}
    return evaluate(models, data, **{"show_samples": True} | options)


def listed(result, *columns):
    return [tuple(it[key] for key in ("index", *columns)) for it in result.tables["worst_samples"]]


def texts(sample):
    """By panel, its lines, with stars around what is marked."""
    return {
        panel.title: [
            "".join(f"*{it.text}*" if it.marked else it.text for it in line) for line in panel.lines
        ]
        for panel in sample.panels
    }


def picture(sample, title):
    (panel,) = (it for it in sample.panels if it.title == title)
    return Image.open(io.BytesIO(base64.b64decode(panel.picture)))


def test_a_lost_class_is_worse_than_a_changed_one_and_that_than_any_error():
    before = torch.tensor([[2.0, 0]]).repeat(5, 1)
    after = torch.tensor([[2.0, 0], [90, 0], [0, 9], [1, 1.5], [3, 0]])

    result = worst(before, after, torch.tensor([0, 0, 1, 0, 0]), task="classification")

    found = listed(result, "lost_predictions", "changed_predictions")
    assert found == [(3, 1, 1), (2, 0, 1), (1, 0, 0), (4, 0, 0)]
    assert texts(result.shown_samples[0]) == {
        "input": ["3"],
        "label": ["class 0"],
        "float": ["*class 0* (2)", "class 1 (0)"],
        "int8": ["*class 1* (1.5)", "class 0 (1)"],
    }


def test_with_no_task_they_go_by_sqnr_and_only_a_few_are_kept():
    before = torch.randn(40, 16) * torch.logspace(-2, 2, 40)[:, None]
    after = before * (1 + 0.1 * torch.randn(40, 16))
    each = [sqnr_db(*pair) for pair in zip(before, after, strict=True)]

    result = worst(before, after, task="none")

    order = sorted(range(40), key=each.__getitem__)[:8]
    assert listed(result, "sqnr_db") == [(it, pytest.approx(each[it])) for it in order]
    assert [it.index for it in result.shown_samples if it.panels] == order


def test_the_same_outputs_have_no_worst_sample():
    result = worst(torch.eye(9), torch.eye(9), task="none")

    assert "worst_samples" not in result.tables and result.shown_samples == []


def test_a_nan_is_the_worst():
    after = 2 * torch.ones(4, 8)
    after[2, 0] = torch.nan

    assert listed(worst(torch.ones(4, 8), after, task="none"), "sqnr_db")[0] == (2, None)


@pytest.mark.parametrize("task", ["regression", Angle])
def test_values_go_by_the_rise_of_their_error(task):
    before, after = torch.tensor([[1.0], [5], [3]]), torch.tensor([[1.5], [2], [5]])

    result = worst(before, after, torch.tensor([1.0, 2.0, 2.5]), task=task)

    assert listed(result, "rmse", "drop") == [(2, 2.5, 2.0), (0, 0.5, 0.5), (1, 0.0, -3.0)]
    shown = {"input": ["2"], "label": ["2.5"], "float": ["3"], "int8": ["5"]}
    assert texts(result.shown_samples[0]) == shown


def test_tags_that_came_and_went_are_marked():
    before, after = torch.tensor([[2.0, 3, -1]] * 2), torch.tensor([[2.0, 3, -1], [2, -4, 5]])
    task = {"name": "multilabel", "from_logits": True}

    result = worst(before, after, torch.tensor([[1, 1, 0]] * 2), task=task)

    assert listed(result, "lost_predictions") == [(1, 2)]
    shown = texts(result.shown_samples[0])
    assert shown["label"] == ["class 0", "class 1"]
    assert shown["int8"] == ["*not class 1* (-4)", "*class 2* (5)", "class 0 (2)"]


def test_a_mask_is_drawn_where_it_lies():
    before = torch.zeros(2, 2, 8, 16)
    before[:, 0] = 1
    after = before.clone()
    after[1, 1, :4, 12:] = 2

    result = worst(before, after, shape=(3, 8, 16), task="segmentation")

    assert listed(result, "changed_predictions") == [(1, 16)]
    (sample,) = result.shown_samples
    assert texts(sample)["int8"] == ["class 1: 12.5%"] and texts(sample)["float"] == []
    changed = picture(sample, "changed")
    assert changed.size == (360, 180)
    assert changed.getpixel((315, 45)) == pytest.approx((255, 0, 200), abs=4)
    for place in ((315, 135), (225, 45)):
        assert changed.getpixel(place) == pytest.approx((128, 128, 128), abs=4)


def test_a_lost_box_is_counted_and_drawn():
    boxes = torch.tensor([[2.0, 2, 10, 10], [20, 20, 30, 30]]).repeat(2, 1, 1)
    before = {"boxes": boxes, "scores": torch.full((2, 2), 0.9), "labels": torch.ones(2, 2).long()}
    after = before | {"scores": torch.tensor([[0.9, 0.9], [0.9, 0.01]])}

    result = worst(before, after, shape=(3, 36, 36), task="detection")

    assert listed(result, "lost_boxes", "added_boxes") == [(1, 1, 0)]
    sample = result.shown_samples[0]
    assert texts(sample) == {
        "float": ["*class 1 0.90, lost*", "class 1 0.90"],
        "int8": ["class 1 0.90"],
    }
    # The picture is ten times the input, so the lost box's lower edge is at 300.
    blue = [picture(sample, it).getpixel((250, 300))[2] for it in ("float", "int8")]
    assert blue == pytest.approx([255, 128], abs=20)


def test_an_embedding_is_shown_with_both_models_neighbours():
    angles = torch.arange(12.0) ** 1.1 / 10
    before = torch.stack([angles.cos(), angles.sin()], 1)
    after = before.clone()
    after[0] = before[11]

    result = worst(before, after, task="embedding")

    assert listed(result, "cosine") == [(0, pytest.approx(float(angles[11].cos()), abs=1e-6))]
    shown = texts(result.shown_samples[0])
    assert shown["nearest by float"] == [f"{n}. *sample {n}*" for n in range(1, 6)]
    assert shown["nearest by int8"] == [f"{n}. *sample {12 - n}*" for n in range(1, 6)]


def test_words_that_differ_are_marked():
    task = SimpleNamespace(targets=lambda batch: ["The cat sat on a mat."])
    own, reference = (
        SimpleNamespace(predictions=[Transcript(it)], batch=None)
        for it in ("the hat sat the mat", "The cat sat on the mat")
    )
    viewer = Transcripts(task, "float", "int8")

    (degradation,) = viewer.degradations(own, reference)

    assert degradation.figures == {"added_errors": 2, "changed_words": 2, "reference_words": 6}
    assert texts(SimpleNamespace(panels=viewer.panels(own, reference, 0))) == {
        "label": ["the *cat* sat *on a* mat"],
        "float": ["the *cat* sat *on* the mat"],
        "int8": ["the *hat* sat the mat"],
    }


def test_content_is_kept_only_when_asked_for():
    result = worst(torch.ones(4, 8), torch.rand(4, 8), task="none", show_samples=False)

    assert len(result.tables["worst_samples"]) == 4 and result.shown_samples == []
