"""Starts onnxruntime sessions, on the plain graph or on a copy with taps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnxruntime
import torch

from pipeline.core import telemetry
from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.models.onnx.files import OnnxFile
from pipeline.runtimes.onnxruntime import providers
from pipeline.runtimes.onnxruntime.session_setup import (
    ATTRIBUTES,
    CHOICES,
    DEFAULT_SETUP,
    SessionSetup,
    as_entry,
)
from pipeline.runtimes.onnxruntime.signedness import make_unsigned

telemetry.switch_off()  # again, since builds that trace through Windows ignore the variable

FORCED_SUFFIX, TAPPED_SUFFIX = "::forced", "::tapped"
_ERRORS_ONLY = 3
_SIDE_FILE_FOLDER = "session.model_external_initializers_file_folder_path"


def start_session(
    file: OnnxFile,
    device: str,
    threads: int | None = None,
    setup: SessionSetup = DEFAULT_SETUP,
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


def with_taps(
    file: OnnxFile, tapped: Collection[str], forced: Mapping[str, int], unsigned: Collection[str]
) -> OnnxFile:
    """A copy that also returns the tapped tensors, under names that end in TAPPED_SUFFIX.

    `forced` maps tensor names to element types. Their readers get a new input in their place.
    The int8 tensors in `unsigned` become uint8.
    """
    changed = onnx.ModelProto()
    changed.CopyFrom(file.proto)
    graph = changed.graph
    make_unsigned(graph, unsigned)
    known = {value.name: value for value in (*graph.value_info, *file.proto.graph.output)}
    for name, element_type in forced.items():
        value = onnx.helper.make_tensor_value_info(name + FORCED_SUFFIX, element_type, None)
        if name in known:  # some fusions only fire when they know the rank
            value.type.CopyFrom(known[name].type)
        graph.input.append(value)
    _redirect(graph, forced)
    # A tensor that is itself an output gets rounded when the runtime moves a quantizer up to it,
    # past reshapes. Read through a node of its own, it stays as its layer wrote it.
    graph.node.extend(onnx.helper.make_node("Identity", [n], [n + TAPPED_SUFFIX]) for n in tapped)
    graph.output.extend(onnx.ValueInfoProto(name=name + TAPPED_SUFFIX) for name in tapped)
    # The runtime forgets a reader when it merges a Pad into a conv or a pool, and would then
    # rename the tensor to its tap. It leaves the name of an output alone.
    padded = _padded(graph).intersection(tapped) - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in padded)
    return replace(file, proto=changed)


def _padded(graph: onnx.GraphProto) -> set[str]:
    """The tensors that a Pad reads, perhaps through nodes that the runtime drops."""
    found: set[str] = set()
    for node in reversed(graph.node):
        passes_on = node.op_type in ("Identity", "Dropout", "Cast") and node.output[0] in found
        if node.op_type == "Pad" or passes_on:
            found.add(node.input[0])
    return found


def _redirect(graph: onnx.GraphProto, forced: Collection[str]) -> None:
    for node in graph.node:
        node.input[:] = [name + FORCED_SUFFIX if name in forced else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _redirect(attribute.g, forced)
