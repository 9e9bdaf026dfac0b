"""What the stages that bring a model or data into a run have in common."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from pipeline.errors import InputError
from pipeline.stages.base import Context, ExistingFile, Stage, UserCode


class Source(Stage):
    factory: UserCode | None = None
    path: ExistingFile | None = None

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.factory is None and self.path is None:
            group = self.source_group
            raise InputError(
                f"needs a `factory` or a `path`, such as {group}.factory=... or {group}.path=..."
            )
        return self

    def _inputs(self, context: Context) -> dict[str, Any]:
        """Seeds the generators for the factory, and returns what the manifest says of it."""
        from pipeline.stages.seeding import seed_everything

        # The run's seed and not the stage's: two stages that call one factory must get the same
        # samples to split, or the same random weights to compare.
        seed_everything(context.seed)
        path = None if self.path is None else str(Path(self.path).expanduser().resolve())
        return {"factory": self.factory, "path": path}
