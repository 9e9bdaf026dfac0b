# Rebuilds model.onnx: calibrate the float model with it, on the data that `tune` got
# as `calibration` or else as `data`, and export that.
activations:
  bits: 8
  symmetric: false
  calibration: percentile
  percentile: 99.99
  equalize: 0.0
weights:
  range: reduced
  per_channel: true
  symmetric: true
  bias_correction: false
  rounding: compensated
calibration_share: 0.5
overrides:
  - {match: '0', activations: {bits: 16}}
  - {match: '2', activations: {bits: float}}
