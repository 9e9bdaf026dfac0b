"""Starting a Python process of our own, and naming what ended it."""

from __future__ import annotations

import json
import signal
import sys

# The child must find what its parent found: this package, and the user's own modules.
TAKE_PATH = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "


def python_command(code: str, *arguments: str) -> list[str]:
    """The child has this process's import path, and its `arguments` from `sys.argv[2]` on."""
    paths = json.dumps([str(path) for path in sys.path])
    return [sys.executable, "-c", TAKE_PATH + code, paths, *arguments]


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
