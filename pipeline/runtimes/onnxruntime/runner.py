"""Runs one ONNX file on one device, reading or replacing any of its tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.models.onnx.quant_params import dequantized, quantized, widened
from pipeline.runtimes.onnxruntime import sessions
from pipeline.runtimes.onnxruntime import signedness as signs
from pipeline.runtimes.onnxruntime.session_setup import DEFAULT_SETUP, SessionSetup

_SESSIONS_KEPT = 4


class OnnxRunner:
    def __init__(self, file: OnnxFile, device: str, setup: SessionSetup = DEFAULT_SETUP) -> None:
        self._file, self._device, self._setup = file, device, setup
        self._outputs = [value.name for value in file.proto.graph.output]
        self._sessions: dict[tuple[frozenset[str], frozenset[str]], Any] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}  # many files state none for inner tensors
        prefers_uint8 = signs.runtime_prefers_uint8(device)
        self._unsigned = signs.lone_int8_pairs(file.proto.graph) if prefers_uint8 else set()

    def run(
        self,
        feed: Mapping[str, np.ndarray],
        points: Collection[TapPoint] = (),
        forced: Collection[tuple[TapPoint, Tensor]] = (),
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors at the points, and the model's outputs."""
        if unseen := [point for point, _ in forced if point.name not in self._dtypes]:
            self.run(feed, unseen)
        stored = ((point.name, self._as_stored(point, tensor)) for point, tensor in forced)
        replacements = {name: array for name, array in stored if array is not None}
        tapped = frozenset(point.name for point in points if point.name not in feed)
        arrays = sessions.run_session(
            self.session(tapped, replacements),
            [*dict.fromkeys(self._outputs), *(name + sessions.TAPPED_SUFFIX for name in tapped)],
            {**feed} | {name + sessions.FORCED_SUFFIX: a for name, a in replacements.items()},
        )
        read = {**feed} | {name: arrays[name + sessions.TAPPED_SUFFIX] for name in tapped}
        self._dtypes.update({point.name: np.asarray(read[point.name]).dtype for point in points})
        layers = [self._as_tensor(read[point.name], point) for point in points]
        # A forced tensor that is also a model output is replaced there too.
        outputs = (replacements.get(name, arrays[name]) for name in self._outputs)
        return layers, [torch.from_numpy(np.asarray(array)) for array in outputs]

    def session(self, tapped: frozenset[str], forced: Mapping[str, np.ndarray]) -> Any:
        key = (tapped, frozenset(forced))
        session = self._sessions.pop(key, None)
        if session is None:
            types = {n: onnx.helper.np_dtype_to_tensor_dtype(a.dtype) for n, a in forced.items()}
            file = self._file
            if any(key):
                file = sessions.with_taps(file, tapped, types, self._unsigned)
            session = sessions.start_session(
                file, self._device, setup=self._setup, adjust=sessions.without_pools
            )
        self._sessions[key] = session
        if len(self._sessions) > _SESSIONS_KEPT:
            del self._sessions[next(iter(self._sessions))]
        return session

    def _as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray | None:
        """None for indices and the like, which are never forced."""
        array, dtype = tensor.float().numpy(), self._dtypes[point.name]
        if point.qparams:
            integers = quantized(tensor, point.qparams)
            return signs.to_unsigned(integers) if point.name in self._unsigned else integers
        return np.asarray(array, dtype) if np.issubdtype(dtype, np.floating) else None

    def _as_tensor(self, array: np.ndarray, point: TapPoint) -> Tensor:
        array = signs.to_signed(array) if point.name in self._unsigned else array
        return dequantized(array, point.qparams) if point.qparams else widened(np.asarray(array))
