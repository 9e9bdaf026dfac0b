"""quantscope: where a quantized model loses accuracy, where it runs, and whether it is faster.

The names in `__all__` are the public interface. They load on first use, so importing this
package does not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline import telemetry
from pipeline.lazy import lazy_names

if TYPE_CHECKING:
    from pipeline.analysis.evaluation import evaluate
    from pipeline.analysis.fused import check_fused
    from pipeline.analysis.kernels.analysis import kernels
    from pipeline.analysis.memory import memory
    from pipeline.analysis.module_profile import profile_module
    from pipeline.analysis.op_profile import profile_ops
    from pipeline.analysis.placement.deploy import deploy_device
    from pipeline.analysis.quantizer_check import check_quantizers
    from pipeline.analysis.sensitivity.analysis import sensitivity
    from pipeline.analysis.shared import check_shared
    from pipeline.analysis.similarity import featuremap_similarity
    from pipeline.analysis.speed.latency import latency
    from pipeline.analysis.statistics import featuremap_stats
    from pipeline.analysis.weights import compare_weights
    from pipeline.data.loading import load_data
    from pipeline.errors import DeviceAbsentError, InputError
    from pipeline.models.loading import load_model
    from pipeline.results import Finding, Result
    from pipeline.tuning.tune import tune

__all__ = [
    "DeviceAbsentError",
    "Finding",
    "InputError",
    "Result",
    "check_fused",
    "check_quantizers",
    "check_shared",
    "compare_weights",
    "deploy_device",
    "evaluate",
    "featuremap_similarity",
    "featuremap_stats",
    "kernels",
    "latency",
    "load_data",
    "load_model",
    "memory",
    "profile_module",
    "profile_ops",
    "sensitivity",
    "tune",
]

_HOMES = {
    "DeviceAbsentError": "errors",
    "Finding": "results",
    "InputError": "errors",
    "Result": "results",
    "check_fused": "analysis.fused",
    "check_quantizers": "analysis.quantizer_check",
    "check_shared": "analysis.shared",
    "compare_weights": "analysis.weights",
    "deploy_device": "analysis.placement.deploy",
    "evaluate": "analysis.evaluation",
    "featuremap_similarity": "analysis.similarity",
    "featuremap_stats": "analysis.statistics",
    "latency": "analysis.speed.latency",
    "kernels": "analysis.kernels.analysis",
    "load_data": "data.loading",
    "load_model": "models.loading",
    "memory": "analysis.memory",
    "profile_module": "analysis.module_profile",
    "profile_ops": "analysis.op_profile",
    "sensitivity": "analysis.sensitivity.analysis",
    "tune": "tuning.tune",
}

__getattr__, __dir__ = lazy_names(__name__, _HOMES)

telemetry.switch_off()
