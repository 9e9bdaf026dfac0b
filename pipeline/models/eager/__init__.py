"""The eager form: any `nn.Module`, seen through hooks while it really runs.

`watch` sees a run, `record` writes it down, `structure` makes steps of that, and `alignment`
names them after the float source. `taps` reads and replaces tensors in later runs.
"""

from pipeline.models.eager.model import EagerModel

__all__ = ["EagerModel"]
