"""torch.save's format from before 1.6, which the newest torch reads only as a trusted pickle."""

from __future__ import annotations

from pathlib import Path

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_HEAD_BYTES = 32


def legacy_refusal(path: Path, error: Exception) -> str | None:
    """What to say, if the file's format is why `torch.load` raised this."""
    if "not in the zipfile format" not in str(error):
        return None
    with path.open("rb") as file:
        if _MAGIC not in file.read(_HEAD_BYTES):  # torch says the same of any file that is no zip
            return None
    return (
        f"{path} has torch.save's format from before version 1.6, which this torch cannot read "
        "without letting it run code."
    )
