"""Names of timm and Hugging Face models, and how their files are fetched."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.core import extras, plugins
from pipeline.core.errors import InputError, describe, did_you_mean, with_home

_TIMM_NAME = re.compile(r"\w+(\.\w+)?")  # an architecture, and the tag of its weights
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
# Arguments of `from_pretrained` that hold for a model's config and preprocessor as for its weights.
_HUB_OPTIONS = (
    *("revision", "code_revision", "subfolder", "trust_remote_code"),
    *("cache_dir", "force_download", "local_files_only"),
)
_CREDENTIALS = ("token", "use_auth_token", "proxies")
# Kept by the model's name, and never on the model, which is cached and sent to other processes.
_credentials: dict[str, dict[str, Any]] = {}

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def hub_options(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that say where a model's files are. Credentials are stored for `from_hub`."""
    if given := {key: arguments[key] for key in _CREDENTIALS if arguments.get(key) is not None}:
        _credentials[name] = given
    return {key: arguments[key] for key in _HUB_OPTIONS if arguments.get(key) is not None}


def from_hub(
    auto_class: str, name: str, options: Mapping[str, Any], files: tuple[str, ...] = ()
) -> Any:
    """Loads a config or preprocessor. If the subfolder has none of `files`, the root is used."""
    arguments = {"trust_remote_code": False, **options, **_credentials.get(name, {})}
    if files and "subfolder" in options and not any(hub_file(name, it, options) for it in files):
        del arguments["subfolder"]
    return plugins.locate(f"transformers.{auto_class}").from_pretrained(name, **arguments)


def hub_file(name: str, file: str, options: Mapping[str, Any]) -> Path | None:
    """The local path of one of a model's files, or None if the model has no such file."""
    if Path(name).is_dir():  # so that transformers need not be installed
        path = Path(name, options.get("subfolder", ""), file)
        return path if path.is_file() else None
    cached_file = plugins.locate("transformers.utils.cached_file")
    with suppress(OSError):
        if found := cached_file(name, file, **{**options, **_credentials.get(name, {})}):
            return Path(found)
    return None


def files_beside(model_file: Path) -> str | None:
    """The folder that holds an exported model's tokenizer or image processor, or None.

    Hugging Face's exporters leave it beside the file, or beside the file's `onnx` folder.
    """
    folder = model_file.absolute().parent
    for place in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        if any((place / name).is_file() for name in (*TOKENIZER_FILES[:2], *PROCESSOR_FILES)):
            return str(place)
    with suppress(OSError):
        if b'"pretrained_cfg"' in (folder / "config.json").read_bytes():
            return f"local-dir:{folder}"
    return None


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
    """Adds a hint to install timm, without which a timm name fails as a module or hub name."""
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
                "++model.factory.trust_remote_code=true, or load it in your own factory."
            ) from error
        is_remote = isinstance(error, OSError) and not with_home(name).is_dir()
        checks = "Check the name, the connection and, for a gated model, HF_TOKEN."
        cause = describe(error)
        # HTTP libraries quote a header that they refuse, which would reveal the token.
        secrets = [str(value).strip() for value in _credentials.get(name, {}).values()]
        for word in (word for secret in secrets for word in secret.split()):
            cause = cause.replace(word, "***")
        parts = (f"cannot load {what} '{name}'.", checks * is_remote, remedy, cause)
        raise InputError(" ".join(filter(None, parts))) from None if secrets else error
