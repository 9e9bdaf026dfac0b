"""Names of timm and Hugging Face models, and the wording when one cannot be fetched."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline import extras, plugins
from pipeline.errors import InputError, describe, did_you_mean, with_home

_TIMM_NAME = re.compile(r"\w+(\.\w+)?")  # an architecture, and the tag of its weights
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def hub_name(name: str) -> str:
    """A hub name as it is, or a folder's absolute path."""
    path = with_home(name)
    if path.is_dir():
        return str(path.resolve())
    if path.is_file():
        raise InputError(f"{name} is a file. Give the folder that `save_pretrained` wrote.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"no such folder: {name}")
    return name


def is_timm_name(name: str) -> bool:
    if name.startswith(("timm/", *_TIMM_SOURCES)):
        return True
    if "/" in name or importlib.util.find_spec("timm") is None:
        return False
    return bool(plugins.locate("timm.is_model")(name))


@contextmanager
def naming_absent_timm(name: object) -> Iterator[None]:
    """Only timm knows its names. Without it, they fail as those of a module or of the hub."""
    try:
        yield
    except InputError as error:
        if not isinstance(name, str) or not _TIMM_NAME.fullmatch(name):
            raise
        if any(map(importlib.util.find_spec, ("timm", name.partition(".")[0]))):
            raise
        raise InputError(
            f"{str(error).removesuffix('.')}\nIf '{name}' is a timm model: {extras.missing('timm')}"
        ) from error


def timm_name(name: str) -> str:
    """The name as `timm.create_model` takes it. It may be a hub repository or a folder."""
    import timm

    name = name.removeprefix("timm/")
    if name.startswith(_TIMM_SOURCES):
        return name
    if not timm.is_model(name) and ("/" in name or Path(name).is_dir()):
        source = hub_name(name)
        return f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
    architecture, _, tag = name.partition(".")
    if not timm.is_model(name):
        hint = did_you_mean(architecture, timm.list_models())
        raise InputError(f"timm has no model '{architecture}'. {hint}")
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and tagged and name not in tagged:
        raise InputError(f"timm has no weights '{name}'. {did_you_mean(name, tagged)}")
    return name


@contextmanager
def fetching(name: str, what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{what} '{name}' runs code of its own. If you trust it, allow that with "
                "++model.factory.trust_remote_code=true, or load it in a factory of yours."
            ) from error
        is_remote = isinstance(error, OSError) and not with_home(name).is_dir()
        checks = "Check the name, the connection and, for a gated model, HF_TOKEN."
        parts = (f"cannot load {what} '{name}'.", checks * is_remote, remedy, describe(error))
        raise InputError(" ".join(filter(None, parts))) from error
