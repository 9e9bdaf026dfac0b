"""Reads saved graphs without running any code in them, and writes graphs as safetensors.

`torch.export.load` unpickles without limits and loads compiled libraries, so it only gets trusted
files. For any other file we read the tensors ourselves, and give torch the graph's JSON after
checking it.
"""

from __future__ import annotations

import importlib
import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pipeline.core.errors import InputError, describe
from pipeline.models.archives import check_model_archive
from pipeline.models.base import PROVENANCE_ENTRY
from pipeline.models.graph.vetting import code_in
from pipeline.models.shared_weights import open_whole

_GRAPH, _TIED = "quantscope.graph", "quantscope.tied"
_GRAPH_BEFORE_2_8 = "serialized_exported_program.json"


class NeedsTrustError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(f"holds {what}, which could run code when loaded")


def read_program(path: Path, trusted: bool) -> tuple[ExportedProgram, str | None]:
    """Reads a file from `torch.export.save`. Returns the program, and our provenance if it has
    one."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"cannot read {path}: it is not a file that torch.export.save wrote")
    check_model_archive(path)
    with _reading(path), open_whole(path) as file:
        if trusted:
            notes = {PROVENANCE_ENTRY: ""}
            return torch.export.load(file, extra_files=notes), notes[PROVENANCE_ENTRY]
        with zipfile.ZipFile(file) as archive:
            graph, tensors, provenance = _contents(archive)
        return _program(graph, tensors, trusted), provenance


def write_safetensors(program: ExportedProgram, provenance: str, path: Path) -> None:
    """Writes the program's tensors, with its graph in the file's metadata."""
    stored = program.state_dict | program.constants
    first_names: dict[int, str] = {}
    names = {name: first_names.setdefault(id(tensor), name) for name, tensor in stored.items()}
    graph = _serde().serialize(program).exported_program
    notes = {
        PROVENANCE_ENTRY: provenance,
        _GRAPH: graph.decode(),
        _TIED: json.dumps({name: first for name, first in names.items() if name != first}),
    }
    tensors = {
        name: stored[name].detach().clone(memory_format=torch.contiguous_format)
        for name in first_names.values()
    }
    path.unlink(missing_ok=True)  # in a report, another stage may have a hard link to it
    path.write_bytes(safetensors.torch.save(tensors, notes))


def read_safetensors(path: Path, trusted: bool) -> tuple[ExportedProgram, str | None]:
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        notes = file.metadata()
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        tensors |= {name: tensors[first] for name, first in json.loads(notes[_TIED]).items()}
        return _program(json.loads(notes[_GRAPH]), tensors, trusted), notes[PROVENANCE_ENTRY]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    # This import registers the quantize and dequantize ops that the file may use.
    importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    try:
        yield
    except NeedsTrustError:
        raise
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except Exception as error:
        raise InputError(f"cannot read {path} as an exported program: {describe(error)}") from error


def _contents(archive: zipfile.ZipFile) -> tuple[Any, dict[str, Tensor], str | None]:
    """The graph, its tensors and our provenance. Sample inputs and compiled code are ignored."""
    names = archive.namelist()
    if _GRAPH_BEFORE_2_8 in names:
        pickles = (archive.read(f"serialized_{part}.pt") for part in ("state_dict", "constants"))
        tensors = {name: t for each in pickles for name, t in _unpickled(each).items()}
        return json.loads(archive.read(_GRAPH_BEFORE_2_8)), tensors, None
    root = zipfile.Path(archive, names[0].partition("/")[0] + "/")
    graph = json.loads((root / "models/model.json").read_bytes())
    tensors = _tensors(root / "data/weights") | _tensors(root / "data/constants")
    ours = root / "extra" / PROVENANCE_ENTRY
    return graph, tensors, ours.read_text("utf-8") if ours.exists() else None


def _tensors(folder: zipfile.Path) -> dict[str, Tensor]:
    if (folder / "model.pt").exists():  # torch 2.8's layout
        return dict(_unpickled((folder / "model.pt").read_bytes()))
    entries = json.loads((folder / f"model_{folder.name}_config.json").read_bytes())["config"]
    tensors: dict[str, Tensor] = {}
    flat: dict[str, Tensor] = {}  # tied tensors share a record
    for name, entry in entries.items():
        record, meta = entry["path_name"], entry["tensor_meta"]
        if meta is None:
            raise NeedsTrustError(f"a Python object ({name})")
        if entry["use_pickle"]:
            tensors[name] = _unpickled((folder / record).read_bytes())
            continue
        dtype = _serde().deserialize_scalar_type(meta["dtype"])
        sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
        if record not in flat and (raw := bytearray((folder / record).read_bytes())):
            flat[record] = torch.frombuffer(raw, dtype=dtype).clone()
        tensors[name] = (
            flat[record].as_strided(sizes, strides, meta["storage_offset"]["as_int"])
            if record in flat
            else torch.zeros(sizes, dtype=dtype)
        )
    return tensors


def _unpickled(content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), "cpu", weights_only=True) if content else {}
    except pickle.UnpicklingError as error:
        raise NeedsTrustError("pickled Python objects") from error


def _serde() -> Any:
    # Imported late, since that takes two seconds.
    return importlib.import_module("torch._export.serde.serialize")


def _program(graph: Any, tensors: Mapping[str, Tensor], trusted: bool) -> ExportedProgram:
    if not trusted and (text := next(code_in(graph), None)) is not None:
        raise NeedsTrustError(f"{text[:80]!r} in its graph")
    state: dict[str, Tensor] = {}
    constants: dict[str, Tensor] = {}
    for spec in graph["graph_module"]["signature"]["input_specs"]:
        match spec:
            case {"parameter": {"parameter_name": name}}:
                state[name] = nn.Parameter(tensors[name], tensors[name].is_floating_point())
            case {"buffer": {"buffer_name": name, "persistent": persistent}}:
                (state if persistent else constants)[name] = tensors[name]
            case {"tensor_constant": {"tensor_constant_name": name}}:
                constants[name] = tensors[name]
    # torch would unpickle bytes, but uses a dict as it is.
    parts: Any = json.dumps(graph).encode(), state, constants, b""
    return _serde().deserialize(_serde().SerializedArtifact(*parts))
