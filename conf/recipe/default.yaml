# uint8 activations and per-channel weights within ±63: cannot saturate on any x86 processor.
activations:
  bits: 8              # 8 | 16 | float (the layer is not quantized at all)
  symmetric: false
  calibration: minmax  # minmax | percentile | histogram
  percentile: 99.99
  equalize: 0.0        # 0 to 1: evens out the channels that a layer reads; 0.5 suits an outlier
weights:
  range: reduced       # reduced (7 bits) | full (8 bits)
  per_channel: true
  symmetric: true
  bias_correction: true
  rounding: nearest    # nearest | compensated (GPTQ: less error, but slower to calibrate)
algorithms: []         # your own, as dotted paths
calibration_share: 1.0
overrides: []          # such as [{match: "layer4.*", activations: {bits: 16}}]; the last match wins
