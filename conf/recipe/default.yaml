# Chooses each layer's ranges, equalisation and arithmetic from the calibration samples.
activations:
  bits: 8                # 8 | 16 | float (the layer is not quantized at all)
  symmetric: false
  arithmetic: auto       # auto | integer | float (on int8 weights)
  noise_for_time: 0.2    # for `arithmetic: auto`: higher is faster, lower is more accurate
  dynamic: false
  calibration: gradient  # gradient | minmax | percentile | histogram
  percentile: 99.99
  equalize: auto         # auto | 0 to 1: evens out the channels that a layer reads
weights:
  bits: 8                # 8 | 4
  block_size: null       # 16 to 256: linears and embeddings get a scale for each block of a row
  scale_search: true     # for 4-bit blocks: search for the best scale instead of min-max
  range: auto            # auto (cannot saturate on any x86 processor) | reduced (7 bits) | full
  per_channel: true
  symmetric: true
  bias_correction: true
  rounding: compensated  # compensated (GPTQ) | nearest
algorithms: []           # your own, as dotted paths
calibration_share: 1.0
overrides: []            # such as [{match: "layer4.*", activations: {bits: 16}}]; the last match wins
