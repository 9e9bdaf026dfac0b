"""What the stages that bring a model or data into a run have in common."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from pipeline.core.configs.fields import ExistingFile, UserCode
from pipeline.core.errors import InputError, with_home
from pipeline.stages.base import Context, Stage

# Arguments of the built-in factories that an entry gives beside `factory`, for a short command
# line: model.name=... stands for model.factory.name=...
_SHORT_KEYS = {
    "pipeline.models.hub.timm": ("name",),
    "pipeline.models.hub.huggingface": ("name",),
    "pipeline.data.random_input.random_input": ("shape", "dtype", "samples", "high"),
}


class Source(Stage):
    factory: UserCode | None = None
    path: ExistingFile | None = None

    @model_validator(mode="before")
    @classmethod
    def _pass_on_short_keys(cls, options: Any) -> Any:
        factory = options.get("factory") if isinstance(options, Mapping) else None
        if not isinstance(factory, str | Mapping):
            return options
        factory = {"_target_": factory} if isinstance(factory, str) else factory
        keys = _SHORT_KEYS.get(str(factory.get("_target_")), ())
        arguments = {key: value for key, value in options.items() if key in keys}
        if not arguments:
            return options
        rest = {key: value for key, value in options.items() if key not in keys}
        return {**rest, "factory": {**arguments, **factory}}

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.factory is None and self.path is None:
            group = self.source_group
            raise InputError(
                f"needs a `factory` or a `path`, such as {group}.factory=... or {group}.path=..."
            )
        return self

    @property
    def _given_path(self) -> str | None:
        return self.path

    @property
    def _file(self) -> Path | None:
        return None if self._given_path is None else with_home(self._given_path)

    def _inputs(self, context: Context) -> dict[str, Any]:
        """Seeds the generators for the factory, and returns the source for the manifest."""
        from pipeline.stages.seeding import seed_everything

        # The run's seed and not the stage's: two stages that call one factory must get the same
        # samples to split, or the same random weights to compare.
        seed_everything(context.seed)
        path = None if self._file is None else str(self._file.resolve())
        return {"factory": self.factory, "path": path, "given_path": self._given_path}
