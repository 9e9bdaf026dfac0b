"""Stores the same weights once among the models of a report.

The files that users take away stay whole: ONNX files, converted graphs and QAT weights. A float or
fake-quantized graph is a step on the way to those, so it may leave its large tensors to them.
"""

from __future__ import annotations

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import onnx
import safetensors

from pipeline.core.errors import InputError
from pipeline.data.batch import raw_bytes
from pipeline.models.base import PROVENANCE_ENTRY, QAT_WEIGHTS_FILE

LEAST_BYTES = 2**18  # a smaller tensor stays, so a small model's files are all whole
_HOLDERS = ("model.onnx", QAT_WEIGHTS_FILE)
_LOANS = "quantscope.loans.json"  # by record: the folder, file and tensor that hold it, and its CRC


def share_weights(folder: Path, others: Sequence[Path]) -> None:
    """Call it when a model has been saved in `folder`. The others are beside that."""
    _link_qat_weights(folder, others)
    graphs = [path for other in others if _is_intermediate(path := other / "model.pt2")]
    for holder in (folder / name for name in _HOLDERS):
        if graphs and holder.is_file():
            large = ((name, raw) for name, raw in _tensors(holder) if len(raw) >= LEAST_BYTES)
            by_crc = {zlib.crc32(raw): (name, raw) for name, raw in large}
            for graph in graphs:
                _lend(holder, dict(by_crc), graph)


def open_whole(path: Path) -> IO[bytes]:
    """A saved graph, with the tensors that it left to other files put back."""
    with zipfile.ZipFile(path) as archive:
        loans = _loans(archive)
    if not loans:
        return path.open("rb")
    whole = io.BytesIO(path.read_bytes())
    held: dict[Path, dict[str, bytes]] = {}
    with zipfile.ZipFile(whole, "a") as archive:
        for record, (folder, file, name, crc) in loans.items():
            holder = path.resolve().parent.parent / Path(folder).name / Path(file).name
            if holder not in held:
                held[holder] = dict(_tensors(holder)) if holder.is_file() else {}
            if zlib.crc32(raw := held[holder].pop(name, b"")) != crc:
                raise InputError(
                    f"its report stores its weights once, in {holder}, which is missing or has "
                    "changed. To take this model out of its report, use "
                    "pipeline.load_model(path).save(folder)."
                )
            archive.writestr(record, raw)
    whole.seek(0)
    return whole


def _lend(holder: Path, by_crc: dict[int, tuple[str, bytes]], graph: Path) -> None:
    with zipfile.ZipFile(graph) as archive:
        loans, lent = _loans(archive), False
        for record in archive.infolist():
            name, raw = by_crc.pop(record.CRC, ("", b""))
            if raw and raw == archive.read(record):
                loans[record.filename] = [holder.parent.name, holder.name, name, record.CRC]
                lent = True
        if not lent:
            return
        smaller, list_of_loans = io.BytesIO(), _extra(archive, _LOANS)
        with zipfile.ZipFile(smaller, "w") as kept:
            for name in archive.namelist():
                if name not in loans and name != list_of_loans:
                    kept.writestr(zipfile.ZipInfo(name), archive.read(name))
            kept.writestr(zipfile.ZipInfo(list_of_loans), json.dumps(loans))
    partial = graph.with_suffix(".partial")
    partial.write_bytes(smaller.getvalue())
    partial.replace(graph)


def _link_qat_weights(folder: Path, others: Sequence[Path]) -> None:
    """A converted model and its export have the same. Each folder keeps a name for the one file."""
    own, link = folder / QAT_WEIGHTS_FILE, folder / f"{QAT_WEIGHTS_FILE}.partial"
    for other in (each / QAT_WEIGHTS_FILE for each in others):
        if own.is_file() and other.is_file() and _notes(own) == _notes(other):
            with suppress(OSError):  # not every file system has hard links
                os.link(other, link)
                link.replace(own)
            return


def _notes(qat_weights: Path) -> dict[str, str]:
    """The graph, and the provenance with its hash of the weights."""
    with safetensors.safe_open(qat_weights, "pt") as file:
        return dict(file.metadata())


def _tensors(holder: Path) -> Iterator[tuple[str, bytes]]:
    if holder.suffix == ".onnx":
        stored = onnx.load(holder, load_external_data=False).graph.initializer
        yield from ((tensor.name, tensor.raw_data) for tensor in stored)
    else:
        with safetensors.safe_open(holder, "pt") as file:
            yield from ((name, raw_bytes(file.get_tensor(name))) for name in file.keys())  # noqa: SIM118


def _is_intermediate(graph: Path) -> bool:
    if not graph.is_file() or graph.stat().st_size < LEAST_BYTES:
        return False
    with zipfile.ZipFile(graph) as archive:
        provenance = json.loads(archive.read(_extra(archive, PROVENANCE_ENTRY)))
    return bool(provenance["precision"] != "quantized")


def _loans(archive: zipfile.ZipFile) -> dict[str, list[Any]]:
    name = _extra(archive, _LOANS)
    return json.loads(archive.read(name)) if name in archive.namelist() else {}


def _extra(archive: zipfile.ZipFile, name: str) -> str:
    return f"{archive.namelist()[0].partition('/')[0]}/extra/{name}"
