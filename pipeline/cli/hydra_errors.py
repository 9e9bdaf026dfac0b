"""Rewords Hydra's errors for users, and refuses Hydra settings that have no effect here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from pipeline.cli.launchers import EXTRAS
from pipeline.core import configs, extras
from pipeline.core.configs import limits
from pipeline.core.configs.groups import FILE_GROUPS
from pipeline.core.errors import did_you_mean
from pipeline.core.redaction import leaves
from pipeline.dag.settings import Settings

GROUPS = ("experiment", "model", "data", "recipe", "runtime", "device", "target")
_FOLDERS = "a report goes to OUTPUT_ROOT/NAME/vNNNN. Set output_root and name."
# For each setting: the harmless values, such as Hydra's default, and what happens instead.
_WITHOUT_EFFECT: dict[tuple[str, ...], tuple[tuple[Any, ...], str]] = {
    ("run", "dir"): (("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",), _FOLDERS),
    ("sweep", "dir"): (("multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",), _FOLDERS),
    ("sweep", "subdir"): (("${hydra.job.num}",), _FOLDERS),
    ("output_subdir",): ((".hydra", None), _FOLDERS),
    ("job", "chdir"): ((None, False), f"a run stays in the current directory, and {_FOLDERS}"),
}
_READS_A_FOLDER = re.compile(r"\$\{\s*hydra[:.](runtime\.output_dir|run\.dir|sweep\.(?:sub)?dir)")


def settings_without_effect(written: dict[str, Any], sweep: bool) -> Iterator[str]:
    """Yields a message for each such setting. `written` is the unresolved config, with `hydra`."""
    own = dict(leaves(written["hydra"]))
    for place, (harmless, instead) in _WITHOUT_EFFECT.items():
        if own.get(place) not in harmless:
            yield f"hydra.{'.'.join(place)}: has no effect, since {instead}"
    if "MULTIRUN" in str(own.get(("mode",))) and not sweep:
        yield "hydra.mode: has no effect. Add -m for a sweep."
    for place, value in leaves({key: it for key, it in written.items() if key != "hydra"}):
        if found := _READS_A_FOLDER.search(str(value)):
            key = ".".join(map(str, place))
            yield f"{key}: Hydra's {found[1]} is not where reports go. Write ${{output_root}}."


def unknown_key(key: str, config: DictConfig) -> str:
    if key == "models":
        return "models: this experiment takes no list of models. Use +experiment=compare."
    if key in ("model.path", "data.path"):
        return f"{key}: is only read for your own files. Add {key.partition('.')[0]}=custom."
    if key == "model.name":
        return f"{key}: to say where the model comes from, add model=timm or model=huggingface."
    node: Any = config
    parts = key.split(".")
    while len(parts) > 1 and isinstance(node.get(parts[0]), DictConfig):
        node = node[parts.pop(0)]
    if node is config.get("stages") and config.get("models"):
        return f"{key}: the stages of `models` are made later. To set an option, write ++{key}=..."
    known = Settings.model_fields if node is config else map(str, node)
    hint = did_you_mean(parts[0], known)
    adding = (
        ""
        if node is config
        else f" To set an option that the config does not list, write ++{key}=..."
    )
    return f"{key}: no key '{parts[0]}' in the config. {hint}{adding}"


def reworded(error: BaseException, folders: Sequence[Path]) -> str:
    if isinstance(error, MissingConfigException):
        return _missing(error, folders)
    if isinstance(error, RecursionError) or "RecursionError" in str(error):
        return f"an override, a reference or a `defaults` list {limits.TOO_DEEP}"
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return f"cannot read the argument '{error.override:.200}'. {_syntax(error.override)}"
    if text.startswith("Could not override 'experiment'"):
        return "an experiment is added with a plus: +experiment=NAME"
    if text.startswith("Ambiguous value"):
        return f"{text.splitlines()[0]}. Add -m to sweep over the values, or write a list as [a,b]."
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        return f"{error.full_key}: {text.splitlines()[0]}"
    cause = str(error.__cause__ or "").strip()
    detail = f" ({cause.splitlines()[0]})" if cause and cause not in text else ""
    lines = [line.strip() for line in text.splitlines() if line.strip() and "hydra.cc" not in line]
    return f"{' '.join(lines[:4])}{detail}"


def _syntax(argument: str) -> str:
    """Says how to write an argument that Hydra could not parse."""
    _, equals, value = argument.partition("=")
    if not equals or value.count("[") > value.count("]"):  # the shell may have split it at a space
        return (
            "Each argument is KEY=VALUE, as in +experiment=quantize. If it has a space, put it in "
            "quotes: 'data.path=my photos'. See --help."
        )
    example = "key=['é (1).onnx',b.onnx]" if value.startswith("[") else "key='a, b'"
    return f'Put a value with special characters in inner quotes: "{example}".'


def _missing(error: MissingConfigException, folders: Sequence[Path]) -> str:
    group, _, name = str(error.missing_cfg_file).partition("/")
    if group == "hydra" and name.startswith("launcher/"):
        return _missing_launcher(name.removeprefix("launcher/"), error.options or [])
    if group not in GROUPS:
        return str(error).strip().splitlines()[0]
    if Path(name).is_file() or (group == "data" and Path(name).is_dir()):
        if group in ("model", "data") and not name.lower().endswith((".yaml", ".yml")):
            return f"no {group} '{name}'. For a path, write {group}=custom {group}.path={name}"
        return (
            f"{group}= takes a name, not a path. Put {name} into DIR/{group}/, and write "
            f"--config-dir DIR {'+' * (group == 'experiment')}{group}={Path(name).stem}"
        )
    if group in FILE_GROUPS and name.lower().endswith((".yaml", ".yml")):
        return f"{group}: no such file: {name}"
    hint = did_you_mean(name, configs.group_options(group, folders))
    if group == "model":
        hint += f" For a hub's model, write model=timm or model=huggingface, and model.name={name}"
    return f"no {group} '{name}'. {hint}"


def _missing_launcher(name: str, installed: Sequence[str]) -> str:
    if name in EXTRAS:
        return extras.missing(EXTRAS[name], f"the launcher {name}")
    return f"no launcher '{name}'. {did_you_mean(name, {*installed, *EXTRAS})}"
