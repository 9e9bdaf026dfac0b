"""Checkpoints load weights-only and strictly, and pickles only when they are trusted."""

import argparse
import re
import struct
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization

import pipeline
from pipeline.models.archives import check_model_archive
from pipeline.models.checkpoints import with_weights
from tests.helpers import reads_legacy_files_safely

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([4.0])}  # ones give 9


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "best.pt")
        return tmp_path / "best.pt"

    return save


def linear():
    module = nn.Linear(2, 1)
    module.load_state_dict(WEIGHTS)
    return module


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def floating():
    layers = [nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(8, 3)]
    return nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()


def converted():
    module = floating()
    module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(module)
    prepared(torch.randn(4, 1, 2, 2))
    return quantization.convert(prepared)


def tied():
    module = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    module[1].weight = module[0].weight
    return module


def test_a_wrapped_checkpoint_loads_and_one_with_a_key_missing_does_not(saved):
    state = prefixed(WEIGHTS, "module.")

    module, notes = with_weights(nn.Linear(2, 1), saved({"state_dict": state, "epoch": 3}))

    assert module(torch.ones(2)).item() == 9
    assert [note.split("'")[1] for note in notes] == ["state_dict", "module."]
    del state["module.bias"]
    with pytest.raises(pipeline.InputError, match=r"best\.pt .* bias\.$"):
        with_weights(nn.Linear(2, 1), saved({"state_dict": state}))


@pytest.mark.parametrize("prefix", ["model.", "_orig_mod.module.model.", "model.model."])
def test_only_the_prefixes_that_the_model_lacks_are_stripped(prefix, saved):
    module = nn.ModuleDict({"model": nn.Linear(2, 1)})

    with_weights(module, saved(prefixed(WEIGHTS, prefix)))

    assert module["model"](torch.ones(2)).item() == 9


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_no_code_runs_until_the_file_is_trusted(saved, tmp_path):
    path = saved({"model": WEIGHTS, "extra": Touches(tmp_path / "ran")})

    for arguments in ((nn.Linear(2, 1), path), (path,)):
        with pytest.raises(pipeline.InputError, match="trust_pickle=true"):
            with_weights(*arguments)
    assert not (tmp_path / "ran").exists()
    with_weights(nn.Linear(2, 1), path, trust_pickle=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"model": WEIGHTS, "args": argparse.Namespace(lr=1)}, "argparse.Namespace"),
        (linear(), "Linear"),
        ({"model": linear()}, "Linear"),
    ],
)
def test_a_checkpoint_with_objects_names_them_and_loads_when_trusted(content, named, saved):
    with pytest.raises(pipeline.InputError, match=rf"{named}\).*trust_pickle"):
        with_weights(nn.Linear(2, 1), saved(content))

    module, _ = with_weights(nn.Linear(2, 1), saved(content), trust_pickle=True)

    assert module(torch.ones(2)).item() == 9


@pytest.mark.parametrize("content", [linear(), {"model": linear(), "epoch": 1}])
def test_a_trusted_path_alone_is_a_whole_model(content, saved):
    module, _ = with_weights(saved(content), trust_pickle=True)

    assert module(torch.ones(2)).item() == 9
    with pytest.raises(pipeline.InputError, match="`factory`"):
        with_weights(saved(WEIGHTS), trust_pickle=True)


def test_a_pickled_converted_model_runs(saved):
    source, inputs = converted(), torch.randn(5, 1, 2, 2)

    module, _ = with_weights(saved(source), trust_pickle=True)

    assert torch.equal(module(inputs), source(inputs))


def test_a_dynamic_lstm_needs_trust(saved):
    source, target = (quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 3))) for _ in "ab")
    path, inputs = saved(source.state_dict()), torch.randn(4, 1, 2)

    with pytest.raises(pipeline.InputError, match="trust_pickle"):
        with_weights(target, path)
    with_weights(target, path, trust_pickle=True)

    assert torch.equal(target(inputs)[0], source(inputs)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "state_of",
    [
        lambda module: module.state_dict(),
        lambda module: nn.ModuleDict({"module": module}).state_dict(),
        lambda module: prefixed(module.state_dict(), "module."),  # without the versions
    ],
)
def test_a_quantized_state_dict_loads_into_the_converted_model(state_of, saved):
    source, inputs = converted(), torch.randn(5, 1, 2, 2)

    target, _ = with_weights(converted(), saved(state_of(source)))

    assert torch.equal(target(inputs), source(inputs))


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.saved_by = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_the_files_own_versions_survive_prefix_stripping(saved):
    state = nn.ModuleDict({"module": linear()}).state_dict()
    state._metadata["module"]["version"] = 3

    assert with_weights(Versioned(2, 1), saved(state))[0].saved_by == 3


