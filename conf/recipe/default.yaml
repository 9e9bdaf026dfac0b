# uint8 activations and per-channel weights within ±63: cannot saturate on any x86 processor.
activations:
  bits: 8              # 8 | 16 | float (the layer is not quantized at all)
  symmetric: false
  calibration: minmax  # minmax | percentile | histogram
  percentile: 99.99
weights:
  range: reduced       # reduced (7 bits) | full (8 bits)
  per_channel: true
  symmetric: true
overrides: []          # such as [{match: "layer4.*", activations: {bits: 16}}]; the last match wins
