"""Quantize FOLDER/float.onnx with NNCF in OpenVINO's own format, as its manual advises."""

from __future__ import annotations

import sys
from pathlib import Path

from peer_job import feeds

# isort: split
import nncf
import onnx
import openvino


def main() -> None:
    folder = Path(sys.argv[1])
    source, samples = folder / "float.onnx", feeds(folder / "calibration.npz", 1)
    is_transformer = any(it.op_type == "LayerNormalization" for it in onnx.load(source).graph.node)
    quantized = nncf.quantize(
        openvino.convert_model(source),  # unlike `read_model`, it folds the shapes of weights
        nncf.Dataset(samples),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
    )
    openvino.save_model(quantized, folder / "NNCF.xml", compress_to_fp16=False)
    (folder / "openvino.json").write_text("{}")


if __name__ == "__main__":
    main()
