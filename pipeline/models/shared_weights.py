"""Stores weights only once when several models of a report have the same ones.

The files that users take away stay complete: ONNX files, converted graphs and QAT weights. A float
or fake-quantized graph is only an intermediate, so it may refer to those files for its large
tensors.
"""

from __future__ import annotations

import io
import json
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import onnx
import safetensors

from pipeline.core.errors import InputError
from pipeline.data.batch import raw_bytes
from pipeline.models.base import PROVENANCE_ENTRY
from pipeline.models.qat_weights import QAT_WEIGHTS_FILE
from pipeline.report.store.atomic import partial_file

LEAST_BYTES = 2**18  # smaller tensors stay in place, so a small model's files are complete
_WAY_OUT = "For a whole copy, use pipeline.load_model(path).save(folder) while it is in its report"
_LOANS, _VERSION = "extra/quantscope.loans.json", "archive_version"
# Plain torch prints an unknown version, so this text reaches the user. For a missing tensor it
# would only log a number.
_NOT_WHOLE = f"'none: this file leaves its weights to others in its report. {_WAY_OUT}'"


def share_weights(folders: Sequence[Path]) -> None:
    """Removes duplicate weights among stage folders. Every file stays readable if it is
    interrupted.

    Pass only stages that succeeded, since the files of any other stage get removed.
    """
    _link_qat_weights([file for it in folders if (file := it / QAT_WEIGHTS_FILE).is_file()])
    graphs = [file for it in folders if _is_intermediate(file := it / "model.pt2")]
    for name in ("model.onnx", QAT_WEIGHTS_FILE) if graphs else ():
        for holder in (file for it in folders if (file := it / name).is_file()):
            large = (item for item in _tensors(holder) if len(item[1]) >= LEAST_BYTES)
            by_crc = {zlib.crc32(raw): (tensor, raw) for tensor, raw in large}
            for graph in graphs:
                _lend(holder, dict(by_crc), graph)


def open_whole(path: Path) -> IO[bytes]:
    """Opens a saved graph, restoring the tensors that are stored in other files."""
    with zipfile.ZipFile(path) as archive:
        if not (loans := _loans(archive)):
            return path.open("rb")
        held: dict[Path, dict[str, bytes]] = {}
        records = {_record(archive, _VERSION): loans["version"].encode()}
        for record, (folder, file, name, crc) in loans["tensors"].items():
            holder = path.resolve().parent.parent / Path(folder).name / Path(file).name
            if holder not in held:
                held[holder] = dict(_tensors(holder))
            records[record] = held[holder].pop(name, b"")
            if zlib.crc32(records[record]) != crc:
                raise InputError(
                    f"its report stores its weights once, in {holder}, which is missing or has "
                    f"changed. {_WAY_OUT}."
                )
        return _rewritten(archive, records)


def whole_bytes(path: Path) -> int:
    """The size that a saved graph had before any of its tensors were moved out."""
    with zipfile.ZipFile(path) as archive:
        return int(_loans(archive).get("bytes", path.stat().st_size))


def _lend(holder: Path, by_crc: dict[int, tuple[str, bytes]], graph: Path) -> None:
    with zipfile.ZipFile(graph) as archive:
        lent = {}
        for record in archive.infolist():
            name, raw = by_crc.pop(record.CRC, ("", b""))
            if raw and raw == archive.read(record):
                lent[record.filename] = [holder.parent.name, holder.name, name, record.CRC]
        if not lent:
            return
        version = _record(archive, _VERSION)
        whole = {"version": archive.read(version).decode(), "bytes": graph.stat().st_size}
        loans = whole | _loans(archive)
        loans["tensors"] = _loans(archive).get("tensors", {}) | lent
        notes = {version: _NOT_WHOLE, _record(archive, _LOANS): json.dumps(loans)}
        smaller = _rewritten(archive, notes, without=lent)
    with partial_file(graph.parent) as partial:
        partial.write_bytes(smaller.getvalue())
        partial.replace(graph)


def _rewritten(
    archive: zipfile.ZipFile, records: Mapping[str, bytes | str], without: Collection[str] = ()
) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as new:
        for name in dict.fromkeys([*archive.namelist(), *records]):
            if name not in without:
                new.writestr(zipfile.ZipInfo(name), records.get(name) or archive.read(name))
    file.seek(0)
    return file


def _link_qat_weights(files: Sequence[Path]) -> None:
    """Hard-links identical QAT weight files, as those of a converted model and its export are."""
    firsts: dict[frozenset[tuple[str, str]], Path] = {}
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:  # the graph, and a hash of the weights
            first = firsts.setdefault(frozenset(opened.metadata().items()), file)
        with suppress(OSError), partial_file(file.parent) as link:  # some disks have no hard links
            os.link(first, link)
            link.replace(file)


def _tensors(holder: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the file's tensors by name, or nothing if the file is missing or damaged."""
    with suppress(Exception):  # each library raises its own errors for that
        if holder.suffix == ".onnx":
            stored = onnx.load(holder, load_external_data=False).graph.initializer
            yield from ((tensor.name, tensor.raw_data) for tensor in stored)
        else:
            with safetensors.safe_open(holder, "pt") as file:
                yield from ((n, raw_bytes(file.get_tensor(n))) for n in file.keys())  # noqa: SIM118


def _is_intermediate(graph: Path) -> bool:
    if not graph.is_file() or graph.stat().st_size < LEAST_BYTES:
        return False
    with zipfile.ZipFile(graph) as archive:
        provenance = json.loads(archive.read(_record(archive, f"extra/{PROVENANCE_ENTRY}")))
    return bool(provenance["precision"] != "quantized")


def _loans(archive: zipfile.ZipFile) -> dict[str, Any]:
    name = _record(archive, _LOANS)
    return json.loads(archive.read(name)) if name in archive.namelist() else {}


def _record(archive: zipfile.ZipFile, name: str) -> str:
    return f"{archive.namelist()[0].partition('/')[0]}/{name}"
