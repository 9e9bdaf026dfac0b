"""What a model's zip archive is, and how large, told from its directory alone. Needs no torch."""

from __future__ import annotations

import zipfile
from pathlib import Path, PurePosixPath

from pipeline.core.errors import InputError
from pipeline.data.limits import check_unpacked_size


def check_model_archive(path: Path) -> None:
    """Refuse TorchScript, and an archive too large to unpack. Any other file passes."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return  # whoever reads the file says what is wrong with it
    check_unpacked_size(path, sum(member.file_size for member in members))
    if any(PurePosixPath(member.filename).parts[1:] == ("constants.pkl",) for member in members):
        raise InputError(
            f"{path} is a TorchScript archive, whose layers cannot be observed. Give the model's "
            "`factory`, with torch.jit.load(path).state_dict() saved as its checkpoint by a torch "
            "that still has that function; or export the model as .pt2 or .onnx."
        )
