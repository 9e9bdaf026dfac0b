"""What each method of the default recipe gains, as SQNR on held-out photos and real kernels.

Correcting each bias on the quantized model's own inputs, layer by layer, is not among the methods:
fitted to 16 photos, it doubled EfficientNet-B0's error.
"""

from __future__ import annotations

import sys
from typing import Any

from int8 import IMAGE_MODELS
from subjects import head, keep_quiet, of_images

import pipeline
from pipeline.core import configs
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe

# Each comes on top of those before it, starting from the recipe `minmax`.
STEPS: dict[str, dict[str, Any]] = {
    "min-max": {"weights": {"bias_correction": False}},
    "bias correction": {"weights": {"bias_correction": True}},
    "gradient ranges": {"activations": {"calibration": "gradient"}},
    "equalisation": {"activations": {"equalize": "auto"}},
    "weights up to ±127": {"weights": {"range": "auto"}},
    "GPTQ": {"weights": {"rounding": "compensated"}},
    "float arithmetic": {"activations": {"arithmetic": "auto"}},
}


def main() -> None:
    keep_quiet()
    for name in sys.argv[1:] or ("ResNet-18", "MobileNetV2", "EfficientNet-B0", "DeiT-tiny"):
        subject = of_images(name, IMAGE_MODELS[name])
        data, recipe = subject.calibration, configs.read_entry("recipe", "minmax")
        models: dict[str, Any] = {"float": to_onnx(pipeline.load_model(subject.network), data)}
        calibrator = Calibrator(prepared(models["float"], data), data)
        for step, change in STEPS.items():
            recipe = configs.merged(recipe, change)
            models[step] = calibrator.calibrate(Recipe.model_validate(recipe))
        scores = pipeline.evaluate(models, head(subject.held_out, 64)).tables["scores"][1:]
        print(name, *(f"{row['model']} {row['sqnr_db']:.1f}" for row in scores), sep="; ")


if __name__ == "__main__":
    main()
