"""The options of the checks of structure."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.analysis.options import AnalysisOptions
from pipeline.core.configs.fields import UserCode


class CheckSharedOptions(AnalysisOptions):
    """Modules that are called more than once, or never."""

    reads_layers: ClassVar = True

    is_leaf: UserCode | None = Field(
        None,
        description="Your own `(module) -> bool`, in place of the rule that a leaf has no children",
    )


class CheckFusedOptions(AnalysisOptions):
    """What can be fused, what is fused already, and what blocks the rest."""

    reads_layers: ClassVar = True

    verify: bool = Field(
        True, description="Fuse a copy of each float model, and compare the outputs on all the data"
    )
