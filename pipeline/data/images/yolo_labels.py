"""Boxes from YOLO's text files: one for each image, with a line for each object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.decoding import decoded
from pipeline.core.errors import InputError, describe
from pipeline.data.images.box_files import entries_of, ignored_category
from pipeline.data.images.files import find_files
from pipeline.data.images.label_readers import LabelReader
from pipeline.data.images.placement import Placement
from pipeline.data.labels.boxes import Box, BoxLabels, Categories
from pipeline.data.reading import Reading

_NAME_FILES = ("data.y*ml", "dataset.y*ml", "classes.txt", "*.names")
_FORMAT = (
    "A line is a class number, then the centre's x and y, the width and the height, from 0 to 1"
)
_OVERHANG = 0.1


class YoloLabels(LabelReader):
    def __init__(self, path: Path, root: Path, images: Sequence[Path], reading: Reading) -> None:
        self.images, self._encoding = list(images), reading.encoding
        files = {it.relative_to(path).as_posix(): it for it in _text_files(path)}
        entries = entries_of(images, files, path)
        if not entries:
            raise InputError(
                f"no file in {path} has the name of an image in {root}: it has "
                f"{next(iter(files))}, and {images[0].name} would need {images[0].stem}.txt."
            )
        source, about = self._description(path)
        self._names, self._has_keypoints = _names(about, source), "kpt_shape" in about
        ignored = ignored_category(reading, self._names)
        self._boxes = {
            image: [box for box in self._parsed(files[entry], source) if box[1] != ignored]
            for image, entry in entries.items()
        }
        boxes = [box for own in self._boxes.values() for box in own]
        if not boxes:
            raise InputError(f"{path} has no box for any of these {len(images)} images.")
        self._categories = Categories(self._names, {box[1] for box in boxes}, are_positions=True)
        named = f", named as in {source.name}" if source else ""
        self.notes = [f"{len(boxes)} boxes from YOLO's text files{named}"]
        if lacking := [it.name for it in images if it not in entries]:
            self.notes.append(
                f"{len(lacking)} image(s) with no text file count as empty, such as {lacking[0]}"
            )

    @classmethod
    def reads(cls, path: Path) -> bool:
        """Whether the folder holds YOLO labels, and not masks with a stray text file."""
        stems = {it.stem for it in find_files(path)[0]} if path.is_dir() else None
        return stems is not None and any(not stems or it.stem in stems for it in _text_files(path))

    def read(self, image: Path, placement: Placement) -> BoxLabels:
        sides = placement.size * 2
        boxes = [
            ([it * side for it, side in zip(box, sides, strict=True)], category, False)
            for box, category, _ in self._boxes.get(image, ())
        ]
        return BoxLabels.of(boxes, self._categories)

    def _text(self, file: Path) -> str:
        return decoded(file.read_bytes(), file, "Save it as UTF-8.", self._encoding)

    def _description(self, folder: Path) -> tuple[Path | None, Mapping[str, Any]]:
        """The nearest file that names the classes, and its content."""
        places = [folder, *folder.absolute().parents[:2]]
        for file in (
            it for place in places for own in _NAME_FILES for it in sorted(place.glob(own))
        ):
            if file.suffix in (".txt", ".names"):
                return file, {"names": [it.strip() for it in self._text(file).strip().splitlines()]}
            try:  # as strings, or the classes `no` and `on` would be false and true
                about = yaml.load(self._text(file), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise InputError(f"{file} is not YAML: {describe(error)}") from None
            if isinstance(about, Mapping) and "names" in about:
                return file, about
        return None, {}

    def _parsed(self, file: Path, source: Path | None) -> list[Box]:
        boxes: dict[Box, None] = {}  # a repeated line counts as one object
        for number, line in enumerate(self._text(file).splitlines(), 1):
            if not (words := line.partition("#")[0].split()):
                continue
            try:
                box = _box(words[:5] if self._has_keypoints else words)
            except ValueError as fault:
                raise InputError(f"{file}, line {number}: {fault}. {_FORMAT}.") from None
            if self._names and box[1] not in self._names:
                raise InputError(
                    f"{file}, line {number}: the class is {box[1]}, but {source} names "
                    f"{len(self._names)} classes, which count from 0."
                )
            boxes[box] = None
        return list(boxes)


def _text_files(folder: Path) -> list[Path]:
    return [it for it in find_files(folder)[1] if it.suffix.lower() == ".txt"]


def _names(about: Mapping[str, Any], source: Path | None) -> dict[int, str]:
    names = about.get("names", [])
    pairs = list(names.items() if isinstance(names, Mapping) else enumerate(names))
    is_sound = all(str(key).isdecimal() and isinstance(name, str) for key, name in pairs)
    if isinstance(names, str) or not is_sound:
        raise InputError(f"{source}: `names` must be a list of names, or a name for each number.")
    return {int(key): name for key, name in pairs}


def _box(words: Sequence[str]) -> Box:
    """Parses a line that has a box, or the points of an outline whose bounds are taken."""
    category, *values = map(float, words)
    if len(values) < 4 or len(values) % 2:
        hint = ", as a prediction with its score has" * (len(values) == 5)
        raise ValueError(f"it has {len(words)} values{hint}")
    if not category.is_integer() or category < 0:
        raise ValueError(f"{words[0]} is not a class number")
    if stray := next((it for it in values if not -_OVERHANG <= it <= 1 + _OVERHANG), None):
        raise ValueError(f"{stray:g} is not a share of the image's side")
    xs, ys = values[::2], values[1::2]
    if len(values) == 4:
        xs, ys = ([centre - size / 2, centre + size / 2] for centre, size in (xs, ys))
    return (min(xs), min(ys), max(xs), max(ys)), int(category), False
