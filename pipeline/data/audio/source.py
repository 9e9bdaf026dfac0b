"""Samples from audio files, decoded as they are read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.audio.decoder_inputs import DecoderInputs, has_decoder
from pipeline.data.audio.features import Features
from pipeline.data.audio.files import seconds_of
from pipeline.data.audio.greedy import DECODER_INPUT
from pipeline.data.audio.listing import Listing, list_clips
from pipeline.data.batch import Batch, Sample, Source
from pipeline.data.images.files import fingerprint
from pipeline.data.labels.classes import NO_LABEL
from pipeline.data.labels.coding import Labels
from pipeline.data.labels.folders import folder_labels, spread
from pipeline.data.limits import LONGEST_CLIP_SECONDS, SHORTEST_CLIP_SECONDS
from pipeline.data.reading import Reading
from pipeline.data.spool import KeptInputs


@dataclass(frozen=True)
class Spoken:
    text: str  # empty where the table has none


class AudioSource(Source):
    natural_batch_size = 1  # the layers of one clip can take a gigabyte
    quickly_read = 64

    def __init__(self, path: Path, reading: Reading) -> None:
        listing, facts = list_clips(path, reading), reading.facts
        self._root, self._files = listing.root, listing.files
        self._decoder = DecoderInputs(facts) if has_decoder(facts) else None
        self._features, self._kept = Features(facts), KeptInputs()
        self._tokens: dict[int, Tensor] = {}
        self._shapes: dict[int, tuple[torch.Size, ...]] = {}
        self._check_lengths()
        first = self._kept.get(0, self._prepared)
        names = [*first, *[DECODER_INPUT] * bool(self._decoder)]
        self.names = None if "" in names else tuple(names)
        growing = self._features.grows_with_the_clip()
        self._notes = [f"prepared with {self._features.origin}", *listing.notes]
        if self._decoder and self._decoder.can_decode:
            growing.append(DECODER_INPUT)
            self.quickly_read = 8
            self._notes.append(
                "the decoder is given the model's own greedy transcript. A timing therefore "
                "covers one pass of the encoder and the decoder, and not a whole decoding"
            )
        self.sequences = [names.index(name) for name in growing]
        self._folders: Sequence[str] = [""] * len(self)
        self._labels: list[Tensor | None] = [None] * len(self)
        self._spoken: list[Spoken] = []
        self._read_labels(listing, reading, first)
        self.has_annotated_labels, self.notes = bool(self._spoken), self._notes

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Sample:
        inputs = self._kept.get(index, self._prepared)
        if self._decoder and index not in self._tokens:
            self._tokens[index] = self._decoder(inputs)
        tensors = (*inputs.values(), *([self._tokens[index]] if self._decoder else ()))
        return Sample(tensors, self._labels[index], self._spoken[index] if self._spoken else None)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        if index not in self._shapes:
            self._shapes[index] = tuple(tensor.shape for tensor in self[index].inputs)
        return self._shapes[index]

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        """Hashes the file, so that the digest does not depend on which model decodes it."""
        return hashlib.blake2b(self._files[index].read_bytes(), digest_size=12).digest()

    def file_of(self, index: int) -> Path:
        return self._files[index]

    def name_of(self, index: int) -> str:
        file = self._files[index]
        return (
            file.relative_to(self._root) if file.is_relative_to(self._root) else file
        ).as_posix()

    def split_key(self, index: int) -> bytes:
        return fingerprint(self._files[index])

    def head(self, limit: int | None) -> Sequence[int]:
        return spread(self._folders, limit)

    def _prepared(self, index: int) -> dict[str, Tensor]:
        return self._features(self._files[index])

    def _check_lengths(self) -> None:
        """Refuses clips that are too short or too long.

        Words that are cut off would count as errors.
        """
        window = self._features.window if self._decoder else None
        longest, seconds = window or LONGEST_CLIP_SECONDS, list(map(seconds_of, self._files))
        why = "all that the model hears at once" if window else "the limit"
        self._refuse(seconds, lambda it: it > longest, f"over {longest:g} s, which is {why}. Split")
        least = SHORTEST_CLIP_SECONDS
        self._refuse(seconds, lambda it: it < least, f"empty, or under {least:g} s. Replace")

    def _refuse(self, seconds: list[float], is_unfit: Callable[[float], bool], fault: str) -> None:
        if unfit := [index for index, it in enumerate(seconds) if is_unfit(it)]:
            raise InputError(
                f"{self._files[unfit[0]]} lasts {seconds[unfit[0]]:.2f} s. {len(unfit)} of "
                f"{len(self)} clip(s) are {fault} or remove them."
            )

    def _read_labels(self, listing: Listing, reading: Reading, first: dict[str, Tensor]) -> None:
        paths = [Path(self.name_of(index)).parent.parts for index in range(len(self))]
        if listing.labels is None and not (listing.has_folders and any(paths)):
            if reading.classes is not None:
                raise InputError(f"{self._root} has no labels, so `classes` has no effect")
            return
        batch = Batch(tuple(tensor.unsqueeze(0) for tensor in first.values()), self.names)
        heads = getattr(reading.facts.config, "architectures", None) or ()
        is_recogniser = self._decoder or any(name.endswith("ForCTC") for name in heads)
        count = 0 if is_recogniser else reading.facts.count_classes(batch)
        if listing.labels is None:
            if count != 0 or reading.classes is not None:
                found = folder_labels(self._root, paths, reading, count)
                self._folders, self.assumed_classes = found.folders, found.assumed_classes
                self._notes += found.notes
                if known := found.positions:
                    self._labels = [torch.tensor(known.get(it, NO_LABEL)) for it in self._folders]
            return
        rows = [listing.labels[file] for file in self._files]
        if count == 0 and reading.classes is None:
            self._spoken = [Spoken(text) for text, _ in rows]
            if blank := [where for text, where in rows if not text]:
                self._notes.append(f"{len(blank)} clip(s) have no transcript, first in {blank[0]}")
        else:
            labels = Labels(reading)
            codes = [labels.code(*row) for row in rows]
            self._notes += labels.settle()
            self._folders, self._labels = [text for text, _ in rows], list(map(labels, codes))
