"""The options of `deploy_device`."""

from __future__ import annotations

import os
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveInt

from pipeline.analysis.options import AnalysisOptions
from pipeline.analysis.placement.target import Target, load_target


def _read(target: Any) -> Any:
    return load_target(target) if isinstance(target, str | os.PathLike) else target


class DeployDeviceOptions(AnalysisOptions):
    """An estimate of which layers an accelerator takes.

    See [Runtimes and chips](runtimes.md#will-it-run-on-my-chip). An operator within the published
    limits can still land on the CPU.

    - A torch model is exported to ONNX first, and shapes are those of the first batch. For a BPU, a
      float model is judged as if the compiler quantized all of it. For QNN, NNAPI and Core ML, the
      graph is judged after onnxruntime's basic optimisations, as those providers receive it.
    - Table `placement` has a row for each layer, `partitions` for each partition, `coverage` for
      each model and `boundaries` for each tensor that enters or leaves a partition. Each step in
      `replacements` builds on those before it.
    - A layer's `cause` is `limit` (it breaks a rule), `cpu_operator`, `not_requested` (it needs
      `opt_in`), `not_integrated`, `unlisted`, `beyond_opset`, `dynamic_shape`, `float_layer` (it is
      float in a quantized model) or `quantization_form`. Its `reason` says the same in words.
    - A dynamic batch axis is fixed at `batch_size`. For a BPU, other dynamic input axes are fixed
      at the data's lengths. On QNN and NNAPI, an operator that reads such an axis goes to the CPU,
      while Core ML accepts most. `target.fixes_input_shapes=true` shows the result with all axes
      fixed. An operator whose shape depends on the data's values always runs on the CPU.
    - For an ExecuTorch program with no target, the partitions are read from the file, and
      `estimate` is false. `accelerator` then means XNNPACK, and `cpu` the slower portable kernels.
    """

    group_options: ClassVar = ("target",)

    target: Annotated[Target, BeforeValidator(_read)] = Field(
        default="example",
        validate_default=True,
        description="The accelerator's [rule file](#target-rule-file)",
    )
    batch_size: PositiveInt = Field(
        1, description="The batch size to judge the model at, unless its file fixes one"
    )
    opt_in: list[str] = Field(
        default_factory=list,
        description="The operator types or layer globs that you ask the compiler to move to the "
        "accelerator, such as `[Softmax]`",
    )
    require_graph: bool = Field(
        True,
        description="Whether it is an error if a model cannot be exported to ONNX. If false, the "
        "model gets the note `not_placed`",
    )
