"""Writes a stage's model as users get it, and reads it back as the stage made it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.cache.digests import sha256
from pipeline.cache.files import NoFingerprintError
from pipeline.models.base import Model, Provenance
from pipeline.models.eager import EagerModel
from pipeline.models.eager.plain import copy_of
from pipeline.models.layer_graph import Key
from pipeline.models.loading import load_model
from pipeline.models.onnx.model import OnnxModel


def write(made: Model, given: Model, folder: Path) -> dict[str, Any]:
    """Saves the model. Returns the facts that the files leave out, which `read` needs."""
    provenance = made.provenance
    facts = {
        "file": made.save(folder).name,
        "source_lines": list(getattr(made, "source_lines", {}).items()),
        "has_names": bool(made.name_map),
        "provenance": provenance.to_json(0),
        "fitted_on": sorted(digest.hex() for digest in provenance.fitted_on),
        "fitted_on_more": provenance.fitted_on_more,
    }
    if made.keeps_modules:
        back = read(folder, facts, given)
        if sha256(back.content()) != sha256(made.content()):
            raise NoFingerprintError("training changed more of the model than its state dict")
    return facts


def read(folder: Path, facts: dict[str, Any], given: Model) -> Model:
    """`given` is the model that the stage started from, which has the user's code."""
    file = folder / facts["file"]
    provenance = replace(
        Provenance.from_json(facts["provenance"]),
        fitted_on=frozenset(map(bytes.fromhex, facts["fitted_on"])),
        fitted_on_more=facts["fitted_on_more"],
    )
    if file.suffix == ".pt":
        module = copy_of(given.on("cpu").content())
        module.load_state_dict(torch.load(file, weights_only=True))
        model: Model = EagerModel(module.eval())
    else:
        model = load_model(file)
        if isinstance(model, OnnxModel):
            lines = {Key(*key): line for key, line in facts["source_lines"]}
            model = OnnxModel(model.file, provenance, model.qat_weights(), lines)
        vars(model).pop("read_bytes", None)  # a graph that a stage made is in no file of its own
    model.provenance = provenance
    return model.with_names(given.name_map) if facts["has_names"] else model
