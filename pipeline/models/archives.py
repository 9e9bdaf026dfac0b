"""What a model's zip archive is, and how large, told from its directory alone. Needs no torch."""

from __future__ import annotations

import zipfile
from pathlib import Path, PurePosixPath

from pipeline.errors import InputError

_GIB = 2**30
MAX_UNPACKED_BYTES = 256 * _GIB
# torch does not compress, and weights hardly shrink when a user does.
MAX_GROWTH_BYTES = 4 * _GIB


def check_model_archive(path: Path) -> None:
    """Refuse TorchScript, and an archive too large to unpack. Any other file passes."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return  # whoever reads the file says what is wrong with it
    unpacked = sum(member.file_size for member in members)
    limit = min(MAX_UNPACKED_BYTES, path.stat().st_size + MAX_GROWTH_BYTES)
    if unpacked > limit:
        raise InputError(
            f"{path} unpacks to {unpacked / _GIB:.1f} GiB. The limit is "
            f"{MAX_UNPACKED_BYTES // _GIB} GiB, and {MAX_GROWTH_BYTES // _GIB} GiB more than the "
            "file's own size. If it is sound, save it again without compression."
        )
    if any(PurePosixPath(member.filename).parts[1:] == ("constants.pkl",) for member in members):
        raise InputError(
            f"{path} is a TorchScript archive, whose layers cannot be observed. Give the model's "
            "`factory`, with torch.jit.load(path).state_dict() saved as its checkpoint; or export "
            "the model as .pt2 or .onnx."
        )
