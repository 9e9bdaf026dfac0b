"""Opens .npy, .npz, .safetensors and .pt files without reading the large arrays in them."""

from __future__ import annotations

import json
import math
import pickle
import re
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch

from pipeline.core.errors import InputError, describe
from pipeline.data.legacy_files import legacy_refusal
from pipeline.data.limits import check_unpacked_size
from pipeline.data.stored_arrays import FileBytes, StoredArray, UnpackedBytes, reading_file

SMALL_BYTES = 2**24  # an array up to this size is read at once, which checks its checksum too

_ZIP_ENTRY = struct.Struct("<26xHH")  # before each member: the lengths of its name and extras


def read_arrays(path: Path) -> Any:
    """An array, or those in the file as they are nested there."""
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
    if length > SMALL_BYTES and shape and dtype.kind not in "US":
        return StoredArray(content, start + file.tell(), dtype, shape, fortran_order)
    values = np.frombuffer(file.read(length), dtype)
    return values.reshape(shape, order="F" if fortran_order else "C")


def _npz(path: Path) -> dict[str, Any]:
    arrays, whole = {}, FileBytes(path)
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _is_array(member.filename)]
        if not members:
            raise InputError(f"cannot read {path}: it is an archive with no .npy arrays in it")
        check_unpacked_size(path, sum(member.file_size for member in members))
        for member in members:
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = _ZIP_ENTRY.unpack(whole.read(member.header_offset, _ZIP_ENTRY.size))
                content, start = whole, member.header_offset + _ZIP_ENTRY.size + sum(lengths)
            else:
                content, start = UnpackedBytes(path, archive.open(member)), 0
            with archive.open(member) as file:
                name = member.filename.removesuffix(".npy")
                arrays[name] = _npy(file, member.file_size, content, start)
    return arrays


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _safetensors(path: Path) -> dict[str, Any]:
    try:
        opened = safetensors.safe_open(path, "pt")  # it checks the header against the file
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error
    content = FileBytes(path)
    start = 8 + int.from_bytes(content.read(0, 8), "little")
    header = json.loads(content.read(8, start - 8))
    arrays: dict[str, Any] = {}
    with opened as file:
        for name in sorted(file.keys()):
            (begin, end), shape = header[name]["data_offsets"], tuple(header[name]["shape"])
            if end - begin <= SMALL_BYTES:
                arrays[name] = file.get_tensor(name).clone()
            else:
                dtype = file.get_slice(name)[:0].dtype
                arrays[name] = StoredArray(content, start + begin, dtype, shape)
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
        if legacy := legacy_refusal(path, error):
            raise InputError(
                f"{legacy} If you trust it, load it with weights_only=False and save it again."
            ) from error
        found = re.search(r"GLOBAL (\S+)", str(error))
        if found is None:
            raise InputError(f"cannot read {path}: torch.save did not write it") from error
        raise InputError(
            f"{path} holds Python objects ({found[1]}), and reading those could run code. Save "
            "only tensors, in tuples, lists and dicts; or read it in a `factory` of yours."
        ) from error
    except Exception as error:
        raise InputError(f"cannot read {path} as a torch file: {describe(error)}") from error
