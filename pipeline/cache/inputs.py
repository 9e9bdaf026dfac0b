"""The hashes that a manifest records for a run's models and data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.cache.digests import sha256, source_files
from pipeline.cache.files import (
    NoFingerprintError,
    file_sha256,
    folder_sha256,
    known_sha256,
    shown_path,
)
from pipeline.cache.samples import Samples
from pipeline.cache.user_code import named_files
from pipeline.core import caller_code, plugins
from pipeline.models.base import Model
from pipeline.models.qat_weights import find_qat_weights

MOST_DATA_FILE_BYTES = 2**31
MOST_DATA_FILES = 10_000
_MODEL_SHA256_VERSION = 2  # raise it when the same model gets another hash


def model_hashes(model: Model, path: Path | None, factory: Any) -> dict[str, Any]:
    files = [*filter(None, [path]), *model.side_files, *named_files(factory)]
    if path is not None and model.provenance.precision == "quantized" and model.qat_weights():
        files += filter(None, [find_qat_weights(path)])
    content = model.content()
    sources = source_files(content)
    hashes: dict[str, Any]
    try:
        if factory and caller_code.stored_file(plugins.target_of(factory)):
            raise NoFingerprintError(
                "its code is in a notebook or a script, and has no stable hash"
            )
        hashes = {"sha256": sha256([content, sorted(map(file_sha256, sources))])}
    except NoFingerprintError as error:
        hashes = {"sha256": None, "sha256_reason": str(error)}
    files_hashes = _by_name([*files, *sources])
    return hashes | {"sha256_version": _MODEL_SHA256_VERSION, "files": files_hashes}


def data_hashes(samples: Samples, path: Path | None, references: Any) -> dict[str, Any]:
    """The hashes of a data set. `references` are the options that may name the user's code."""
    hashes: dict[str, Any]
    try:
        reason = samples.too_many()
        hashes = (
            {"sha256": None, "sha256_reason": reason} if reason else {"sha256": samples.sha256()}
        )
    except NoFingerprintError as error:
        hashes = {"sha256": None, "sha256_reason": str(error)}
    files = _by_name(named_files(references))
    if path is not None:
        files[shown_path(path)] = _data_sha256(
            path, samples.data.files if path.is_dir() else [path]
        )
    return hashes | {"files": files}


def _data_sha256(path: Path, files: Sequence[Path]) -> str | None:
    """A folder has one hash, of the files that this stage takes from it."""
    with suppress(OSError):
        is_few = len(files) <= MOST_DATA_FILES
        if is_few and sum(file.stat().st_size for file in files) <= MOST_DATA_FILE_BYTES:
            return folder_sha256(path, files) if path.is_dir() else known_sha256(path)
    return None


def _by_name(files: Iterable[Path]) -> dict[str, str | None]:
    named = {shown_path(file): file for file in files}
    return {name: known_sha256(named[name]) for name in sorted(named)}
