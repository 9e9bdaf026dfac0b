"""Composes configs with Hydra."""

from __future__ import annotations

import copy
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline import configs
from pipeline.cli.config_source import reading_configs
from pipeline.cli.hydra_errors import GROUPS, reworded, unknown_key
from pipeline.configs import limits
from pipeline.configs.groups import without_suffix
from pipeline.dag.check import ConfigError, Experiment, check
from pipeline.dag.model_list import model_stages, require_models
from pipeline.errors import InputError

HYDRA_VERSION = "1.3"


@dataclass(frozen=True)
class Sources:
    """Where configs are looked for."""

    root: Path = configs.BUILT_IN
    name: str = "config"
    user_folders: tuple[Path, ...] = ()

    @property
    def own_folders(self) -> tuple[Path, ...]:
        """All that are the user's. Their entries take the place of built-in ones."""
        return tuple(f for f in (self.root, *self.user_folders) if f != configs.BUILT_IN)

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


def composed_yaml(sources: Sources, overrides: Sequence[str], resolve: bool) -> str:
    """One job's config, unchecked."""
    with _hydra(sources):
        config, unknown_keys = _compose(sources, list(overrides))
        if unknown_keys:
            raise ConfigError(unknown_keys)
        return OmegaConf.to_yaml(_values(config, overrides, resolve))


def experiment_of(config: DictConfig, overrides: Sequence[str], sources: Sources) -> Experiment:
    """Check a composed config. An experiment that gives no `name` goes by its file's."""
    if "models" in config and not config.models:
        require_models([])
    values = _values(config, overrides, resolve=True)
    values.pop("models", None)  # its entries are stages by now
    if values.get("name") is None:
        values["name"] = without_suffix(Path(_choice("experiment", overrides) or sources.name).name)
    return check(values, sources.own_folders)


def _values(config: DictConfig, overrides: Sequence[str], resolve: bool) -> dict[str, Any]:
    """Plain values, with a stage for each entry of `models`. `${models}` reads their ids."""
    limits.require_bounded(OmegaConf.to_container(config))
    made = _model_stages(config, overrides)
    if made:
        config = copy.deepcopy(config)
        config.models = list(made)
    plain: Any = _plain(config) if resolve else OmegaConf.to_container(config)
    values = {str(key): value for key, value in plain.items()}
    return values | {"stages": configs.merged(made, values["stages"])} if made else values


def _model_stages(config: DictConfig, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    written, group_entry = config.get("stages"), config.get("model")
    if not config.get("models") or not isinstance(written, DictConfig):
        return {}
    # A stage without a kind is only an override, such as ++stages.ID.OPTION= of one made here.
    whole = [str(key) for key, it in written.items() if isinstance(it, DictConfig) and "kind" in it]
    entry = _plain(group_entry) if isinstance(group_entry, DictConfig) else {}
    return model_stages(_plain(config.models), whole, entry, _choice("model", overrides))


def _plain(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _choice(group: str, overrides: Sequence[str]) -> str | None:
    pairs = (item.lstrip("+").partition("=") for item in reversed(overrides))
    return next((value.strip("'\"") for key, _, value in pairs if key == group), None)


@contextmanager
def _hydra(sources: Sources) -> Iterator[None]:
    with reading_configs(sources.own_folders) as replacing:
        try:
            with hydra.initialize_config_dir(str(sources.root), version_base=HYDRA_VERSION):
                yield
        except InputError:
            raise
        except (
            HydraException,
            OmegaConfBaseException,
            OSError,
            ValueError,
            RecursionError,
        ) as error:
            raise InputError(reworded(error, sources.own_folders)) from None
        finally:
            for file in sorted(replacing):
                print(f"note: {file} takes the place of the built-in file.", file=sys.stderr)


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
            if key is None or key[1] in problems or key[1] in GROUPS:
                raise
            problems[key[1]] = ""
        else:
            return config, [unknown_key(key, config) for key in problems]
