"""What `quantize` and `tune` return."""

from pydantic import PrivateAttr

from pipeline.core.results import Result
from pipeline.models.onnx.model import OnnxModel


class WithModel(Result):
    """A result that also holds the model. The recipe is in its summary."""

    _model: OnnxModel = PrivateAttr()

    @property
    def model(self) -> OnnxModel:
        return self._model
