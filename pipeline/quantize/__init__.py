"""Makes models: training, fusing, calibration, QAT, conversion and export."""
