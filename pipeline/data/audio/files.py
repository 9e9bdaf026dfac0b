"""Decodes audio files, to one channel at the rate that a model takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.options import AUDIO_SUFFIXES

_WITHOUT_DECODER = (".m4a", ".aac", ".wma", ".amr", ".webm")


def is_audio(name: Path | str) -> bool:
    """Whether the name is an audio file's.

    Unsupported formats count, so that they get a clear error.
    """
    return str(name).lower().endswith(AUDIO_SUFFIXES + _WITHOUT_DECODER)


def seconds_of(path: Path) -> float:
    with _opened(path) as file:
        return float(file.frames / file.samplerate)


def read_audio(path: Path, rate: int | None) -> tuple[np.ndarray, int]:
    """The waveform from −1 to 1, and its sample rate. With no `rate`, the file's rate is kept."""
    with _opened(path) as file:
        waveform = file.read(file.frames, dtype="float32", always_2d=True).mean(1)
        own_rate = file.samplerate
    if not len(waveform) or not np.isfinite(waveform).all():
        raise _unreadable(path, "it holds NaN or infinity" if len(waveform) else "it is empty")
    if rate not in (None, own_rate):
        waveform = plugins.locate("soxr.resample")(waveform, own_rate, rate)
    return waveform, rate or own_rate


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix.lower() in _WITHOUT_DECODER:
        raise InputError(
            f"cannot decode {path}. Convert it to one of {', '.join(AUDIO_SUFFIXES)}, as with: "
            f"ffmpeg -i clip{path.suffix} clip.flac"
        )
    sound_file = plugins.locate("soundfile.SoundFile")
    try:
        if not path.stat().st_size:
            raise _unreadable(path, "it is empty")
        with sound_file(path) as file:
            yield file
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise _unreadable(path, str(cause).rstrip(". ")) from error


def _unreadable(path: Path, cause: str) -> InputError:
    return InputError(f"cannot read the audio file {path}: {cause}. Replace it or remove it.")
