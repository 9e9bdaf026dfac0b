"""Checks a model's zip archive from its table of contents, without torch and without unpacking."""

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
        return  # the loader reports what is wrong with the file
    check_unpacked_size(path, sum(member.file_size for member in members))
    if any(PurePosixPath(member.filename).parts[1:] == ("constants.pkl",) for member in members):
        raise InputError(
            f"{path} is a TorchScript archive, whose layers cannot be observed. Export the model "
            "as .pt2 or .onnx. Or set the model's `factory`, and save "
            "torch.jit.load(path).state_dict() as its checkpoint, with a version of torch that "
            "still has that function."
        )
