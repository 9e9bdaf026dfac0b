"""Finds the browsers that the page's tests and its benchmark drive."""

from __future__ import annotations

import os
import shutil

# The headless shell has no window system, and so takes a fraction of the CPU time.
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "chrome")


def find_chromium() -> str | None:
    """`CHROMIUM` names one that is not on the PATH, as on macOS."""
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


def find_firefox() -> str | None:
    """`FIREFOX` names one that is not on the PATH."""
    return os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
