"""The package `pipeline`, under the name of the project."""

import pipeline
from pipeline import __all__ as __all__

__getattr__, __dir__ = pipeline.__getattribute__, pipeline.__dir__
