# 4-bit weights in blocks, for language models and other transformers.
defaults:
  - default
  - _self_

activations:
  arithmetic: float
weights:
  bits: 4
  block_size: 32
