"""What `quantize` and `tune` return."""

from pydantic import PrivateAttr

from pipeline.core.results import Result
from pipeline.models.base import Model


class WithModel(Result):
    """A result that also holds the quantized model, as `.model`. Its summary has the recipe."""

    _model: Model = PrivateAttr()

    @property
    def model(self) -> Model:
        return self._model
