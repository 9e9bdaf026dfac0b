"""Composes configs with Hydra."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipeline.cli import example_data, variables
from pipeline.cli.config_source import Sources, reading_configs
from pipeline.cli.hydra_errors import GROUPS, reworded, settings_without_effect, unknown_key
from pipeline.core import configs, redaction
from pipeline.core.configs import limits
from pipeline.core.configs.groups import find_file, without_suffix
from pipeline.core.errors import InputError
from pipeline.dag.check import ConfigError, Experiment, References, check
from pipeline.dag.model_list import model_stages, require_models

HYDRA_VERSION = "1.3"

_NEEDS_QUOTES = re.compile(r"[^\x00-\x7f]|[()=~&!#;'\[\]]")
_WORD_IN_CONTAINER = r"""'[^']*'|"[^"]*"|[^\[\]{},:'"]+"""


def compose_experiments(
    sources: Sources, overrides: Sequence[str], sweep: bool
) -> list[Experiment]:
    """Composes and checks every job's experiment. An error in any job refuses them all."""
    experiments: list[Experiment] = []
    problems: list[str] = []
    with hydra_session(sources):
        for_task, for_hydra = split_overrides(overrides)
        jobs = sweep_jobs(sources, for_task, for_hydra) if sweep else [for_task]
        for number, job in enumerate(jobs):
            config, unknown_keys = composed(sources, [*job, *for_hydra])
            problems += [*unknown_keys, *settings_without_effect(_written(config), sweep)]
            if sweep:
                config.hydra.job.num, config.hydra.job.id = number, str(number)
            try:
                with hydra_known(config):
                    values, references = config_values(_without_hydra(config), job, sources)
                experiments.append(check(values, sources.own_folders, references))
                model = example_data.own_model_on_group_digits(experiments[-1])
                is_told = unknown_keys and chosen("data.path", job)  # to add data=custom
                if model and not is_told and not _has_chosen_data(sources, job):
                    problems.append(example_data.refusal(model))
            except ConfigError as error:
                problems += error.problems
    if problems:
        raise ConfigError(problems)
    return experiments


def composed_yaml(sources: Sources, overrides: Sequence[str], resolve: bool) -> str:
    """One job's config, unchecked."""
    with hydra_session(sources):
        config, unknown_keys = composed(sources, list(overrides))
        if unknown_keys:
            raise ConfigError(unknown_keys)
        with hydra_known(config):
            values, _ = _values(_without_hydra(config), overrides, resolve)
        return OmegaConf.to_yaml(redaction.masked_settings(values))


def config_values(
    config: DictConfig, overrides: Sequence[str], sources: Sources
) -> tuple[dict[str, Any], References]:
    """The values that `check` takes. An experiment with no `name` is named after its file."""
    if "models" in config and not config.models:
        require_models([])
    values, references = _values(config, overrides, resolve=True)
    values.pop("models", None)  # its entries are stages by now
    if values.get("name") is None:
        values["name"] = without_suffix(Path(chosen("experiment", overrides) or sources.name).name)
    return values, references


@contextmanager
def hydra_known(config: DictConfig) -> Iterator[None]:
    """Lets `${hydra:runtime.cwd}` and the like resolve."""
    earlier = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = earlier


def _has_chosen_data(sources: Sources, overrides: Sequence[str]) -> bool:
    """False if only the built-in root config's list of defaults brings the digits in."""
    loader: Any = GlobalHydra.instance().config_loader()
    defaults = loader.compute_defaults_list(sources.name, list(overrides), RunMode.RUN)
    parents = [entry.parent for entry in defaults.defaults if entry.config_path == "data/digits"]
    own_root = [sources.root] * (sources.root != configs.BUILT_IN)
    is_built_in = parents == ["config"] and not find_file("config", own_root)
    if not is_built_in or "data" in defaults.overrides.override_choices:
        return True
    config, _ = composed(sources, [*overrides, "data=custom"])  # keeps digits that are named
    return example_data.DIGITS in str(_written(config)["data"])


def _without_hydra(config: DictConfig) -> DictConfig:
    with open_dict(config):
        del config["hydra"]
    return config


def _written(config: DictConfig) -> Any:
    return OmegaConf.to_container(config)


def _values(
    config: DictConfig, overrides: Sequence[str], resolve: bool
) -> tuple[dict[str, Any], References]:
    """Plain values, with a stage for each entry of `models`. `${models}` reads their ids."""
    written = _written(config)
    limits.require_bounded(written)
    variables.remember_secrets(written)
    made = _model_stages(config, overrides)
    if made:
        entries = written["models"] if isinstance(written["models"], list) else made.values()
        as_written = {
            key: _as_written(made[key], it) for key, it in zip(made, entries, strict=True)
        }
        config = copy.deepcopy(config)
        config.models = list(made)
        written = _written(config)
        written["stages"] = configs.merged(as_written, written["stages"])
    values = {str(key): value for key, value in (_plain(config) if resolve else written).items()}
    if made and resolve:
        values["stages"] = configs.merged(made, values["stages"])
    redaction.remember_settings(values)
    return values, variables.references(written, values)


