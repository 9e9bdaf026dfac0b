"""The key of a model that is yet to be made."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from pipeline.cache.calls import Calls
from pipeline.cache.files import NoFingerprintError, known_sha256, text_sha256
from pipeline.cache.modules import global_hooks
from pipeline.cache.samples import Samples
from pipeline.cache.software import Software, arithmetic
from pipeline.cache.values import Fingerprint
from pipeline.core import plugins
from pipeline.core.errors import describe
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import call_structure
from pipeline.models.state import frozen
from pipeline.quantize.losses import choose_loss


@dataclass(frozen=True)
class Order:
    """All that a stage makes its model from."""

    options: Mapping[str, Any]  # with the stage's kind, id and seed
    model: Model
    samples: Samples | None
    reads_all_samples: bool
    file_hashes: Collection[str]  # of the user's files that the model and the data came from

    def key(self, software: Software) -> str:
        """From the model as it is now, not from how it was made: one that is made again may come
        out otherwise, and a stage of the user's may have changed it."""
        if software.has_changed():
            raise NoFingerprintError("quantscope or a package has changed since the run began")
        parts: dict[str, Any] = {
            "options": dict(self.options),
            "files": sorted(self.file_hashes),
            "software": software.facts(),
            "arithmetic": arithmetic(),
            "global hooks": global_hooks(),
        }
        if self.samples is not None:
            parts["data"] = self.samples.facts(self.reads_all_samples)
            parts |= self._behaviour(self.samples.data)
        # Last, so that what a module works out on its first call is there already.
        found = Fingerprint(parts | self.model.content())
        return text_sha256(repr([found.exact, _named_files(found.texts)]))

    def _behaviour(self, data: Data) -> dict[str, Any]:
        """What the user's code computes shows what no reading of it does, such as a file that
        native code opens for it."""
        loss, batch = self.options.get("loss", ""), data.first()
        has_own_loss = not isinstance(loss, str) or "." in loss
        found: dict[str, Any] = {}
        try:
            if isinstance(self.model, EagerModel):
                found["outputs"] = self.model.run(batch)
                with Calls() as calls:  # on a second run, without what is set up only once
                    self.model.run(batch)
                found["calls"] = calls.seen
            if has_own_loss:
                found["loss"] = plugins.as_callable(loss)
        except Exception as error:
            raise NoFingerprintError(f"a trial on one batch failed: {describe(error)}") from error
        if has_own_loss:
            found["first loss"] = _loss_on(batch, self.model, loss, data)
        return found


def _named_files(texts: Collection[str]) -> list[str]:
    """Python does not see native code open a file, but the name is in the model or its code."""
    files = {Path(it).resolve() for it in texts if "." in it and os.path.isfile(it)}  # noqa: PTH113
    return sorted({str(known_sha256(file)) for file in files})


def _loss_on(batch: Batch, model: Model, loss: plugins.Reference, data: Data) -> Tensor | str:
    assert isinstance(model, EagerModel | GraphModel)
    if isinstance(model, EagerModel):
        args, kwargs = model.bind(batch)
    else:
        args, kwargs = call_structure(model.module, model.flat_inputs(batch))
    try:
        with frozen(model.module):
            output = model.module(*args, **kwargs)
            other = pytree.tree_map_only(Tensor, torch.ones_like, output)
            return choose_loss(loss, data, lambda _: other)[1](output, batch)
    except Exception as error:  # it may need gradients, or outputs that only training has
        return type(error).__name__
