"""The fingerprint of a stream of samples, taken from the tensors that a model would get."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.cache.digests import sha256, tensor_bytes
from pipeline.cache.files import NoFingerprintError, state_of
from pipeline.core import progress
from pipeline.core.errors import describe
from pipeline.data.batch import Data, Sample

MOST_BYTES_READ_FOR_A_HASH = 2**29
_READ_TWICE = 8  # this many samples are read again, to check that reading is repeatable


class Samples:
    """Hashes samples at most once. Their files are then watched, since some are read lazily."""

    def __init__(self, data: Data, files: Sequence[Path] = ()) -> None:
        self.data = data
        self._states = {file: state_of(file) for file in files}
        self._sha256: str | None = None
        self._spot_checks: dict[int, bytes] = {}

    def too_many(self) -> str | None:
        """Explains why there are too many samples to read just for a hash, or returns None."""
        data, source = self.data, self.data.source
        size = data.samples * sum(tensor.nbytes for tensor in source[data.indices[0]].inputs)
        if data.samples <= source.quickly_read and size <= MOST_BYTES_READ_FOR_A_HASH:
            return None
        return (
            f"{data.samples:,} samples are too many to read only for a hash. The limits are "
            f"{source.quickly_read:,} of this kind, and {MOST_BYTES_READ_FOR_A_HASH >> 20} MiB"
        )

    def sha256(self) -> str:
        """The hash of the inputs and labels, in order. It does not depend on the batch size."""
        try:
            self._sha256 = self._sha256 or self._read_all()
            self._require_unchanged()
        except NoFingerprintError:
            raise
        except Exception as error:  # the stage that needs this sample will say so
            raise NoFingerprintError(f"a sample cannot be read: {describe(error)}") from error
        return self._sha256

    def facts(self, reads_all: bool) -> dict[str, Any]:
        """The data's part of a key. For a large set that is only traced, just the first batch."""
        data = self.data
        facts = {
            "batch_size": data.batch_size,
            "is_random": data.source.is_random,
            "varying_axes": [sorted(axes) for axes in data.varying_axes],
        }
        if reads_all or not self.too_many():
            return facts | {"samples": self.sha256()}
        first = data.first()
        return facts | {"first": (first.names, first.inputs, first.labels)}

    def _read_all(self) -> str:
        data, source = self.data, self.data.source
        checked = set(data.indices[:: max(1, data.samples // _READ_TWICE)])
        whole, digests = hashlib.sha256(repr(source.names).encode()), []
        for index in progress.track(data.indices, "hashing samples", data.samples):
            sample = source[index]
            content = _content(sample)
            digests.append(source.digest(index, sample))  # for a text, this covers more than tokens
            whole.update(content + digests[-1])
            if index in checked:
                self._spot_checks[index] = content
        data.keep_digests(digests)
        return whole.hexdigest()

    def _require_unchanged(self) -> None:
        for file, state in self._states.items():
            if state_of(file) != state:
                raise NoFingerprintError(f"{file} has changed since the run opened it")
        for index, content in self._spot_checks.items():
            if _content(self.data.source[index]) != content:
                raise NoFingerprintError("the samples differ each time that they are read")


def _content(sample: Sample) -> bytes:
    digest = hashlib.sha256(b"unlabelled" if sample.label is None else b"labelled")
    for tensor in sample.inputs if sample.label is None else (*sample.inputs, sample.label):
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor_bytes(tensor))
    if sample.annotation is not None:
        digest.update(sha256(sample.annotation).encode())
    return digest.digest()
