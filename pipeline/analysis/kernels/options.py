"""The options of `kernels`."""

from __future__ import annotations

from typing import ClassVar

from pydantic import Field

from pipeline.analysis.speed.options import RuntimeOptions


class KernelsOptions(RuntimeOptions):
    """Which layers the runtime gives integer kernels, why the rest get none, and which err."""

    promised_tables: ClassVar = ("kernels", "saturation", "nodes", "simulation")

    by_layer: bool | None = Field(
        None,
        description="Hold each layer [against the simulation](kernels.md#against-the-simulation). "
        "Null: where that is cheap, or where the outputs give cause",
    )
