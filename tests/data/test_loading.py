import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pipeline import InputError, load_data
from pipeline.data.loading import load_factory
from tests.helpers import all_inputs

SPLITS = ("train", "calibration", "eval")


def values(data):
    return all_inputs(data).flatten().tolist()


def test_an_npz_gives_named_inputs_labels_and_a_short_last_batch(tmp_path):
    np.savez(tmp_path / "x.npz", image=np.arange(10.0).reshape(5, 2), y=np.arange(5))

    batches = list(load_data(tmp_path / "x.npz", label="y", batch_size=2))

    assert [len(batch) for batch in batches] == [2, 2, 1]
    assert batches[2].names == ("image",)
    assert batches[2].inputs[0].tolist() == [[8, 9]]
    assert batches[1].labels.tolist() == [2, 3]


def test_splits_are_disjoint_and_cover_everything():
    parts = [values(load_data(torch.arange(100.0), split=split)) for split in SPLITS]

    assert [len(part) for part in parts] == [60, 15, 25]
    assert sorted(itertools.chain(*parts)) == list(range(100))


def test_a_split_depends_on_the_seed_and_not_on_the_order():
    forward, backward = torch.arange(40.0), torch.arange(40.0).flip(0)

    assert values(load_data(forward, split="eval")) == values(load_data(backward, split="eval"))
    assert values(load_data(forward, split="eval")) != values(
        load_data(forward, split="eval", seed=1)
    )


def test_copies_of_a_sample_stay_in_one_split():
    samples = torch.arange(20.0).repeat(3)

    parts = [set(values(load_data(samples, split=split))) for split in SPLITS]

    assert sum(map(len, parts)) == 20


def test_a_shuffling_loader_gives_the_same_samples_on_every_pass():
    loader = DataLoader(TensorDataset(torch.arange(9.0), torch.arange(9)), 4, shuffle=True)

    data = load_data(loader, label=1)

    assert values(data) == values(data) != list(range(9))
    assert [batch.labels.tolist() for batch in data] == [batch.inputs[0].tolist() for batch in data]
    assert data.batch_size == 4


def test_limit_stops_an_endless_generator():
    endless = (torch.full((2, 1), float(number)) for number in itertools.count())

    assert values(load_data(endless, limit=5)) == [0, 0, 1, 1, 2]


def test_samples_of_different_lengths_are_batched_with_their_own_kind():
    data = load_data(
        [torch.ones(1, 5), torch.ones(3, 9), torch.ones(1, 5), torch.ones(1, 9)], batch_size=8
    )

    assert [tuple(batch.inputs[0].shape) for batch in data] == [(2, 5), (4, 9)]
    assert data.varying_axes == ({1},)


def test_changing_a_batch_does_not_change_the_data():
    data = load_data(torch.ones(2, 1))

    data.first().inputs[0].zero_()

    assert values(data) == [1, 1]


def test_a_factory_with_splits_of_its_own_is_asked_for_them():
    def factory(split="eval"):
        return [torch.full((2, 1), float(SPLITS.index(split)))]

    assert values(load_factory(factory, split="calibration")) == [1, 1]
    assert values(load_factory(factory)) == [2, 2]


def test_a_built_in_function_with_no_signature_can_be_a_factory():
    assert values(load_factory({"_target_": "torch.ones", "size": [2, 3]})) == [1] * 6


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"x": np.ones((3, 2)), "y": np.ones(4)}, {}, "{'x': 3, 'y': 4}"),
        ({"x": np.ones(3), "labels": np.ones(3)}, {"label": "label"}, "'label'.*'labels'"),
        ({"x": np.array(["a", "b"])}, {}, "'x'.*<U1"),
        ({"x": np.array([{}, {}])}, {}, "'x'.*objects"),
        ({"x": np.ones((0, 2))}, {}, "no samples"),
        ({"x": np.float32(1)}, {}, r"'x'.*inputs=\["),
        ({"x": np.ones(9)}, {"split": "eval"}, r"\b3\b.*\b1\b"),
        ({"y": np.ones(3)}, {"label": "y"}, "no inputs"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(arrays, options, cause, tmp_path):
    np.savez(tmp_path / "x.npz", **arrays)

    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "x.npz", **options)
