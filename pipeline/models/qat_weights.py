"""Where the float weights of a QAT model are stored, beside its file."""

from __future__ import annotations

from pathlib import Path

_SUFFIX = ".float_weights"  # safetensors, named so that it is not taken for the model
QAT_WEIGHTS_FILE = f"model{_SUFFIX}"


def qat_weights_path(model: Path) -> Path:
    """Named after the model, so that several models can share a folder."""
    return model.with_suffix(_SUFFIX)


def find_qat_weights(model: Path) -> Path | None:
    """A model whose file was renamed still has them under the name that a report gives them."""
    places = qat_weights_path(model), model.with_name(QAT_WEIGHTS_FILE)
    return next(filter(Path.is_file, places), None)
