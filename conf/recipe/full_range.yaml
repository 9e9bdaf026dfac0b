# Weights within ±127. Use with: recipe=full_range
# It halves the weights' rounding error on Arm, on x86 with VNNI and on accelerators.
# On x86 without VNNI, onnxruntime's kernels overflow with it, and the result is worse than default.
defaults:
  - default
  - _self_

weights:
  range: full
