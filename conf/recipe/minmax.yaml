# Plain min-max calibration, as in most tools. It is quick, and shows where a model is weak.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
  calibration: minmax
  equalize: 0.0
weights:
  range: reduced
  rounding: nearest
