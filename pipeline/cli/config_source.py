"""Makes Hydra read config files as the rest of the program does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig

from pipeline.core.configs import files, groups, limits
from pipeline.core.errors import InputError


@contextmanager
def reading_configs(user_folders: Sequence[Path]) -> Iterator[set[Path]]:
    """Yields the user's files that take the place of built-in ones, as they are read.

    Hydra's own reader silently drops a package line that is not the first, prefers a built-in file
    to the user's, and sets no limits. A source with a scheme of its own cannot serve the root
    config, so this one stands in for `file://`.
    """
    replacing: set[Path] = set()

    # A launcher's worker registers the plugins again, and refuses a class of another name.
    class FileConfigSource(file_config_source.FileConfigSource):
        def is_config(self, config_path: str) -> bool:
            return groups.find_file(config_path, [Path(self.path)]) is not None

        def load_config(self, config_path: str) -> ConfigResult:
            is_in_group = "/" in config_path
            folders = [*user_folders, Path(self.path)] if is_in_group else [Path(self.path)]
            file = groups.find_file(config_path, folders)
            assert file is not None
            if is_in_group and groups.find_file(config_path, [groups.BUILT_IN]) not in (None, file):
                replacing.add(file)
            config, package = _read(file, config_path)
            return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    Plugins.instance()  # registers the source that this one replaces
    types = SourcesRegistry.instance().types
    hydras, types["file"] = types["file"], FileConfigSource
    try:
        yield replacing
    finally:
        # Looked up again, since joblib swaps the registry when it runs a job in this process.
        SourcesRegistry.instance().types["file"] = hydras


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
