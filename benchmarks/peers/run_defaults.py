"""Quantize FOLDER/float.onnx with NNCF and with onnxruntime, each as its manual advises."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from peer_job import feeds

# isort: split
import nncf
import nncf.onnx.quantization.quantize_model  # NNCF would import it on the clock
import onnx
from onnxruntime import quantization


def with_nncf(folder: Path) -> None:
    model, samples = onnx.load(folder / "float.onnx"), feeds(folder / "calibration.npz", 1)
    is_transformer = any(node.op_type == "LayerNormalization" for node in model.graph.node)
    quantized = nncf.quantize(
        model,
        nncf.Dataset(samples),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    onnx.save(quantized, folder / "NNCF.onnx")


def with_onnxruntime(folder: Path) -> None:
    samples = iter(feeds(folder / "calibration.npz", 1))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> object:
            return next(samples, None)

    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(folder / "float.onnx", prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        folder / "quantize_static.onnx",
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def main() -> None:
    folder, seconds = Path(sys.argv[1]), {}
    for name, quantize in (("NNCF", with_nncf), ("quantize_static", with_onnxruntime)):
        started = time.process_time()
        quantize(folder)
        seconds[name] = time.process_time() - started
    (folder / "defaults.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
