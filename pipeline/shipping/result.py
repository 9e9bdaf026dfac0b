"""What `quantize` and `tune` return."""

from pydantic import PrivateAttr

from pipeline.core.results import Result
from pipeline.models.base import Model


class WithModel(Result):
    """A result that also holds the model. The recipe is in its summary."""

    _model: Model = PrivateAttr()

    @property
    def model(self) -> Model:
        return self._model
