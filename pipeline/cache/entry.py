"""One entry of the cache: the files of a saved model, and a record with their hashes."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pipeline.cache.files import file_sha256, text_sha256

RECORD_FILE = "entry.json"


class DamagedEntryError(Exception):
    """The message says which part is not as it was written."""


class Record(BaseModel):
    key: str
    stage: str
    kind: str
    result: dict[str, Any]
    model: dict[str, Any] = {}  # the facts that the saved files leave out
    files: dict[str, str] = {}  # their hashes, by name
    sha256: str = ""  # the checksum of the fields above

    def checksum(self) -> str:
        return text_sha256(self.model_dump_json(exclude={"sha256"}))


def seal(folder: Path, record: Record) -> None:
    """Add the record of the files that the folder holds."""
    record.files = {path.name: file_sha256(path) for path in sorted(folder.iterdir())}
    record.sha256 = record.checksum()
    (folder / RECORD_FILE).write_text(record.model_dump_json(), encoding="utf-8")


class Entry:
    """Reads an entry. Every file is verified and copied, so the cache can be cleared any time."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        try:
            if hasattr(os, "geteuid") and folder.stat().st_uid != os.geteuid():
                raise DamagedEntryError("it belongs to another user")
            self.record = Record.model_validate_json((folder / RECORD_FILE).read_bytes())
        except (OSError, ValidationError) as error:
            raise _changed(RECORD_FILE) from error
        are_names = all(Path(name).name == name for name in self.record.files)
        if (self.record.key, self.record.sha256) != (key, self.record.checksum()) or not are_names:
            raise _changed(RECORD_FILE)

    def copy_to(self, folder: Path) -> None:
        """Copies and verifies the files. A failure to write them does not count as damage."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, sha256 in self.record.files.items():
            try:
                source = (self.folder / name).open("rb")
            except OSError as error:
                raise _changed(name) from error
            (folder / name).unlink(missing_ok=True)  # never write through a link
            with source, (folder / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            if file_sha256(folder / name) != sha256:
                raise _changed(name)


def _changed(name: str) -> DamagedEntryError:
    return DamagedEntryError(f"{name} is not as it was written")
