"""The public names of `pipeline.runtimes`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.runtimes import *  # noqa: F403
else:
    from pipeline.runtimes import __all__, __dir__, __getattr__  # noqa: F401
