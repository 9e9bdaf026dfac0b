"""Labels that lie in files of their own beside the images, which `data.label` names."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.core import plugins
from pipeline.core.errors import InputError, with_home
from pipeline.data.audio.files import is_audio
from pipeline.data.images.files import find_files
from pipeline.data.images.placement import Placement
from pipeline.data.reading import Reading

# A description and a class for each reader. The first whose `reads` is true gets the path.
READERS = {
    "a COCO file of boxes": "pipeline.data.images.coco_labels.CocoLabels",
    "a folder of YOLO's text files": "pipeline.data.images.yolo_labels.YoloLabels",
    "a folder of masks": "pipeline.data.images.mask_labels.MaskLabels",
}


class LabelReader(ABC):
    is_annotation = True  # if false, `read` gives a tensor, which becomes the sample's label
    notes: Sequence[str] = ()

    def __init__(self, path: Path, root: Path, images: Sequence[Path], reading: Reading) -> None:
        """`images` are all under `root`. A reader may leave some out."""
        self.images = list(images)

    @classmethod
    @abstractmethod
    def reads(cls, path: Path) -> bool:
        """Whether this reader can read the file or folder."""

    @abstractmethod
    def read(self, image: Path, placement: Placement) -> Any:
        """One image's labels. It is called many times, and must give the same result each time."""


def _label_path(label: object, root: Path) -> Path | None:
    """Finds `label` relative to the working folder, the images' folder or its parent."""
    given = with_home(str(label))
    places = (given, root / given, root.absolute().parent / given)
    return next((place for place in places if place.exists()), None)


def refuse_borrowed_labels(label: object, root: Path, other: Path) -> None:
    """Refuses labels that may belong to `other`, since splits often reuse the same file names."""
    own, theirs = (_label_path(label, it) for it in (root, other))
    if own and theirs and own.samefile(theirs):
        found = (find_files(it) for it in (root, other) if it.is_dir())
        names = [{it.stem for it in (*images, *filter(is_audio, rest))} for images, rest in found]
        if len(names) == 2 and (shared := names[0] & names[1]):
            raise InputError(
                f"{other} has a file named {min(shared)} too, so {own} may hold its labels"
            )


def label_reader(root: Path, images: Sequence[Path], reading: Reading) -> LabelReader:
    given, kinds = reading.label, ", ".join(READERS)
    if (path := _label_path(given, root)) is None:
        raise InputError(
            f"data.label: no such file or folder: {given}. For images it names one of: {kinds}. "
            "With a folder for each class, leave it out."
        )
    for kind in map(plugins.locate, READERS.values()):
        if kind.reads(path):
            reader: LabelReader = kind(path, root, images, reading)
            # Fail now, since scoring boxes would fail only after calibration.
            if reader.is_annotation:
                plugins.require_module("pycocotools.coco")
            return reader
    raise InputError(f"data.label: {path} is none of: {kinds}.")
