"""Lets the user's modules be imported from the current directory."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pipeline


def add_current_directory() -> None:
    """`python -m` puts it first, and a console script not at all."""
    here = str(Path.cwd())
    if "" in sys.path or here in sys.path:
        return
    namesake = _namesake_in(here)
    if namesake is None:
        sys.path.insert(0, here)
        return
    # Our subprocesses take over this path, and must find this package before the user's.
    sys.path.append(here)
    os.environ["PYTHONSAFEPATH"] = "1"  # submitit starts its own with `python -m`
    print(
        f"note: {namesake} cannot be imported, since quantscope's package has its name.",
        file=sys.stderr,
    )


def _namesake_in(folder: str) -> Path | None:
    spec = PathFinder.find_spec(pipeline.__name__, [folder])
    if spec is None or spec.origin is None:  # a plain folder gives way to any real package
        return None
    return None if Path(spec.origin).samefile(pipeline.__file__) else Path(spec.origin)
