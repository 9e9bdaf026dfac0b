"""Puts a refusal into the JUnit file, which would otherwise keep the last run's passes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.cli.compose import chosen, composed, hydra_known, hydra_session
from pipeline.cli.config_source import Sources
from pipeline.core.configs.groups import find_file
from pipeline.core.errors import InputError
from pipeline.report.views import junit

_OVERRIDE = re.compile(r"""\+{0,2}junit=(['"]?)([^$,]+?)\1""")
_LINE = re.compile(rb"""(?m)^junit: *(['"]?)([^$#\r\n]+?)\1 *(?:#.*)?\r?$""")


def note_refusal(reason: str, sources: Sources | None, arguments: Sequence[str]) -> None:
    """`arguments` are the overrides, or the whole command line if it could not be parsed."""
    named = [found[2] for item in arguments if (found := _OVERRIDE.fullmatch(item))]
    with suppress(InputError, OSError):
        file = named[-1] if named else sources and _configured(sources, arguments)
        if isinstance(file, str) and file != "null":
            junit.write_refusal(reason, Path(file))


def _configured(sources: Sources, overrides: Sequence[str]) -> object:
    """Finds `junit` in as much of the config as can be composed, or else in the files' text."""
    keys = "experiment", "junit", "name", "output_root"
    fewer = [item for item in overrides if item.lstrip("+").partition("=")[0] in keys]
    for attempt in (overrides, fewer):
        with suppress(InputError), hydra_session(sources, quiet=True):
            config, _ = composed(sources, list(attempt))
            with hydra_known(config):
                return config.get("junit")
    for name in (f"experiment/{chosen('experiment', overrides)}", sources.name):
        file = find_file(name, sources.own_folders)
        if file and (found := _LINE.search(file.read_bytes())):
            return found[2].decode(errors="surrogateescape")
    return None
