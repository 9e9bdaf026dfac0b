"""Samples from a folder of images, decoded as they are read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Sample, Source
from pipeline.data.images.depth import BitDepth
from pipeline.data.images.files import find_files, fingerprint, read_image, upright_size
from pipeline.data.images.label_readers import label_reader
from pipeline.data.images.mask_names import masks_among
from pipeline.data.images.placement import Placement, Placements
from pipeline.data.images.transforms import at_size, image_transform
from pipeline.data.labels.classes import NO_LABEL
from pipeline.data.labels.folders import folder_labels, spread
from pipeline.data.options import IMAGE_SUFFIXES
from pipeline.data.reading import Reading
from pipeline.data.spool import KeptInputs

_PROBE_SIZES = ((640, 480), (360, 720))
_SIZES_LOOKED_AT = 1024
_SEED_STRIDE = 0x9E3779B1  # torch and numpy keep 32 bits of a seed; this spreads ours over them


class ImageSource(Source):
    quickly_read = 256
    beside: Sequence[Path] = ()  # the evaluation images, whose shapes an export must also take

    def __init__(self, root: Path, reading: Reading) -> None:
        self._files, others = find_files(root) if root.is_dir() else ([root], [])
        self._root = root if root.is_dir() else root.parent
        if not self._files:
            instead = f" To read {others[0].name}, give its own path." if others else ""
            raise InputError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}).{instead}")
        self._reader, masks = None, []
        if reading.label is not None:
            self._reader = label_reader(self._root, self._files, reading)
            self._files, self.has_annotated_labels = self._reader.images, self._reader.is_annotation
            others = []  # they are probably the labels
        elif reading.classes is None and (masks := masks_among(self._files, self._root)):
            self._files = list(filterfalse(set(masks).__contains__, self._files))
        self._seed, self._kept = reading.seed, KeptInputs()
        self._depth = BitDepth(self._files, reading.bit_depth, reading.structure_only)
        self._transform = image_transform(reading.facts, self._files, reading.structure_only)
        if reading.image_size is not None:
            self._transform = at_size(self._transform, reading.image_size, reading.facts)
        self.processor = self._transform.processor
        self._placements = Placements(self._transform)
        self._sizes: dict[int, tuple[int, int]] = {}
        self._shapes: dict[tuple[int, int] | None, tuple[torch.Size, ...]] = {}
        self._probed = self._shapes_at(_PROBE_SIZES)
        self._is_one_shape = len(self._probed) == 1
        first = self._inputs(0)
        self.names = None if "" in first else tuple(first)
        guesses = [self._transform.origin] if self._transform.is_guess else []
        guesses += [f"a depth of {self._depth.guess} bits"] if self._depth.guess else []
        self.guessed_preprocessing = " and ".join(guesses) or None
        notes = [f"prepared with {self._transform.origin}"]
        if masks:
            notes.append(
                f"left out {len(masks)} masks. To score on them, set data.label={masks[0].parent}"
            )
        if others:
            notes.append(f"left out {len(others)} file(s) that are not images, such as {others[0]}")
        self._folders: Sequence[str] = [""] * len(self._files)
        self._labels: dict[str, int] = {}
        paths = [file.parent.relative_to(self._root).parts for file in self._files]
        if self._reader is not None:
            notes += self._reader.notes
        elif any(paths) and not (reading.unlabelled or masks):
            batch = Batch(tuple(tensor.unsqueeze(0) for tensor in first.values()), self.names)
            found = folder_labels(root, paths, reading, reading.facts.count_classes(batch))
            self._folders, self._labels = found.folders, found.positions
            self.assumed_classes = found.assumed_classes
            notes += found.notes
        elif reading.classes is not None:
            raise InputError(
                f"{root} has no labels. To use `classes`, put the images in one folder for each "
                "class."
            )
        if reading.ignore_label is not None and self._reader is None:
            raise InputError(
                "`ignore_label` has no effect on images without masks or boxes. Leave it out."
            )
        self.notes = notes

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Sample:
        inputs = tuple(self._inputs(index).values())
        if self._reader is not None:
            own = self._reader.read(self._files[index], self.placement(index))
            return Sample(inputs, None, own) if self._reader.is_annotation else Sample(inputs, own)
        label = torch.tensor(self._labels.get(self._folders[index], NO_LABEL))
        return Sample(inputs, label if self._labels else None)

    def placement(self, index: int) -> Placement:
        if index not in self._sizes:
            self._sizes[index] = upright_size(self._files[index])
        return self._placements(self._sizes[index])

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        size = None if self._is_one_shape else upright_size(self._files[index])
        if size not in self._shapes:
            self._shapes[size] = tuple(tensor.shape for tensor in self._inputs(index).values())
        return self._shapes[size]

    def other_shapes(self) -> Collection[tuple[torch.Size, ...]]:
        """Wide and tall input shapes, if image sizes vary.

        A later image may have either orientation.
        """
        folders = (self._files, self.beside) if len(self._probed) > 1 else ()
        files = (it for own in folders for it in own[:: max(1, len(own) // _SIZES_LOOKED_AT)])
        sizes: list[tuple[int, int]] = []
        for size in map(upright_size, files):
            if size not in sizes:
                if sizes and len(self._shapes_at([sizes[0], size])) > 1:
                    return self._probed
                sizes.append(size)
        return ()

    def file_of(self, index: int) -> Path:
        return self._files[index]

    def name_of(self, index: int) -> str:
        return self._files[index].relative_to(self._root).as_posix()

    def picture_of(self, index: int) -> Image.Image:
        return read_image(self._files[index], "RGB", self._depth.white)

    @property
    def class_folders(self) -> Mapping[str, int]:
        return self._labels

    def split_key(self, index: int) -> bytes:
        return fingerprint(self._files[index])

    def head(self, limit: int | None) -> Sequence[int]:
        return spread(self._folders, limit)

    def _inputs(self, index: int) -> dict[str, Tensor]:
        return self._kept.get(index, self._decoded)

    def _decoded(self, index: int) -> dict[str, Tensor]:
        file = self._files[index]
        image = read_image(file, self._transform.mode, self._depth.white)
        try:
            return self._transform(image, (self._seed * _SEED_STRIDE + index) % 2**32)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"preparing {file} failed: {describe(error)}") from error

    def _shapes_at(self, sizes: Sequence[tuple[int, int]]) -> set[tuple[torch.Size, ...]]:
        try:
            made = [self._transform(Image.new(self._transform.mode, s), 0) for s in sizes]
        except Exception:  # the user's transform may take only images like the user's
            return set()
        return {tuple(tensor.shape for tensor in inputs.values()) for inputs in made}
