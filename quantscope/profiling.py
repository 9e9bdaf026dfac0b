"""The public names of `pipeline.profiling`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.profiling import *  # noqa: F403
else:
    from pipeline.profiling import __all__, __dir__, __getattr__  # noqa: F401
