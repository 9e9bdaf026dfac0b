"""Boxes from a JSON file in COCO's format."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from pipeline.core.decoding import decoded
from pipeline.core.errors import InputError
from pipeline.data.images.box_files import entries_of, ignored_category
from pipeline.data.images.label_readers import LabelReader
from pipeline.data.images.placement import Placement
from pipeline.data.labels.boxes import Box, BoxLabels, Categories
from pipeline.data.reading import Reading

_FORMAT = "COCO's bbox is left, top, width and height, in pixels"
_OVERHANG, _OVERHANGING = 1.1, 0.1  # at most 10% of the boxes may reach past 1.1 times a side

_Length = Annotated[FiniteFloat, Field(ge=0)]
_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # so that 1, 1.0 and "1" are one


class _Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Image(_Part):
    id: _Id
    file_name: str = Field(validation_alias=AliasChoices("file_name", "coco_url"))
    width: float | None = None
    height: float | None = None


class _Annotation(_Part):
    image_id: _Id
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, _Length, _Length]
    iscrowd: bool | None = None


class _Category(_Part):
    id: int
    name: str


class _File(_Part):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


class CocoLabels(LabelReader):
    def __init__(self, path: Path, root: Path, images: Sequence[Path], reading: Reading) -> None:
        self._path, content = path, _parsed(path, reading)
        listed = {it.file_name: it for it in content.images}
        entries = entries_of(images, listed, path)
        if not entries:
            raise InputError(
                f"{path} lists none of the images in {root}: it has {next(iter(listed), 'none')}, "
                f"and the folder {images[0].name}."
            )
        self.images, self._entries = list(entries), {it: listed[entries[it]] for it in entries}
        names = {it.id: it.name for it in content.categories}
        ids, ignored = {it.id for it in self._entries.values()}, ignored_category(reading, names)
        self._boxes: dict[int | str, list[Box]] = defaultdict(list)
        for it in (it for it in content.annotations if it.image_id in ids):
            if names and it.category_id not in names:
                raise InputError(
                    f"{path}: a box has category_id {it.category_id}, which `categories` lacks."
                )
            left, top, width, height = it.bbox
            if it.category_id != ignored:
                box = left, top, left + width, top + height
                self._boxes[it.image_id].append((box, it.category_id, bool(it.iscrowd)))
        self._check_boxes()
        used = {box[1] for boxes in self._boxes.values() for box in boxes}
        self._categories = Categories(names, used)
        self.notes = [f"{sum(map(len, self._boxes.values()))} boxes from {path.name}"]
        if unlisted := [it for it in images if it not in entries]:
            name = unlisted[0].name
            self.notes.append(
                f"left out {len(unlisted)} image(s) that it does not list, such as {name}"
            )
        if absent := len(listed) - len(entries):
            self.notes.append(f"{absent} image(s) that it lists are not in the folder")

    @classmethod
    def reads(cls, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() == ".json"

    def read(self, image: Path, placement: Placement) -> BoxLabels:
        entry, (width, height) = self._entries[image], placement.size
        if max(abs((entry.width or width) - width), abs((entry.height or height) - height)) > 1:
            is_turned = (entry.height, entry.width) == placement.size
            cause = "before its EXIF tag turned it" if is_turned else "at another size"
            raise InputError(
                f"{self._path} says that {entry.file_name} is {entry.width or 0:g}×"
                f"{entry.height or 0:g}, but it is {width}×{height}. Was it labelled {cause}?"
            )
        return BoxLabels.of(self._boxes.get(entry.id, ()), self._categories)

    def _check_boxes(self) -> None:
        ends = [(it, box[0][2:]) for it in self._entries.values() for box in self._boxes[it.id]]
        if not ends:
            raise InputError(f"{self._path} has no box for any of these {len(self.images)} images.")
        if all(max(end) <= 2 for _, end in ends):
            raise InputError(f"{self._path}: the boxes are shares of the image's sides. {_FORMAT}.")
        outside = [
            it.file_name
            for it, (right, bottom) in ends
            if right > _OVERHANG * (it.width or right) or bottom > _OVERHANG * (it.height or bottom)
        ]
        if len(outside) > max(1, _OVERHANGING * len(ends)):
            raise InputError(
                f"{self._path}: {len(outside)} of {len(ends)} boxes reach far out of their image, "
                f"as in {outside[0]}. Are they corners or centres? {_FORMAT}."
            )


def _parsed(path: Path, reading: Reading) -> _File:
    text = decoded(path.read_bytes(), path, "Save it as UTF-8.", reading.encoding)
    try:
        content = _File.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        hint = f" {_FORMAT}." if "bbox" in first["loc"] else ""
        raise InputError(
            f"{path} is not a COCO file of boxes. At {place}: {first['msg']}.{hint}"
        ) from None
    for what, values in (
        ("image id", [it.id for it in content.images]),
        ("file_name", [it.file_name for it in content.images]),
        ("category id", [it for it, _ in {(it.id, it.name) for it in content.categories}]),
    ):
        for value, count in Counter(values).most_common(1):
            if count > 1:
                raise InputError(f"{path} has the {what} {value} {count} times. Were files merged?")
    return content
