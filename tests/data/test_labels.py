import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pipeline import InputError, load_data
from pipeline.data.arrays import files as array_files
from pipeline.data.labels.classes import label_values
from pipeline.data.model_facts import ModelFacts
from pipeline.data.reading import Reading


def labels_of(data):
    return torch.cat([batch.labels for batch in data])


def stored(labels, **options):
    labels = torch.as_tensor(labels)
    return labels_of(load_data((torch.ones(len(labels), 1), labels), label=1, **options))


@pytest.fixture(params=["npz", "on disk", "pt", "loader", "csv", "text"])
def read(request, tmp_path, monkeypatch):
    """Reads the labels back from each kind of source."""

    def read(labels, **options):
        x, y, kind = torch.arange(float(len(labels)))[:, None], torch.tensor(labels), request.param
        if kind == "loader":
            source, label = DataLoader(TensorDataset(x, y), 1), 1
        elif kind == "pt":
            source, label = tmp_path / "x.pt", 1
            torch.save(list(zip(x, labels, strict=True)), source)
        elif kind in ("csv", "text"):
            source, label = tmp_path / "x.csv", "y"
            source.write_text("x,y\n" + "".join(f"{n},{item}\n" for n, item in enumerate(labels)))
            options |= {"preprocess": lambda text: [1]} if kind == "text" else {}
        else:
            monkeypatch.setattr(array_files, "SMALL_BYTES", 0 if kind == "on disk" else 2**24)
            source, label = tmp_path / "x.npz", "y"
            np.savez(source, x=x, y=y)
        return labels_of(load_data(source, label=label, **options)).tolist()

    return read


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "options", "indices"),
    [
        ([-1, 1, 1], {}, [0, 1, 1]),
        ([-1.0, 1.0], {}, [0, 1]),
        ([-1, 1], {"classes": [1, -1]}, [1, 0]),
        ([-1, 1], {"classes": ["bad", "good"]}, [0, 1]),
        ([-1, 1], {"ignore_label": -1}, [-1, 1]),
        ([-1, -1, 1], {"limit": 1}, [0]),
        ([-1, 1, 0], {"limit": 2}, [-1, 1]),
        ([1, 2, 3, -100], {"classes": [1, 2, 3]}, [0, 1, 2, -100]),
        ([3.0, 1.0], {"classes": [1, 2, 3]}, [2, 0]),
        ([-1, 0, 1], {"classes": [-1, 0, 1]}, [0, 1, 2]),
        ([7, 8, 9], {"classes": {7: 1, 8: 1, 9: 0}}, [1, 1, 0]),
        ([0, 9, 1], {"ignore_label": 9}, [0, -1, 1]),
        ([0, 255], {}, [0, 255]),
        ([-1, 1, 0.5], {"limit": 2}, [-1, 1]),
    ],
    ids=str,
)
def test_labels_become_class_indices_by_what_all_of_them_hold(labels, options, indices, read):
    assert read(labels, **options) == indices


@pytest.mark.parametrize(
    ("labels", "classes", "cause"),
    [
        ([0, 1, 2], [1, 2, 3], "'0'.*data.classes"),
        ([1, 2, 3], ["a", "b", "c"], "'3'.*data.classes"),
        ([-1, 0, 1], ["bad", "fair", "good"], r"data\.ignore_label=-1"),
        ([0.5, 1.0], [0, 1], "classes"),
    ],
)
def test_labels_that_the_classes_do_not_cover_are_refused(labels, classes, cause, read):
    with pytest.raises(InputError, match=cause):
        read(labels, classes=classes)


def test_a_split_that_holds_one_class_is_read_as_the_whole_is():
    x, y = torch.arange(20.0), torch.tensor([-1] * 19 + [1])

    splits = [load_data((x, y), label=1, split=s) for s in ("train", "calibration", "eval")]

    assert sorted(torch.cat(list(map(labels_of, splits))).tolist()) == [0] * 19 + [1]


def test_an_endless_stream_in_doubt_still_ends():
    endless = itertools.repeat((torch.ones(1000, 1), torch.tensor([-1, 1] * 500)))

    assert labels_of(load_data(endless, label=1, limit=2)).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_one_hot_labels_are_classes_and_several_tags_are_not(dtype):
    one_hot, tags = torch.eye(3)[[2, 0, 1]], torch.tensor([[0, 1, 0], [1, 0, 0], [1, 1, 0]])

    assert stored(one_hot.to(dtype)).tolist() == [2, 0, 1]
    kept = stored(tags.to(dtype), limit=2)
    assert (kept.dtype, kept.tolist()) == (dtype, [[0, 1, 0], [1, 0, 0]])


def test_255_is_skipped_in_masks_alone():
    masks = torch.tensor([[[0, 1], [255, 2]]], dtype=torch.uint8)
    image, tokens = torch.arange(256, dtype=torch.uint8).view(1, 16, 16), torch.tensor([[3, 255]])

    assert stored(masks).tolist() == [[[0, 1], [-1, 2]]]
    assert stored(masks, ignore_label=0).tolist() == [[[-1, 1], [-1, 2]]]
    assert stored(masks, classes=[2, 1, 0]).tolist() == [[[2, 1], [-1, 0]]]
    assert stored(image).equal(image)
    assert stored(tokens).equal(tokens)


def test_a_mask_of_0_and_255_does_not_lose_its_foreground():
    masks = torch.tensor([[[0, 255], [255, 0]]], dtype=torch.uint8)

    with pytest.raises(InputError, match=r"data\.classes=\[0,255\]"):
        stored(masks)
    assert stored(masks, classes=[0, 255]).tolist() == [[[0, 1], [1, 0]]]
    assert stored(masks, ignore_label=255).tolist() == [[[0, -1], [-1, 0]]]


def test_names_in_a_stream_are_judged_together():
    batches = [{"x": torch.ones(1, 1), "y": [name]} for name in ("-1", "n/a", "+1")]

    assert labels_of(load_data(batches, label="y")).tolist() == [0, -1, 1]


def indices(names, labels, **options):
    config = type("Config", (), {"id2label": dict(enumerate(names))})
    places = dict.fromkeys(labels, "x")
    return list(label_values(places, Reading(**options), ModelFacts(config=config))[0].values())


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ("12345", "01234", [0, 1, 2, 3, 4]),
        ("12345", "12345", [0, 1, 2, 3, 4]),
        ("12345", ["5.0", "1.0"], [4, 0]),
        (["-1", "0", "1"], ["1", "-1"], [2, 0]),
        (["1", "2", "more"], "012", [0, 1, 2]),
        (["a", "A", "b"], "AaB", [1, 0, 2]),
        (["yes", "N/A"], ["N/A", "yes", ""], [1, 0, -1]),
        (["True", "False"], ["false", "true"], [1, 0]),
        (["negative", "positive"], ["-1", "1"], [0, 1]),
    ],
)
def test_labels_are_all_names_or_all_positions(names, labels, expected):
    assert indices(names, labels) == expected


@pytest.mark.parametrize(
    ("names", "labels"), [("12345", "1234"), ("10", "01"), (["bad", "good"], ["good", "1"])]
)
def test_labels_that_could_be_either_are_refused(names, labels):
    with pytest.raises(InputError, match=r"data\.classes"):
        indices(names, labels)


def test_a_word_may_be_the_label_to_skip():
    assert indices(["no", "yes"], ["yes", "-"], ignore_label="-") == [1, -1]
