"""quantscope: where a quantized model loses accuracy, where it runs, and whether it is faster.

The names in `__all__` are the public interface. They load on first use, so importing this
package does not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.core import telemetry
from pipeline.core.lazy import lazy_names, make_callable

if not TYPE_CHECKING:
    from pipeline import quantize

    make_callable(quantize, "pipeline.shipping.quantize")
else:
    from pipeline.analysis.comparison.similarity import featuremap_similarity
    from pipeline.analysis.comparison.weights import compare_weights
    from pipeline.analysis.kernels.analysis import kernels
    from pipeline.analysis.placement.deploy import deploy_device
    from pipeline.analysis.ranges.quantizer_check import check_quantizers
    from pipeline.analysis.ranges.statistics import featuremap_stats
    from pipeline.analysis.scores.evaluation import evaluate
    from pipeline.analysis.sensitivity.analysis import sensitivity
    from pipeline.analysis.speed.latency import latency
    from pipeline.analysis.speed.memory import memory
    from pipeline.analysis.speed.module_profile import profile_module
    from pipeline.analysis.speed.op_profile import profile_ops
    from pipeline.analysis.structure.fused import check_fused
    from pipeline.analysis.structure.shared import check_shared
    from pipeline.cli.from_python import run
    from pipeline.core.errors import DeviceAbsentError, InputError
    from pipeline.core.measurements import measured
    from pipeline.core.results import Finding, Measurement, Objection, Result
    from pipeline.data.loading import load_data
    from pipeline.models.loading import load_model
    from pipeline.report.views.notebook import Report
    from pipeline.shipping.quantize import quantize
    from pipeline.stages.functions import calibrate, convert, export_onnx, fuse, qat, train
    from pipeline.tasks.base import Metric, Task
    from pipeline.tuning.tune import tune

__all__ = [
    "DeviceAbsentError",
    "Finding",
    "InputError",
    "Measurement",
    "Metric",
    "Objection",
    "Report",
    "Result",
    "Task",
    "calibrate",
    "check_fused",
    "check_quantizers",
    "check_shared",
    "compare_weights",
    "convert",
    "deploy_device",
    "evaluate",
    "export_onnx",
    "featuremap_similarity",
    "featuremap_stats",
    "fuse",
    "kernels",
    "latency",
    "load_data",
    "load_model",
    "measured",
    "memory",
    "profile_module",
    "profile_ops",
    "qat",
    "quantize",
    "run",
    "sensitivity",
    "train",
    "tune",
]

_HOMES = {
    "DeviceAbsentError": "core.errors",
    "Finding": "core.results",
    "InputError": "core.errors",
    "Measurement": "core.results",
    "Objection": "core.results",
    "Metric": "tasks.base",
    "Result": "core.results",
    "Task": "tasks.base",
    "check_fused": "analysis.structure.fused",
    "check_quantizers": "analysis.ranges.quantizer_check",
    "check_shared": "analysis.structure.shared",
    "compare_weights": "analysis.comparison.weights",
    "deploy_device": "analysis.placement.deploy",
    "evaluate": "analysis.scores.evaluation",
    "featuremap_similarity": "analysis.comparison.similarity",
    "featuremap_stats": "analysis.ranges.statistics",
    "latency": "analysis.speed.latency",
    "kernels": "analysis.kernels.analysis",
    "load_data": "data.loading",
    "load_model": "models.loading",
    "measured": "core.measurements",
    "memory": "analysis.speed.memory",
    "profile_module": "analysis.speed.module_profile",
    "profile_ops": "analysis.speed.op_profile",
    "sensitivity": "analysis.sensitivity.analysis",
    "tune": "tuning.tune",
    "Report": "report.views.notebook",
    "run": "cli.from_python",
    **dict.fromkeys(
        ("train", "fuse", "calibrate", "qat", "convert", "export_onnx"), "stages.functions"
    ),
}

__getattr__, __dir__ = lazy_names(__name__, _HOMES)

telemetry.switch_off()
