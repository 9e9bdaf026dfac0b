"""The kinds of stage, by the names that config uses."""

from __future__ import annotations

from pipeline.errors import InputError, did_you_mean
from pipeline.stages import (
    analyses,
    blame,
    data_source,
    latency,
    making,
    memory,
    model_source,
    op_profile,
)
from pipeline.stages.base import Stage
from pipeline.stages.kernels import Kernels

KINDS: dict[str, type[Stage]] = {
    "load_model": model_source.LoadModel,
    "load_data": data_source.LoadData,
    "train": making.Train,
    "fuse": making.Fuse,
    "calibrate": making.Calibrate,
    "qat": making.Qat,
    "convert": making.Convert,
    "export_onnx": making.ExportOnnx,
    "tune": blame.Tune,
    "check_shared": analyses.CheckShared,
    "check_fused": analyses.CheckFused,
    "check_quantizers": analyses.CheckQuantizers,
    "compare_weights": analyses.CompareWeights,
    "featuremap_similarity": analyses.FeaturemapSimilarity,
    "featuremap_stats": analyses.FeaturemapStats,
    "evaluate": analyses.Evaluate,
    "sensitivity": blame.Sensitivity,
    "deploy_device": analyses.DeployDevice,
    "latency": latency.Latency,
    "kernels": Kernels,
    "memory": memory.Memory,
    "profile_module": memory.ProfileModule,
    "profile_ops": op_profile.ProfileOps,
}


def stage_class(kind: object) -> type[Stage]:
    if not isinstance(kind, str):
        raise InputError(f"should be text, not {kind!r}")
    if "." in kind:
        return analyses.UserAnalysis
    if kind not in KINDS:
        raise InputError(f"unknown kind '{kind}'. {did_you_mean(kind, KINDS)}")
    return KINDS[kind]
