"""The options of `kernels`."""

from __future__ import annotations

from typing import ClassVar

from pipeline.analysis.speed.options import RuntimeOptions


class KernelsOptions(RuntimeOptions):
    """Which layers the runtime gives integer kernels, why the rest get none, and which saturate."""

    promised_tables: ClassVar = ("kernels", "saturation", "nodes")
