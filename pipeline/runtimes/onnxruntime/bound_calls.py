"""An ONNX file's timed calls. Inputs and outputs are bound beforehand, so a call copies neither."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime

from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.models.device_names import device_index
from pipeline.models.onnx.files import OnnxFile
from pipeline.runtimes.base import Launch, Ready
from pipeline.runtimes.onnxruntime import providers, sessions
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup

_CALLS_TO_CAPTURE = 3  # the runtime records a graph only after some ordinary runs


def bound_calls(
    file: OnnxFile,
    device: str,
    setup: SessionSetup,
    feeds: Sequence[Mapping[str, np.ndarray]],
    launch: Launch,
) -> Ready:
    provider = providers.require_provider(device, setup.provider)
    setup = replace(
        setup, provider_options={**_gpu_options(provider, launch), **setup.provider_options}
    )
    start = time.perf_counter()
    session = sessions.start_session(file, device, launch.threads, setup=setup)
    load_seconds = time.perf_counter() - start
    share = _share_of(provider, session)
    memory = ("cuda", device_index(device)) if provider in providers.ON_NVIDIA else ("cpu", 0)
    calls = [_call(session, feed, memory, launch, number) for number, feed in enumerate(feeds)]

    def capture() -> None:
        for call in calls * _CALLS_TO_CAPTURE if launch.cuda_graph else ():
            call()

    return Ready(calls, capture, load_seconds, provider, share)


def _gpu_options(provider: str, launch: Launch) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if launch.cuda_stream is not None:
        options["user_compute_stream"] = launch.cuda_stream
    if launch.cuda_graph:
        options["enable_cuda_graph"] = True
    if options and provider != providers.CUDA:
        raise InputError(
            f"`stream`, `sync` and `cuda_graph` need {providers.CUDA}. Give {provider} its own "
            "switches in `provider_options`."
        )
    return options


def _share_of(provider: str, session: Any) -> float | None:
    if provider == providers.CPU:
        return 1.0
    counts = providers.nodes_by_provider(session)
    if not counts:
        return None
    if not counts[provider]:
        raise DeviceAbsentError(
            f"{provider} took none of the model's nodes, so the time would be that of "
            f"{' and '.join(counts)}"
        )
    return counts[provider] / counts.total()


def _call(
    session: Any,
    feed: Mapping[str, np.ndarray],
    memory: tuple[str, int],
    launch: Launch,
    number: int,
) -> Callable[[], None]:
    binding, options = session.io_binding(), onnxruntime.RunOptions()
    inputs = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(array.copy(), *memory)
        for name, array in feed.items()
    }
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():  # the first run allocates it, and later ones reuse it
        binding.bind_output(output.name, *memory)
    if launch.cuda_stream is not None:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    if launch.cuda_graph:  # a graph holds addresses, so each input needs its own
        options.add_run_config_entry("gpu_graph_id", str(number + 1))
    return functools.partial(_run, session, binding, options, inputs)


def _run(session: Any, binding: Any, options: Any, inputs_kept_alive: Any) -> Any:
    try:
        session.run_with_iobinding(binding, options)
    except Exception as error:  # its errors share no base class
        raise InputError(f"onnxruntime cannot run the batch: {describe(error)}") from error
    return binding
