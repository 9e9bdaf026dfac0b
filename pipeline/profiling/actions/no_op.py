"""The profiler to pass where none is wanted."""

from __future__ import annotations

from pipeline.core.results import Result
from pipeline.profiling.actions.base import Profiler


class NoOpProfiler(Profiler):
    """Records and writes nothing, but refuses the same mistakes as the others."""

    kind = "no_op"

    def measure(self, action: str) -> None:
        return None

    def result(self) -> Result:
        return Result(kind=self.kind)

    def summary(self) -> str:
        return ""

    def describe(self) -> None:
        return None
