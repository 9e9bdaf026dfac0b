"""The eager form: any `nn.Module`, observed through hooks while it really runs.

`watch` observes a run, `record` stores it, `structure` turns the record into steps, and `alignment`
names the steps after the float model. `taps` reads and replaces tensors in later runs.
"""

from pipeline.models.eager.model import EagerModel

__all__ = ["EagerModel"]
