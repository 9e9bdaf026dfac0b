"""Makes models: training, fusing, calibration, QAT, conversion and export.

The package is also callable: `quantize(model, data, recipe=...)` gives a result with `.model`.
"""
