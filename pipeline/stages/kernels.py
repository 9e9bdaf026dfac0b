"""The stage that reads which kernels onnxruntime runs."""

from __future__ import annotations

from typing import ClassVar

from pipeline.stages import shared_options as shared
from pipeline.stages.analyses import Analysis


class Kernels(Analysis):
    """Which layers onnxruntime runs on integer kernels, why the rest do not, and which saturate."""

    promised_tables: ClassVar = ("kernels", "saturation", "nodes")
    from_context: ClassVar = ("device",)

    device: shared.Device = None
    provider: shared.Provider = None
    provider_options: shared.ProviderOptions = None
    session_options: shared.SessionOptions = None
