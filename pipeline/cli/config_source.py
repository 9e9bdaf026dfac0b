"""Where configs are looked for, and a Hydra plugin that reads them as the rest of the program does.

Hydra's own source silently drops a package line that is not the first, prefers a built-in file to
the user's, and sets no limits.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig

from pipeline.core.configs import BUILT_IN, files, groups, limits
from pipeline.core.errors import InputError

_SCHEME = "quantscope"


@dataclass(frozen=True)
class Sources:
    root: Path = BUILT_IN
    name: str = "config"
    user_folders: tuple[Path, ...] = ()

    @property
    def own_folders(self) -> tuple[Path, ...]:
        """The user's config folders. Their entries replace built-in ones of the same name."""
        return tuple(f for f in (self.root, *self.user_folders) if f != BUILT_IN)


_sources: Sources | None = None
_replacing: set[Path] = set()


@contextmanager
def reading_configs(sources: Sources) -> Iterator[set[Path]]:
    """Start Hydra inside this context. It yields the user's files that replaced built-in ones."""
    global _sources
    Plugins.instance().register(_Folders)
    Plugins.instance().register(_SearchPath)
    _sources = sources
    _replacing.clear()
    try:
        yield _replacing
    finally:
        _sources = None


class _SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if _sources is not None:  # a launcher's worker gets the folders with this path
            folders = json.dumps([str(_sources.root), *map(str, _sources.own_folders)])
            search_path.prepend(_SCHEME, f"{_SCHEME}://{folders}", SearchPathQuery("main"))


class _Folders(ConfigSource):
    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._root, *self._own = map(Path, json.loads(self.path))

    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in (*self._own, BUILT_IN))

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._find(config_path)
        assert file is not None
        if "/" in config_path and groups.find_file(config_path, [BUILT_IN]) not in (None, file):
            _replacing.add(file)
        config, package = _read(file, config_path)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        inside = (path for it in (*self._own, BUILT_IN) for path in (it / config_path).glob("*"))
        found = {
            ObjectType.GROUP: {path.name for path in inside if path.is_dir()},
            ObjectType.CONFIG: groups.group_options(config_path, self._own),
        }
        return sorted({n for kind in found if results_filter in (None, kind) for n in found[kind]})

    def _find(self, config_path: str) -> Path | None:
        """Finds a config file. A user's `config.yaml` is the root only if they chose it as that."""
        first = self._own if "/" in config_path else [self._root]
        return groups.find_file(config_path, [*first, BUILT_IN, *self._own])


def _read(file: Path, config_path: str) -> tuple[DictConfig, str | None]:
    text = files.read_text(file)
    config, package = files.parse_config(text, file), files.package_of(text)
    stages = config._get_node("stages")
    if isinstance(stages, DictConfig):
        limits.require_few_stages(stages)
    group, *rest = PurePosixPath(config_path).parts
    # Deeper down, a file without stages may be a part that an experiment places itself.
    if group == "experiment" and (len(rest) == 1 or stages is not None):
        if stages is not None and package not in (None, "_global_"):
            raise InputError(f"{file}: the package should be `_global_`, not `{package}`")
        package = package or "_global_"
    return config, package
