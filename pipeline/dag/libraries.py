"""Imports the large libraries once, for a run and for all the processes that it measures in."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress

from pipeline.core import plugins
from pipeline.core.processes import fork_server
from pipeline.core.processes.child import import_all
from pipeline.dag.check import Experiment
from pipeline.stages.base import Product, Stage
from pipeline.stages.model_source import LoadModel


def import_libraries(experiment: Experiment) -> None:
    is_unused = "torch" not in sys.modules
    import_all(["torch"])
    for stage in experiment.stages.values():
        with suppress(Exception):  # a broken install fails the stages that need it, and no others
            import_all(_modules_of(stage))
    if is_unused:
        fork_server.start_here()


def _modules_of(stage: Stage) -> Iterator[str]:
    """What a stage would import anyway. The user's code is left out, since it may run torch."""
    if "model" in stage.takes and stage.gives & Product.MODEL:
        yield from ("torch._export.serde.serialize", "torch.ao.quantization.fx._decomposed")
    if stage.measures_time or stage.gives == Product.DEPLOYED:
        yield "pipeline.runtimes.onnxruntime.runtime"
    if stage.measures_time:
        yield from ("pipeline.runtimes.torch.runtime", "pipeline.analysis.speed.side_by_side")
    factory = stage.factory if isinstance(stage, LoadModel) else None
    if factory and plugins.target_of(factory) in ("timm.create_model", "pipeline.models.hub.timm"):
        yield "timm"
