"""Makes models: training, fusing, calibration, QAT, conversion and export.

Called as `quantize(model, data, recipe=...)`, it gives a result with the quantized ONNX `model`.
"""
