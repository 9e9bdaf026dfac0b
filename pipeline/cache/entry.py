"""One entry of the cache: a folder of files, and a record of their hashes."""

from __future__ import annotations

import hashlib
import hmac
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ValidationError

from pipeline.cache.files import file_sha256
from pipeline.cache.signing import signature

RECORD_FILE = "entry.json"

_CHUNK_BYTES = 2**22


class DamagedEntryError(Exception):
    """The message says which part is not as it was written."""


class Record(BaseModel):
    key: str
    stage: str
    kind: str
    result: dict[str, Any]
    files: dict[str, str] = {}  # their hashes, by path within the entry
    reads: dict[str, str | None] = {}  # the hashes of the files that the user's code opened
    signature: str = ""  # of the fields above

    def signed(self) -> str:
        return signature(self.model_dump_json(exclude={"signature"}))


def seal(folder: Path, record: Record) -> None:
    """Add the record of the files that the folder holds."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    record.files = {path.relative_to(folder).as_posix(): file_sha256(path) for path in files}
    record.signature = record.signed()
    (folder / RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")


class Entry:
    """Nothing is handed out unverified, and nothing that is handed out refers to the folder."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        with _reading(RECORD_FILE):
            if hasattr(os, "geteuid") and folder.stat().st_uid != os.geteuid():
                raise DamagedEntryError("it belongs to another user, and loading it can run code")
            self.record = Record.model_validate_json((folder / RECORD_FILE).read_bytes())
        if not hmac.compare_digest(self.record.signature.encode(), self.record.signed().encode()):
            raise DamagedEntryError(
                f"{RECORD_FILE} is not as it was written, or another user or machine wrote it"
            )
        if self.record.key != key:
            raise _changed(RECORD_FILE)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """The file that was verified, even if another run removes the entry meanwhile."""
        with _reading(name):
            file = (self.folder / name).open("rb")
        with file:
            with _reading(name):
                self._verify(name, hashlib.file_digest(file, "sha256").hexdigest())
                file.seek(0)
            yield file

    def copy(self, name: str, target: Path) -> None:
        """A failure to write is the target's, and is no damage."""
        digest = hashlib.sha256()
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            for chunk in self._chunks(name):
                digest.update(chunk)
                copy.write(chunk)
        self._verify(name, digest.hexdigest())

    def _chunks(self, name: str) -> Iterator[bytes]:
        with _reading(name), (self.folder / name).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    def _verify(self, name: str, found: str) -> None:
        if found != self.record.files.get(name):
            raise _changed(name)


def _changed(name: str) -> DamagedEntryError:
    return DamagedEntryError(f"{name} is not as it was written")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DamagedEntryError(f"{name} cannot be read: {error.strerror or error}") from error
    except ValidationError:
        raise _changed(name) from None
