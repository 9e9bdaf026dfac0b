"""Composes configs with Hydra, and words its errors for users."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline import configs
from pipeline.dag.check import ConfigError, Experiment, check
from pipeline.dag.settings import Settings
from pipeline.errors import InputError, did_you_mean

HYDRA_VERSION = "1.3"
_GROUPS = ("experiment", "model", "data", "recipe", "device", "target")


@dataclass(frozen=True)
class Sources:
    """Where configs are looked for."""

    root: Path = configs.BUILT_IN
    name: str = "config"
    user_folders: tuple[Path, ...] = ()

    @property
    def search_path(self) -> str:
        """The override that adds the other folders to Hydra's search."""
        folders = (
            folder for folder in (configs.BUILT_IN, *self.user_folders) if folder != self.root
        )
        quoted = (
            QuotedString(f"file://{folder}", Quote.single).with_quotes() for folder in folders
        )
        return f"hydra.searchpath=[{','.join(quoted)}]"


def compose_experiments(
    sources: Sources, overrides: Sequence[str], sweep: bool
) -> list[Experiment]:
    """Every job's experiment, checked. One fault in any of them refuses them all."""
    experiments, problems = [], []
    with _hydra(sources):
        for job in _jobs(overrides) if sweep else [list(overrides)]:
            config, unknown_keys = _compose(sources, job)
            problems += unknown_keys
            try:
                experiments.append(experiment_of(config, job, sources))
            except ConfigError as error:
                problems += error.problems
    if problems:
        raise ConfigError(problems)
    return experiments


def experiment_of(config: DictConfig, overrides: Sequence[str], sources: Sources) -> Experiment:
    """Check a composed config. An experiment that gives no `name` goes by its file's."""
    resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    assert isinstance(resolved, dict)
    values: dict[str, Any] = {str(key): value for key, value in resolved.items()}
    chosen = [item.partition("=")[2] for item in overrides if item.startswith("+experiment=")]
    if values.get("name") is None:
        values["name"] = Path(chosen[-1] if chosen else sources.name).name.removesuffix(".yaml")
    return check(values, sources.user_folders)


@contextmanager
def _hydra(sources: Sources) -> Iterator[None]:
    try:
        with hydra.initialize_config_dir(str(sources.root), version_base=HYDRA_VERSION):
            yield
    except MissingConfigException as error:
        raise InputError(_missing(error, sources)) from None
    except UnicodeDecodeError:
        raise InputError(f"{_undecodable(sources)} is not UTF-8 text. Save it as UTF-8.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(_reworded(error)) from None


def _jobs(overrides: Sequence[str]) -> list[list[str]]:
    parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
    choices = [
        [f"{item.get_key_element()}={value}" for value in item.sweep_string_iterator()]
        if item.is_discrete_sweep()
        else [str(item.input_line)]
        for item in parser.parse_overrides(list(overrides))
    ]
    return [list(job) for job in itertools.product(*choices)]


def _compose(sources: Sources, overrides: list[str]) -> tuple[DictConfig, list[str]]:
    """The config, and a problem for each override whose key is not in it.

    Hydra stops at the first such key. Leaving it out and going on finds the other faults too.
    """
    problems: dict[str, str] = {}
    while True:
        kept = [item for item in overrides if item.partition("=")[0] not in problems]
        try:
            config = hydra.compose(sources.name, [*kept, sources.search_path])
        except HydraException as error:
            key = re.match(r"Could not override '([^']+)'", str(error))
            if key is None or key[1] in problems or key[1] in _GROUPS:
                raise
            problems[key[1]] = ""
        else:
            _refuse_shadowed(sources, kept)
            return config, [_unknown_key(key, config) for key in problems]


def _unknown_key(key: str, config: DictConfig) -> str:
    node: Any = config
    parts = key.split(".")
    while len(parts) > 1 and isinstance(node.get(parts[0]), DictConfig):
        node = node[parts.pop(0)]
    known = Settings.model_fields if node is config else map(str, node)
    hint = did_you_mean(parts[0], known)
    adding = (
        ""
        if node is config
        else f" To set an option that the config does not list, write ++{key}=..."
    )
    return f"{key}: no key '{parts[0]}' in the config. {hint}{adding}"


def _refuse_shadowed(sources: Sources, overrides: list[str]) -> None:
    """Hydra would silently take the built-in file, and not the user's of the same name."""
    for group, _, name in (item.lstrip("+").partition("=") for item in overrides):
        for folder in sources.user_folders if group in _GROUPS else ():
            file = folder / group / f"{name}.yaml"
            if (
                name in configs.group_options(group)
                and file.is_file()
                and folder != configs.BUILT_IN
            ):
                raise InputError(f"{file} has the name of a built-in {group}. Rename it.")


def _missing(error: MissingConfigException, sources: Sources) -> str:
    group, _, name = str(error.missing_cfg_file).rpartition("/")
    if group not in _GROUPS:
        return str(error).strip().splitlines()[0]
    for folder in sources.user_folders:
        if (file := folder / group / f"{name}.yml").is_file():
            return f"Hydra only reads .yaml files. Rename {file} to {name}.yaml."
    hint = did_you_mean(name, configs.group_options(group, sources.user_folders))
    return f"no {group} '{name}'. {hint}"


def _undecodable(sources: Sources) -> str:
    for file in (
        file for folder in (*sources.user_folders, sources.root) for file in folder.rglob("*.yaml")
    ):
        try:
            file.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            return str(file)
    return "a config file"


def _reworded(error: BaseException) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        advice = "Put a value with special characters in inner quotes: \"key='a, b'\"."
        return f"cannot read the override {error.override}. {advice}"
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