def _as_written(stage: dict[str, Any], entry: Any) -> dict[str, Any]:
    """The stage that was made of an entry of `models`, with the entry's own interpolations."""
    own = entry if isinstance(entry, dict) else {"path": entry} if len(stage) == 2 else {}
    return {key: own.get(key, value) for key, value in stage.items()}


def _model_stages(config: DictConfig, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    written, group_entry = config.get("stages"), config.get("model")
    if not config.get("models") or not isinstance(written, DictConfig):
        return {}
    # A stage without a kind is only an override, such as ++stages.ID.OPTION= of one made here.
    whole = [str(key) for key, it in written.items() if isinstance(it, DictConfig) and "kind" in it]
    entry = _plain(group_entry) if isinstance(group_entry, DictConfig) else {}
    return model_stages(_plain(config.models), whole, entry, chosen("model", overrides))


def _plain(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def chosen(group: str, overrides: Sequence[str]) -> str | None:
    pairs = (item.lstrip("+").partition("=") for item in reversed(overrides))
    return next((value.strip("'\"") for key, _, value in pairs if key == group), None)


@contextmanager
def hydra_session(sources: Sources, quiet: bool = False) -> Iterator[None]:
    """Sets Hydra up to read these sources, and rewords its errors."""
    with reading_configs(sources) as replacing:
        try:
            with hydra.initialize_config_dir(str(configs.BUILT_IN), "quantscope", HYDRA_VERSION):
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
            for file in [] if quiet else sorted(replacing):
                print(f"note: {file} takes the place of the built-in file.", file=sys.stderr)


def with_quotes(override: str) -> str:
    """Adds quotes if an override cannot be parsed without them, as for `données (1).npz`."""

    def quoted(match: re.Match[str]) -> str:
        word = match[0].strip()
        is_bare = _NEEDS_QUOTES.search(word) and not word.startswith(("'", '"'))
        return QuotedString(word, Quote.single).with_quotes() if is_bare else match[0]

    key, _, value = override.partition("=")
    words = _WORD_IN_CONTAINER if value.startswith(("[", "{")) else "[^,]+"
    attempts = override, f"{key}={re.sub(words, quoted, value)}"
    with suppress(HydraException, RecursionError):  # composing will report this error
        for attempt in attempts if _NEEDS_QUOTES.search(value) else ():
            with suppress(OverrideParseException):
                OverridesParser.create().parse_overrides([attempt])
                return attempt
    return override


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the overrides into those for the jobs and those for Hydra itself."""
    for_task, for_hydra = [], []
    for text, item in zip(overrides, _parsed(overrides), strict=True):
        if not item.is_hydra_override():
            for_task.append(text)
        elif item.is_sweep_override():
            raise InputError(f"{text}: Hydra's own settings cannot be swept. Give one value.")
        else:
            for_hydra.append(text)
    return for_task, for_hydra


def sweep_jobs(sources: Sources, for_task: list[str], for_hydra: list[str]) -> list[list[str]]:
    """Each job's overrides, as Hydra's sweeper builds them, with `hydra.sweeper.params` first."""
    config, _ = composed(sources, [*_combinations(for_task)[0], *for_hydra])
    written = config.hydra.sweeper.get("params") or {}
    return _combinations([*(f"{key}={value}" for key, value in written.items()), *for_task])


def _combinations(overrides: list[str]) -> list[list[str]]:
    (jobs,) = BasicSweeper.split_arguments(_parsed(overrides), max_batch_size=None)
    if not jobs:
        raise InputError("the sweep has no jobs: one of its ranges or globs is empty.")
    return jobs


def _parsed(overrides: Sequence[str]) -> list[Override]:
    parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
    return parser.parse_overrides(list(overrides))


def composed(sources: Sources, overrides: list[str]) -> tuple[DictConfig, list[str]]:
    """The config with Hydra's part, and a problem for each override whose key is not in it.

    Hydra stops at the first such key. Leaving it out and going on finds the other errors too.
    """
    problems: dict[str, str] = {}
    while True:
        kept = [item for item in overrides if item.partition("=")[0] not in problems]
        try:
            config = hydra.compose(sources.name, kept, return_hydra_config=True)
        except HydraException as error:
            key = re.match(r"Could not override '([^']+)'", str(error))
            if key is None or key[1] in problems or key[1] in GROUPS:
                raise
            problems[key[1]] = ""
        else:
            redaction.remember_settings(_written(config.hydra.job.env_set))
            redaction.remember_settings(_written(config.hydra.launcher))
            return config, [unknown_key(key, config) for key in problems]
