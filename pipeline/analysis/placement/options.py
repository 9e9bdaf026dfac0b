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
    """An estimate of which layers an accelerator takes."""

    group_options: ClassVar = ("target",)

    target: Annotated[Target, BeforeValidator(_read)] = Field(
        default="example",
        validate_default=True,
        description="The accelerator's [rules](targets.md#your-own-target)",
    )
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
