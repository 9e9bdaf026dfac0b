"""quantscope: how small and fast a model can get, and where quantizing it loses accuracy.

The code is in the package `pipeline`, and this package gives the same names.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

_found = getattr(find_spec("pipeline"), "origin", None)
if _found and Path(_found).resolve().parents[1] != Path(__file__).resolve().parents[1]:
    raise ImportError(
        f"quantscope's code is in a package named `pipeline`, and {_found} hides it. Rename that "
        "module, or start Python in another directory."
    )

from quantscope import profiling as profiling  # noqa: E402
from quantscope import runtimes as runtimes  # noqa: E402

if TYPE_CHECKING:
    from pipeline import *  # noqa: F403
else:
    import pipeline

    __all__ = pipeline.__all__

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'quantscope' has no attribute '{name}'", name=name)
        return getattr(pipeline, name)

    def __dir__() -> list[str]:
        return sorted([*__all__, "profiling", "runtimes"])
