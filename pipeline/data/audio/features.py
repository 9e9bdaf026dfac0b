"""Turns an audio file into a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from pipeline.core import configs, plugins
from pipeline.core.errors import InputError, describe
from pipeline.data.audio.files import read_audio
from pipeline.data.model_facts import ModelFacts
from pipeline.data.pretrained import PROCESSOR_FILES, fetching, from_hub

SOUND_INPUTS = ("input_values", "input_features")  # as transformers names them


class Waveform(configs.Options):
    sampling_rate: PositiveInt


def takes_audio(facts: ModelFacts) -> bool:
    """Whether the model's inputs or `preprocess` show that it takes audio."""
    own = facts.own_preprocess
    names = [facts.main_input, *(spec.name for spec in facts.specs)]
    return any(name in SOUND_INPUTS for name in names) or (
        isinstance(own, Mapping) and "sampling_rate" in own
    )


class Features:
    """Prepares each clip separately. A clip is padded only if its feature extractor always pads."""

    def __init__(self, facts: ModelFacts) -> None:
        self._facts, self._own, self._extractor = facts, facts.own_preprocess, None
        self.rate: int | None = None
        self.window: float | None = None  # the seconds after which the extractor cuts a clip
        if isinstance(self._own, Mapping):
            self.rate = configs.parse(Waveform, dict(self._own), "preprocess").sampling_rate
            self.origin = f"no features, at {self.rate} Hz"
        elif self._own is not None:
            self.origin = plugins.name_of(self._own)
        else:
            self._extractor = extractor = _extractor(facts)
            self.rate, self.window = (
                extractor.sampling_rate,
                getattr(extractor, "chunk_length", None),
            )
            self.origin = f"the feature extractor of {facts.hub_name}, at {self.rate} Hz"

    def __call__(self, path: Path) -> dict[str, Tensor]:
        waveform, rate = read_audio(path, self.rate)
        try:
            if self._extractor is not None:
                return self._extracted(waveform)
            made: Any = torch.from_numpy(waveform)
            made = self._own(made, rate) if callable(self._own) else made
            named = made if isinstance(made, Mapping) else {"": made}
            return {name: torch.as_tensor(it) for name, it in named.items()}
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"preparing {path} failed: {describe(error)}") from error

    def grows_with_the_clip(self) -> list[str]:
        """The names of the inputs whose axis 1 grows with the length of the clip."""
        if self._extractor is None or self.rate is None:
            return []
        noise = np.random.default_rng(0).standard_normal(self.rate, np.float32)
        short, long = self._extracted(noise[::2]), self._extracted(noise)
        return [name for name in long if short[name].shape[:1] != long[name].shape[:1]]

    def _extracted(self, waveform: np.ndarray) -> dict[str, Tensor]:
        assert self._extractor is not None
        names = self._facts.input_names or ()
        # An export needs its mask, even where the extractor leaves that out.
        needs_mask = any(spec.name == "attention_mask" for spec in self._facts.specs)
        mask = {"return_attention_mask": True} if needs_mask else {}
        made = self._extractor(waveform, sampling_rate=self.rate, return_tensors="pt", **mask)
        inputs = {name: value[0] for name, value in made.items() if isinstance(value, Tensor)}
        main = self._extractor.model_input_names[0]
        if main == "input_values" and not needs_mask:
            inputs.pop("attention_mask", None)  # all ones, and it can tie an export to one length
        others = {name: it for name, it in inputs.items() if name in names or not names}
        return {main: inputs[main]} | others


def _extractor(facts: ModelFacts) -> Any:
    remedy = (
        "Set data.preprocess to the name or folder of the Hugging Face model, to "
        "'{sampling_rate:16000}' for the plain waveform, or to the dotted path of a function "
        "(waveform, rate) -> inputs."
    )
    if facts.hub_name is None:
        raise InputError(f"audio needs a feature extractor, and the model names none. {remedy}")
    with fetching(facts.hub_name, "the feature extractor of", remedy):
        found = from_hub("AutoFeatureExtractor", facts.hub_name, facts.hub_options, PROCESSOR_FILES)
    if not hasattr(found, "sampling_rate"):
        raise InputError(f"{facts.hub_name} has no feature extractor for audio. {remedy}")
    return found
