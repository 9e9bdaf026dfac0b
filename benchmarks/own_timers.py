"""A file's median milliseconds by its runtime's own timer, on one thread.

They read each runtime's records without our code, so that they can check it.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from torch import Tensor

from pipeline.runtimes.executorch.library import Method
from pipeline.runtimes.openvino import library

_WARMUP, _RUNS = 5, 30


def by_openvino(path: Path, image: Tensor) -> float:
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    settings["ENABLE_CPU_PINNING"] = False
    request = library.core().compile_model(path, "CPU", settings).create_infer_request()
    times = []
    for _ in range(_WARMUP + _RUNS):
        request.infer([image.numpy()])
        times.append(request.latency)
    return statistics.median(times[_WARMUP:])


def by_executorch(path: Path, image: Tensor) -> float:
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    method = Method(path.read_bytes(), threads=1, profiles=True)
    for _ in range(_WARMUP + _RUNS):
        method([image])
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "etdump")
        method.program.write_etdump_result_to_file(str(dump), str(Path(folder, "tensors")))
        runs = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data
    events = (it.profile_event for run in runs for it in run.events if it.profile_event)
    times = [(it.end_time - it.start_time) / 1e6 for it in events if it.name == "Method::execute"]
    return statistics.median(times[_WARMUP:])


OWN_TIMERS = {"openvino": by_openvino, "executorch": by_executorch}
