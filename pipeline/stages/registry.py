"""The kinds of stage, by the names that config uses.

To add an analysis, declare its options in its package's `options.py`, write its function under
`@analysis`, export that from `pipeline`, and list it here. Each new finding needs an entry in
`report/catalogue.py`. A stage that makes a model subclasses `Maker`, and has a function in
`functions.py`.
"""

from __future__ import annotations

from pipeline.analysis.comparison import options as comparison
from pipeline.analysis.kernels import options as kernels
from pipeline.analysis.placement import options as placement
from pipeline.analysis.ranges import options as ranges
from pipeline.analysis.scores import options as scores
from pipeline.analysis.sensitivity import options as sensitivity
from pipeline.analysis.speed import options as speed
from pipeline.analysis.structure import options as structure
from pipeline.core.errors import InputError, did_you_mean
from pipeline.stages import analyses, data_source, making, model_source, tune
from pipeline.stages.analyses import stage_of
from pipeline.stages.base import Stage

KINDS: dict[str, type[Stage]] = {
    "load_model": model_source.LoadModel,
    "load_data": data_source.LoadData,
    "train": making.Train,
    "fuse": making.Fuse,
    "calibrate": making.Calibrate,
    "qat": making.Qat,
    "convert": making.Convert,
    "export_onnx": making.ExportOnnx,
    "quantize": making.Quantize,
    "tune": tune.Tune,
    "check_shared": stage_of(structure.CheckSharedOptions),
    "check_fused": stage_of(structure.CheckFusedOptions),
    "check_quantizers": stage_of(ranges.CheckQuantizersOptions),
    "compare_weights": stage_of(comparison.CompareWeightsOptions),
    "featuremap_similarity": stage_of(comparison.FeaturemapSimilarityOptions),
    "featuremap_stats": stage_of(ranges.FeaturemapStatsOptions),
    "evaluate": stage_of(scores.EvaluateOptions),
    "sensitivity": stage_of(sensitivity.SensitivityOptions),
    "deploy_device": stage_of(placement.DeployDeviceOptions),
    "latency": stage_of(speed.LatencyOptions),
    "kernels": stage_of(kernels.KernelsOptions),
    "memory": stage_of(speed.MemoryOptions),
    "profile_module": stage_of(speed.ProfileModuleOptions),
    "profile_ops": stage_of(speed.ProfileOpsOptions),
}


def stage_class(kind: object) -> type[Stage]:
    if not isinstance(kind, str):
        raise InputError(f"should be text, not {kind!r}")
    if "." in kind:
        return analyses.UserAnalysis
    if kind not in KINDS:
        raise InputError(f"unknown kind '{kind}'. {did_you_mean(kind, KINDS)}")
    return KINDS[kind]
