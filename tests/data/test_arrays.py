import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

from pipeline import InputError, load_data
from pipeline.data import limits
from pipeline.data.arrays import files as array_files
from tests.helpers import all_inputs, reads_legacy_files_safely

X, Y = torch.arange(72.0).reshape(6, 3, 2, 2), torch.arange(6) % 2


def saved(folder, content, **options):
    torch.save(content, folder / "x.pt", **options)
    return folder / "x.pt"


WRITERS = {
    "stored.npz": lambda path: np.savez(path, x=X.double(), y=Y),
    "packed.npz": lambda path: np.savez_compressed(path, x=X, y=Y),
    "fortran.npz": lambda path: np.savez(path, x=np.asfortranarray(X), y=Y),
    "packed-fortran.npz": lambda path: np.savez_compressed(path, x=np.asfortranarray(X), y=Y),
    "big-endian.npz": lambda path: np.savez(path, x=X.numpy().astype(">f4"), y=Y),
    "named.npz": lambda path: np.savez(path, name=list("abcdef"), x=X, y=Y),
    "é.safetensors": lambda path: safetensors.torch.save_file({"x": X.bfloat16(), "y": Y}, path),
    "dict.PT": lambda path: torch.save({"x": X, "y": Y, "about": "six"}, path),
    "old.pt": lambda path: torch.save({"x": X, "y": Y}, path, _use_new_zipfile_serialization=False),
    "columns.pt": lambda path: torch.save({"x": list(X), "y": Y.tolist()}, path),
    "samples.pt": lambda path: torch.save([{"x": X[n], "y": n % 2} for n in range(6)], path),
    "batches.pt": lambda path: torch.save(
        [{"x": X[:4], "y": Y[:4]}, {"y": Y[4:], "x": X[4:]}], path
    ),
}


@pytest.mark.parametrize("small_bytes", [0, 2**24], ids=["on disk", "in memory"])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_samples(name, small_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "SMALL_BYTES", small_bytes)
    WRITERS[name](tmp_path / name)
    if name == "old.pt" and not reads_legacy_files_safely():
        with pytest.raises(InputError, match=r"1\.6.*weights_only"):
            load_data(tmp_path / name, label="y")
        torch.save(torch.load(tmp_path / name, weights_only=False), tmp_path / name)

    (batch,) = load_data(tmp_path / name, label="y")

    assert (batch.names, batch.labels.tolist()) == (("x",), Y.tolist())
    assert batch.inputs[0].float().equal(X)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (X, {}),
        ((X, Y), {"label": 1}),
        ([Y, X], {"label": 0}),
        (list(X), {}),
        (list(X.split(1)), {}),
        (list(X.split(4)), {}),
        (list(zip(X, Y.tolist(), strict=True)), {"label": 1}),
        (list(X.split(3)), {"items": "batches"}),
    ],
)
def test_what_a_pt_file_may_hold(content, options, tmp_path):
    assert all_inputs(load_data(saved(tmp_path, content), **options)).equal(X)


def test_two_alike_tensors_are_two_inputs_unless_told(tmp_path):
    path = saved(tmp_path, [X, X])

    assert len(load_data(path).first().inputs) == 2
    assert load_data(path, items="batches").samples == 12


def test_a_pt_file_is_never_unpickled(tmp_path):
    with pytest.raises(InputError, match=r"TensorDataset.*`factory`"):
        load_data(saved(tmp_path, TensorDataset(X)))


def test_inputs_picks_arrays_and_class_names_become_labels(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=X, x_test=X[:2], y_test=["dog", "cat"])

    (batch,) = load_data(
        tmp_path / "x.npz", inputs="x_test", label="y_test", classes=["cat", "dog"]
    )

    assert (batch.names, batch.labels.tolist()) == (("x_test",), [1, 0])


@pytest.mark.slow
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_large_file_is_split_without_being_held(write, tmp_path):
    large = np.zeros((256, 2**16), np.float32)
    large[:, 0] = np.arange(256)
    write(tmp_path / "x.npz", x=large)

    tracemalloc.start()
    data = load_data(tmp_path / "x.npz", split="eval", limit=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < large.nbytes / 3
    assert all_inputs(data).equal(all_inputs(load_data(large, split="eval", limit=2)))


def test_a_header_that_claims_more_than_there_is_allocates_nothing(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**4)}
    np.lib.format.write_array_header_1_0(header, claim)
    (tmp_path / "x.npy").write_bytes(header.getvalue())

    with pytest.raises(InputError, match="40,000,000,000,000 bytes"):
        load_data(tmp_path / "x.npy")


@pytest.mark.parametrize("name", ["x.npz", "x.pt"])
def test_an_archive_that_unpacks_too_far_is_refused_from_its_directory(name, tmp_path):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"never read")
        archive.infolist()[0].file_size = 3 * 2**30

    with pytest.raises(InputError, match=r"3\.0 GiB.* 2\.0 GiB"):
        load_data(tmp_path / name)


def test_other_limits(tmp_path):
    nested = X
    for _ in range(limits.DEEPEST_BATCH + 1):
        nested = {"inner": nested}

    with pytest.raises(InputError, match=r"14,901\.2 GiB"):
        load_data(saved(tmp_path, torch.zeros(1).expand(10**12, 4)))
    with pytest.raises(InputError, match=r"4\.0 GiB.* 1 GiB"):
        load_data(torch.zeros(1).expand(1, 2**30))
    with pytest.raises(InputError, match="16 levels"):
        load_data(nested)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.pt", "x.safetensors"])
@pytest.mark.parametrize("content", [b"", b"no tensors in here", b"PK\x03\x04 cut short"])
def test_a_damaged_file_of_any_format_is_refused_by_name(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(InputError, match=name):
        load_data(tmp_path / name)


def test_a_loader_of_dicts_loses_its_strings_and_keeps_its_pairs():
    samples = [{"x": X[n], "y": Y[n], "file": f"{n}.png", "meta": {"by": "me"}} for n in range(6)]

    (batch,) = load_data(DataLoader(samples, 4, shuffle=True), label="y", batch_size=6)

    assert batch.names == ("x",)
    assert batch.labels.tolist() == (batch.inputs[0][:, 0, 0, 0] / 12 % 2).tolist()


def test_a_title_beside_ids_is_no_text_to_tokenize():
    batches = [{"user": torch.arange(2), "title": ["a", "b"]}]

    assert load_data(batches, model=torch.nn.Embedding(2, 1)).first().names == ("user",)


def test_a_tokenizers_output_beside_its_labels():
    from transformers import BatchEncoding

    encoded = BatchEncoding({"input_ids": [[4, 5]], "attention_mask": torch.ones(1, 2)})

    (batch,) = load_data([(encoded, [7])], label=1)

    assert batch.names == ("input_ids", "attention_mask")
    assert (batch.inputs[0].tolist(), batch.labels.tolist()) == ([[4, 5]], [7])


@pytest.mark.parametrize(
    "entry", [torch.ones(5, 4), torch.ones(8, 5, 4), (torch.ones(5, 4), torch.arange(5))]
)
def test_a_list_of_sequences_or_of_batches_asks_which(entry, tmp_path):
    path, length = saved(tmp_path, [entry] * 6), len(entry[0] if type(entry) is tuple else entry)

    with pytest.raises(InputError, match=r"data\.items"):
        load_data(path)
    assert load_data(path, items="samples").samples == 6
    assert load_data(path, items="batches").samples == 6 * length
