"""The runtimes that execute models, with a package for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core.lazy import lazy_names

if TYPE_CHECKING:
    from pipeline.runtimes.base import FileRuntime

__all__ = ["FileRuntime"]

__getattr__, __dir__ = lazy_names(__name__, {"FileRuntime": "base"})
