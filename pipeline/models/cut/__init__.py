"""Separates a model's network from post-processing that cannot be exported, such as NMS.

`finding` watches a run to find the place to cut. `network` is the module up to that place, which is
what gets quantized. `parts` runs the code before and after it, and `pairing` adapts models and data
to a cut.
"""
