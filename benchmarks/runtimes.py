"""The default recipe on OpenVINO and ExecuTorch, beside the quantizer that each comes with.

It prints a Markdown table. A runtime's files are scored and timed together, on one thread.

The last column is the runtime's own timer over our median. The two are read one after the other,
so on a shared machine it shows the machine's noise too.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from int8 import IMAGE_MODELS, export_for_peers, show_row
from own_timers import OWN_TIMERS
from peer_runs import run_peer, save_inputs
from subjects import Subject, keep_quiet, of_images

import pipeline
from pipeline.shipping.source import float_source

COLUMNS = "model", "runtime", "made by", "top-1", "agreement", "SQNR", "MB", "speed", "own timer"
Makers = dict[str, tuple[Path, Callable[[Path], Any]]]  # each file, and what writes it


def for_openvino(subject: Subject, folder: Path, peers: str | None) -> Makers:
    source = folder / "float.onnx"

    def nncf(path: Path) -> None:
        save_inputs(subject.calibration, ["x"], folder / "calibration.npz")
        run_peer(str(peers), "openvino", folder)

    makers: Makers = {
        "float": (source, lambda path: export_for_peers(subject, path)),
        "`default`": (folder / "default.onnx", ours(source, subject, "openvino")),
    }
    return makers | ({"NNCF": (folder / "NNCF.xml", nncf)} if peers else {})


def for_executorch(subject: Subject, folder: Path, peers: str | None) -> Makers:
    def in_float(path: Path) -> None:
        model = pipeline.load_model(subject.network)
        float_source(model, subject.calibration, "executorch").save(path)

    return {
        "float": (folder / "float.pte", in_float),
        "`default`": (folder / "default.pte", ours(subject.network, subject, "executorch")),
        "`XNNPACKQuantizer`": (folder / "stock.pte", lambda path: stock(subject, path)),
    }


def ours(source: Any, subject: Subject, runtime: str) -> Callable[[Path], Any]:
    return lambda to: pipeline.quantize(source, subject.calibration, runtime=runtime).model.save(to)


@torch.no_grad()
def stock(subject: Subject, path: Path) -> None:
    """As ExecuTorch's manual has it, with a scale for each channel of the weights."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    samples = subject.calibration.with_batch_size(1)
    example = tuple(it.contiguous() for it in samples.first().inputs)
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    module = prepare_pt2e(torch.export.export(subject.network, example).module(), quantizer)
    for batch in samples:
        module(*batch.inputs)
    program = torch.export.export(convert_pt2e(module), example)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def show(subject: Subject, runtime: str, files: dict[str, Path]) -> None:
    """Nothing is searched for, so the samples of a search are scored too."""
    indices = [*subject.search.indices, *subject.held_out.indices]
    data = replace(subject.held_out, indices=indices)
    models = {name: pipeline.load_model(path, runtime=runtime) for name, path in files.items()}
    scores = pipeline.evaluate(models, data).tables["scores"]
    timings = pipeline.latency(models, data, batch_size=1, threads=1).tables["timings"]
    for (name, model), score, timing in zip(models.items(), scores, timings, strict=True):
        cells = [subject.name, runtime, name, f"{score['accuracy']:.1%}", "", ""]
        cells += [f"{(model.file_bytes() or 0) / 1e6:.1f}", f"{timing['median_ms']:.1f} ms"]
        if name != "float":
            cells[4:6] = f"{score['agreement']:.1%}", f"{score['sqnr_db']:.1f} dB"
            low, speed, high = (timing[f"speedup{end}"] for end in ("_low", "", "_high"))
            cells[7] = f"{speed:.2f}× ({low:.2f} to {high:.2f})"
        own_ms = OWN_TIMERS[runtime](files[name], data.first().resized(1).inputs[0].contiguous())
        show_row([*cells, f"{own_ms / timing['median_ms']:.2f}"])


RUNTIMES = {"openvino": for_openvino, "executorch": for_executorch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(IMAGE_MODELS)}")
    parser.add_argument("--runtime", choices=RUNTIMES, help="only this one")
    parser.add_argument("--peers", metavar="PYTHON", help="of an environment that has NNCF")
    parser.add_argument("--keep", type=Path, help="a folder for the files. Those in it are reused")
    options = parser.parse_args()
    if unknown := set(options.models) - set(IMAGE_MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    keep_quiet()
    torch.set_num_threads(1)
    show_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    for name in options.models or IMAGE_MODELS:
        subject = of_images(name, IMAGE_MODELS[name])
        for runtime in [options.runtime] if options.runtime else RUNTIMES:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (options.keep or Path(scratch)) / name
                folder.mkdir(parents=True, exist_ok=True)
                makers = RUNTIMES[runtime](subject, folder, options.peers)
                for path, make in makers.values():
                    if not path.exists():
                        make(path)
                show(subject, runtime, {maker: path for maker, (path, _) in makers.items()})


if __name__ == "__main__":
    main()
