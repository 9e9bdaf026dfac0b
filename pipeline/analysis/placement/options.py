"""The options of `deploy_device`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import (
    Field,
    PositiveInt,
)

from pipeline.analysis.options import (
    AnalysisOptions,
)
from pipeline.analysis.placement.target import Target


class DeployDeviceOptions(AnalysisOptions):
    """An estimate of which layers an accelerator takes."""

    group_options: ClassVar = ("target",)

    target: Target = Field(description="The accelerator's [rules](targets.md#your-own-target)")
    batch_size: PositiveInt = Field(
        1, description="The length of an open batch axis. A file's fixed one stays"
    )
    opt_in: list[str] = Field(
        default_factory=list,
        description="Operator types or layer globs that the compiler is asked to move, such as "
        "`[Softmax]`",
    )
    require_graph: bool = Field(
        True,
        description="Whether a model that gives no ONNX graph is an error. Otherwise it gets "
        "the note `not_placed`",
    )