def without(state, key):
    return {name: value for name, value in state.items() if name != key}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "content", "cause"),
    [
        (floating, lambda: converted().state_dict(), "must return the converted model"),
        (converted, lambda: floating().state_dict(), "the checkpoint is not"),
        (converted, lambda: without(converted().state_dict(), "3.scale"), r"it lacks 3\.scale\.$"),
        (converted, lambda: {**converted().state_dict(), "1.gain": torch.ones(1)}, "no 1.gain"),
        (linear, lambda: {**WEIGHTS, "weight": torch.ones(1, 2).char()}, "weight .*int8.*float32"),
        (linear, lambda: without(WEIGHTS, "bias"), "it lacks bias"),
        (linear, lambda: {**WEIGHTS, "gain": torch.ones(1)}, "has no gain"),
        (linear, lambda: {**WEIGHTS, "weight": torch.ones(1, 3)}, "size mismatch for weight"),
        (linear, linear, "trust_pickle=true"),
        (linear, lambda: [1, 2], r"torch\.save\(model\.state_dict"),
        (linear, lambda: {"net": WEIGHTS, "teacher": WEIGHTS}, "net, teacher"),
        (
            tied,
            lambda: {"0.weight": torch.ones(3, 2), "1.weight": torch.zeros(3, 2)},
            "0.weight and 1.weight",
        ),
    ],
)
def test_a_misfit_is_refused_with_its_cause(build, content, cause, saved):
    with pytest.raises(pipeline.InputError, match=cause):
        with_weights(build(), saved(content()))


def test_safetensors_hold_tied_weights_once(tmp_path):
    source = tied().half()
    safetensors.torch.save_model(source, tmp_path / "model.safetensors")

    target, notes = with_weights(tied(), tmp_path / "model.safetensors")

    assert torch.equal(target[1].weight, source[0].weight.float())
    tie, cast = notes
    assert re.search(r"1\.weight.*tied.*0\.weight", tie) and re.search("float16.*float32", cast)


@pytest.mark.parametrize("trust_pickle", [False, True])
def test_torchscript_is_recognised(trust_pickle, tmp_path):
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(linear(), torch.ones(2)).save(tmp_path / "traced.pt")
    else:  # torch 2.16 writes none, but users still have them
        with zipfile.ZipFile(tmp_path / "traced.pt", "w") as archive:
            for member in ("data.pkl", "constants.pkl", "version"):
                archive.writestr(f"traced/{member}", b"")

    for arguments in ((tmp_path / "traced.pt", None), (linear(), tmp_path / "traced.pt")):
        with pytest.raises(pipeline.InputError, match="TorchScript"):
            with_weights(*arguments, trust_pickle)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pt", b"", "cannot read the checkpoint"),
        ("a.pt", b"<html>Not found</html>", "not a file that torch.save wrote"),
        ("a.pt", b"PK\x03\x04 cut short", "cannot read the checkpoint"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_not_blamed_on_trust(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(pipeline.InputError, match=cause) as refusal:
        with_weights(linear(), tmp_path / name)

    assert "trust_pickle" not in str(refusal.value)


def test_the_format_from_before_zip_loads_or_names_the_way_to(tmp_path):
    path = tmp_path / "old.pt"
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)
    trust_pickle = not reads_legacy_files_safely()

    if trust_pickle:
        with pytest.raises(pipeline.InputError, match=r"before version 1\.6.*trust_pickle=true"):
            with_weights(linear(), path)
    module, _ = with_weights(nn.Linear(2, 1), path, trust_pickle)

    assert module(torch.ones(2)).item() == 9


def test_an_archive_that_claims_to_unpack_to_gigabytes_is_refused_unread(tmp_path):
    path = tmp_path / "best.pt"
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(100):
            archive.writestr(f"best/data/{number}", b"")
    check_model_archive(path)
    # In each entry of a zip's directory, the unpacked size lies 20 bytes after the signature.
    head, *entries = path.read_bytes().split(b"PK\x01\x02")
    grown = (entry[:20] + struct.pack("<I", 3 * 2**30) + entry[24:] for entry in entries)
    path.write_bytes(b"PK\x01\x02".join([head, *grown]))

    with pytest.raises(pipeline.InputError, match=r"300\.0 GiB"):
        with_weights(linear(), path)


OTHER_WEIGHTS = {"weight": torch.zeros(1, 2), "bias": torch.zeros(1)}


@pytest.mark.parametrize(
    ("ema", "expected"),
    [
        ({"state_dict_ema": WEIGHTS, "model_ema": OTHER_WEIGHTS}, 9),
        ({"model_ema": {"n_averaged": torch.tensor(3), **prefixed(WEIGHTS, "module.")}}, 9),
        ({"ema": {"module": WEIGHTS, "updates": 3}}, 9),
        ({"ema": {"decay": 0.9, "shadow_params": list(WEIGHTS.values())}}, 0),
    ],
)
def test_ema_weights_are_taken_where_they_are_whole_and_a_note_says_which(ema, expected, saved):
    module, notes = with_weights(nn.Linear(2, 1), saved({"state_dict": OTHER_WEIGHTS, **ema}))

    assert module(torch.ones(2)).item() == expected
    assert any(f"'{next(iter(ema))}'" in note for note in notes)


def test_a_pickled_ema_model_is_taken_unless_it_is_none(saved):
    for content in ({"model": nn.Linear(2, 1), "ema": linear()}, {"model": linear(), "ema": None}):
        module, _ = with_weights(saved(content), trust_pickle=True)

        assert module(torch.ones(2)).item() == 9
