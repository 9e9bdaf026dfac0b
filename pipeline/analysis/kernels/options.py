"""The options of `kernels`."""

from __future__ import annotations

from typing import ClassVar

from pipeline.analysis.options import (
    AnalysisOptions,
    Device,
)
from pipeline.analysis.speed.options import Provider, ProviderOptions, SessionOptions


class KernelsOptions(AnalysisOptions):
    """Which layers onnxruntime runs on integer kernels, why the rest do not, and which saturate."""

    promised_tables: ClassVar = ("kernels", "saturation", "nodes")
    from_context: ClassVar = ("device",)

    device: Device = None
    provider: Provider = None
    provider_options: ProviderOptions = None
    session_options: SessionOptions = None
