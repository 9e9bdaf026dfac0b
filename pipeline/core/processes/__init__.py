"""The one way to run work in another process: see `Child`."""

from pipeline.core.processes.child import send
from pipeline.core.processes.parent import Child, ChildDiedError, ChildError, ChildTimeoutError

__all__ = ["Child", "ChildDiedError", "ChildError", "ChildTimeoutError", "send"]
