"""One per-layer comparison of ResNet-18 with an int8 form of it, by quantscope or by a peer.

python benchmarks/comparison_jobs.py FOLDER PAIR JOB IMAGES

These three peers are part of onnxruntime, torch and torchao, so they get the same kernels as we do.
"""

from __future__ import annotations

import copy
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from measuring import report_cost
from torch import Tensor

BATCH_SIZE = 8
HELD_BY_A_PEER = 32  # images. They keep every tensor, so more are given to them in parts


@dataclass(frozen=True)
class Images:
    file: Path
    count: int
    start: int = 0

    def __iter__(self) -> Iterator[Tensor]:
        for at in range(self.start, self.start + self.count, BATCH_SIZE):
            yield torch.from_numpy(np.load(self.file, "r")[at : at + BATCH_SIZE].copy())

    def parts(self) -> Iterator[Images]:
        return (
            Images(self.file, HELD_BY_A_PEER, at) for at in range(0, self.count, HELD_BY_A_PEER)
        )


def load_pair(folder: Path, pair: str) -> list[Any]:
    """Each peer takes only what its own library has quantized."""
    if pair == "onnx":
        return [folder / "float.onnx", folder / "int8.onnx"]
    network = torch.load(folder / "float.pt", weights_only=False)
    if pair == "mixed":
        return [network, folder / "int8.onnx"]
    example = tuple(Images(folder / "images.npy", BATCH_SIZE))
    if pair == "fx":
        from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

        mapping = get_default_qconfig_mapping()
        prepared = quantize_fx.prepare_fx(copy.deepcopy(network), mapping, example)
        prepared(*example)
        return [network, quantize_fx.convert_fx(prepared)]
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config()
    exported = torch.export.export(network, example).module()
    graph = prepare_pt2e(copy.deepcopy(exported), x86.X86InductorQuantizer().set_global(config))
    graph(*example)
    return [exported, convert_pt2e(graph)]


def _one_thread() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return options


def _callable(model: Any) -> Callable[[Tensor], object]:
    if not isinstance(model, Path):
        return model
    session = onnxruntime.InferenceSession(model, _one_thread())
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch.numpy()})


def plain(models: list[Any], images: Images) -> Callable[[], object]:
    """The yardstick has its sessions started and warm before the clock is."""
    calls = list(map(_callable, models))

    def run(some: Images) -> None:
        for batch in some:
            for call in calls:
                call(batch)

    run(Images(images.file, BATCH_SIZE))
    return lambda: run(images)


def ours(models: list[Any], images: Images, local: bool) -> Callable[[], object]:
    import pipeline

    load, compare = pipeline.load_data, pipeline.featuremap_similarity

    def run() -> None:
        data = load(images.file, batch_size=BATCH_SIZE, limit=images.count)
        result = compare(models, data, local=local)
        _require_layers(sum(row["sqnr_db"] is not None for row in result.tables["layers"]))

    return run


def qdq_loss_debug(models: list[Any], images: Images) -> Callable[[], object]:
    from onnxruntime.quantization import qdq_loss_debug as debug

    name = onnxruntime.InferenceSession(models[0]).get_inputs()[0].name
    options = _one_thread()  # and otherwise its own default, which is no optimisation
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL

    def compare(files: list[str], part: Images) -> None:
        of_float, of_int8 = (
            debug.collect_activations(file, ({name: batch.numpy()} for batch in part), options)
            for file in files
        )
        errors = debug.compute_activation_error(debug.create_activation_matching(of_int8, of_float))
        _require_layers(sum("xmodel_err" in each for each in errors.values()))

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            files = [str(Path(folder, path.name)) for path in models]
            for path, tapped in zip(models, files, strict=True):
                debug.modify_model_output_intermediate_tensors(path, tapped)
            for part in images.parts():
                compare(files, part)

    return run


def _fill_loggers(logged: Sequence[Any], logger: type, part: Images) -> None:
    for module in (module for model in logged for module in model.modules()):
        if isinstance(module, logger):
            module.stats.clear()  # type: ignore[attr-defined]
    for batch in part:
        for model in logged:
            model(batch)


def numeric_suite(models: list[Any], images: Images) -> Callable[[], object]:
    from torch.ao.ns import _numeric_suite_fx as suite
    from torch.ao.ns.fx.utils import compute_sqnr

    def run() -> None:
        logged = suite.add_loggers("a", models[0], "b", models[1], suite.OutputLogger)
        for part in images.parts():
            _fill_loggers(logged, suite.OutputLogger, part)
            found = suite.extract_logger_info(*logged, suite.OutputLogger, "b")
            suite.extend_logger_results_with_comparison(found, "a", "b", compute_sqnr, "sqnr")
            _require_layers(len(found))

    return run


def torchao_debugger(models: list[Any], images: Images) -> Callable[[], object]:
    from torchao.quantization.pt2e import _numeric_debugger as debug

    def run() -> None:
        logged = [debug.prepare_for_propagation_comparison(model) for model in models]
        for part in images.parts():
            _fill_loggers(logged, debug.OutputLogger, part)
            found = debug.compare_results(*map(debug.extract_results_from_loggers, logged))
            _require_layers(len([[each.sqnr for each in own.results] for own in found.values()]))

    return run


def _require_layers(count: int) -> None:
    if count < 20:
        raise RuntimeError(f"only {count} layers were compared, and ResNet-18 has 20 convs")


JOBS: dict[str, Callable[[list[Any], Images], Callable[[], object]]] = {
    "float pass": lambda models, images: plain(models[:1], images),
    "both passes": plain,
    "local: false": partial(ours, local=False),
    "local: true": partial(ours, local=True),
    "qdq_loss_debug": qdq_loss_debug,
    "Numeric Suite": numeric_suite,
    "torchao debugger": torchao_debugger,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder, (pair, job, count) = Path(sys.argv[1]), sys.argv[2:]
    with torch.no_grad():
        report_cost(JOBS[job](load_pair(folder, pair), Images(folder / "images.npy", int(count))))
