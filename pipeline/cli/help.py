"""The text of `--help`. Each experiment's line is the first comment in its file."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import Template

from pipeline.cli.hydra_errors import GROUPS
from pipeline.core.configs import BUILT_IN, files
from pipeline.core.configs.groups import find_file, group_options
from pipeline.core.errors import InputError
from pipeline.report.formats import printable

_FIRST_COMMENT = re.compile(r"^#+ *(?!@package)([^\s#].*)", re.MULTILINE)


def help_text(folders: Sequence[Path]) -> str:
    names = group_options("experiment", folders)
    width = max(map(len, names))
    lines = (printable(f"  {it:<{width}} {_purpose(it, folders)}").rstrip() for it in names)
    options = (f"{it}: {', '.join(group_options(it, folders))}" for it in GROUPS[1:])
    groups = map(textwrap.TextWrapper(80, "  ", "    ").fill, options)
    text = Template(files.read_yaml(BUILT_IN / "config.yaml")["hydra"]["help"]["template"])
    return text.substitute(EXPERIMENTS="\n".join(lines), APP_CONFIG_GROUPS="\n".join(groups))


def _purpose(name: str, folders: Sequence[Path]) -> str:
    with suppress(InputError):  # a broken file is refused when it is run
        file = find_file(f"experiment/{name}", [*folders, BUILT_IN])
        if file and (found := _FIRST_COMMENT.search(files.read_text(file))):
            return found[1]
    return ""
