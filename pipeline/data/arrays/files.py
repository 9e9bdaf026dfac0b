"""Opens .npy, .npz, .safetensors and .pt files without reading the large arrays in them."""

from __future__ import annotations

import functools
import math
import pickle
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch

from pipeline.core.errors import InputError, describe
from pipeline.data.arrays.stored import FileBytes, StoredArray, reading_file
from pipeline.data.limits import check_unpacked_size

SMALL_BYTES = 2**24  # an array up to this size is read at once, which checks its checksum too


def read_arrays(path: Path) -> Any:
    """The file's array, or its arrays nested as they are in the file."""
    with reading_file(path):
        if path.suffix.lower() == ".safetensors":
            return _safetensors(path)
        if path.suffix.lower() in (".pt", ".pth"):
            return _torch_file(path)
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                return _npz(path)
            file.seek(0)
            return _npy(file, path.stat().st_size, FileBytes(path), 0)


def _npy(file: IO[bytes], size: int, content: FileBytes, start: int) -> Any:
    """`file` holds one array in `size` bytes. They lie in `content` from `start` on."""
    try:
        version = np.lib.format.read_magic(file)
    except ValueError:
        raise InputError(f"cannot read {content.path}: it is not a numpy file") from None
    formats = np.lib.format
    read_header = (
        formats.read_array_header_1_0 if version[0] == 1 else formats.read_array_header_2_0
    )
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:  # reading it would unpickle
        return np.empty(0, object)
    length = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or file.tell() + length > size:
        raise InputError(
            f"cannot read {content.path}: it is cut short. An array of shape {list(shape)} needs "
            f"{length:,} bytes, and there are {size - file.tell():,}."
        )
    order: Any = "F" if fortran_order else "C"
    if length > SMALL_BYTES and shape and dtype.kind not in "US":
        return content.rows(start + file.tell(), dtype, shape, order)
    return np.frombuffer(file.read(length), dtype).reshape(shape, order=order)


def _npz(path: Path) -> dict[str, Any]:
    arrays, whole = {}, FileBytes(path)
    with path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
        members = [member for member in archive.infolist() if _is_array(member.filename)]
        if not members:
            raise InputError(f"cannot read {path}: it is an archive with no .npy arrays in it")
        check_unpacked_size(path, sum(member.file_size for member in members))
        for member in members:
            with archive.open(member) as file:
                content, start = whole, raw.tell()  # opening a member goes to its first byte
                if member.compress_type != zipfile.ZIP_STORED:
                    with zipfile.ZipFile(path) as own:  # an open member keeps its file open
                        content, start = FileBytes(path, own.open(member)), 0
                name = member.filename.removesuffix(".npy")
                arrays[name] = _npy(file, member.file_size, content, start)
    return arrays


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _safetensors(path: Path) -> dict[str, Any]:
    def row(name: str, index: int) -> torch.Tensor:
        # Opened anew, since the mapped pages would all count as this process's memory.
        with reading_file(path), safetensors.safe_open(path, "pt") as file:
            return file.get_slice(name)[index].clone()

    arrays: dict[str, Any] = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                mapped = file.get_tensor(name)
                stored = StoredArray(mapped.shape, mapped.dtype, functools.partial(row, name))
                arrays[name] = mapped.clone() if mapped.nbytes <= SMALL_BYTES else stored
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error
    return arrays


def _torch_file(path: Path) -> Any:
    can_map = False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        check_unpacked_size(path, sum(member.file_size for member in members))
        can_map = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    is_large = path.stat().st_size > SMALL_BYTES
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map and is_large)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"cannot read {path}: it is not a torch file, or it has the format from before "
                "version 1.6, which this torch cannot read without letting it run code. If you "
                "trust it, load it with weights_only=False and save it again."
            ) from error
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found is None:
            raise InputError(f"cannot read {path}: torch.save did not write it") from error
        raise InputError(
            f"{path} holds Python objects ({found[1]}), and reading those could run code. Save "
            "only tensors, in tuples, lists and dicts; or read it in your own `factory`."
        ) from error
    except Exception as error:
        raise InputError(f"cannot read {path} as a torch file: {describe(error)}") from error
