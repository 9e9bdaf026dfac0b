"""The options of the checks of structure."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.analysis.options import AnalysisOptions
from pipeline.core.configs.fields import UserCode


class CheckSharedOptions(AnalysisOptions):
    """Finds modules that are called more than once, or never.

    The table `calls` has the most calls that any batch makes to each leaf module. Export drops
    unused modules, so they can be seen only in an eager model.
    """

    reads_layers: ClassVar = True

    is_leaf: UserCode | None = Field(
        None,
        description="Your own `(module) -> bool`, in place of the rule that a leaf has no children",
    )


class CheckFusedOptions(AnalysisOptions):
    """Lists which layers can be fused, which are fused already, and what blocks the rest.

    The table `patterns` has each conv or linear layer with the BatchNorm, add and ReLU that follow
    it. The table `verification` says whether a fused copy gives the same outputs, to 60 dB.
    """

    reads_layers: ClassVar = True

    verify: bool = Field(
        True, description="Fuse a copy of each float model, and compare the outputs on all the data"
    )
