"""Cuts a model whose post-processing no graph can hold, such as a detector with NMS.

`finding` watches a run for the place. `network` is the module up to there, which is what gets
quantized. `parts` runs the code before and after it, and `pairing` fits models and data to a cut.
"""
