"""Starts onnxruntime sessions, on the plain graph or on a copy with taps."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import onnx
import onnxruntime
import torch

from pipeline.core import telemetry
from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.models.base import Model
from pipeline.models.onnx.files import OnnxFile
from pipeline.runtimes.onnxruntime import providers
from pipeline.runtimes.onnxruntime.session_setup import (
    ATTRIBUTES,
    CHOICES,
    SessionSetup,
    as_entry,
)

telemetry.switch_off()  # again, since builds that trace through Windows ignore the variable

_ERRORS_ONLY = 3
_SIDE_FILE_FOLDER = "session.model_external_initializers_file_folder_path"


def start_session(
    file: OnnxFile,
    device: str,
    threads: int | None = None,
    setup: SessionSetup = SessionSetup(),  # noqa: B008
    adjust: Callable[[Any], None] | None = None,
) -> Any:
    """A session with default optimisations, so that it runs the kernels users get, unless `setup`
    says otherwise.

    `threads` is given for one that is to be timed. `adjust` has the last word on its options.
    """
    chosen = providers.provider_list(device, setup)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Idle threads would spin on after each run and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = _ERRORS_ONLY  # it warns of every unused tensor in a file
    if file.path is not None:
        options.add_session_config_entry(_SIDE_FILE_FOLDER, str(file.path.parent))
    if file.path is not None and threads is None:  # not timed: spare each session its own copy
        options.add_session_config_entry("session.disable_prepacking", "1")
    provider = chosen[0][0]
    options.add_session_config_entry(providers.RECORD_ASSIGNMENT, "1")
    _apply(setup.session_options, options)
    if adjust is not None:
        adjust(options)
    content = file.proto.SerializeToString()
    try:
        return _session_on(chosen, content, options)
    except Exception as error:  # its errors share no base class
        if provider != providers.CPU:
            _require_loadable(device, setup)
        given = ", ".join(f"{key}={chosen[0][1][key]}" for key in setup.provider_options)
        under = f" on {provider} with the options {given}" if given else ""
        raise InputError(f"onnxruntime cannot load the model{under}: {describe(error)}") from error


def _session_on(chosen: list[tuple[str, dict[str, Any]]], content: bytes, options: Any) -> Any:
    """Left to itself, onnxruntime only logs a provider's failure and runs on the CPU."""
    session = onnxruntime.InferenceSession(content, options, providers=chosen, enable_fallback=0)
    if session.get_providers()[0] != chosen[0][0]:
        raise InputError(f"{chosen[0][0]} did not start")
    session.disable_fallback()
    return session


def _require_loadable(device: str, setup: SessionSetup) -> None:
    """A provider is absent only if it also fails on the simplest model, with no options."""
    bare = providers.provider_list(device, SessionSetup(setup.provider))
    simplest = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    )
    try:
        _session_on(bare, simplest.SerializeToString(), onnxruntime.SessionOptions())
    except Exception as error:
        raise DeviceAbsentError(
            f"{setup.provider or device} is not available: {bare[0][0]} failed to load. "
            + describe(error)
        ) from error


def without_pools(options: Any) -> None:
    """Tensors come from malloc and go back to it. A pool would hold on to its session's peak."""
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False


def profile_into(folder: Path, options: Any) -> None:
    options.enable_profiling, options.profile_file_prefix = True, str(folder / uuid.uuid4().hex)


def end_profile(session: Any) -> list[dict[str, Any]]:
    """Its Chrome trace events."""
    text = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    return list(json.loads(text))


def _apply(chosen: Mapping[str, Any], options: Any) -> None:
    for key, value in chosen.items():
        if key in CHOICES:
            enum, members = CHOICES[key]
            setattr(options, key, getattr(getattr(onnxruntime, enum), members[value]))
        elif key in ATTRIBUTES:
            setattr(options, key, value)
        else:
            options.add_session_config_entry(key, as_entry(value))


def run_session(session: Any, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:
        raise InputError(f"onnxruntime cannot run the batch: {describe(error)}") from error


def setup_of(model: Model) -> SessionSetup:
    """Of a model that onnxruntime runs."""
    return cast(SessionSetup, model.backend)
