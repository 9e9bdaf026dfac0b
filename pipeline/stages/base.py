"""What every stage has in common."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.core import configs
from pipeline.core.errors import InputError
from pipeline.core.limits import Bounds
from pipeline.core.results import Gate, Result
from pipeline.models.runtime_names import require_installed, runtime_of

if TYPE_CHECKING:
    from pipeline.cache.samples import Samples


class Product(Flag):
    """What a stage may produce, judging by the config. An edge is valid if one flag matches."""

    RESULT = auto()
    DATA = auto()
    FLOAT = auto()
    FAKE_QUANTIZED = auto()
    QUANTIZED = auto()
    DEPLOYED = auto()  # in the format of a runtime: ONNX, .xml or .pte
    TORCH = FLOAT | FAKE_QUANTIZED | QUANTIZED
    MODEL = TORCH | DEPLOYED

    def __str__(self) -> str:
        return _WORDS.get(self) or " or ".join(_WORDS[part] for part in self)


_WORDS = {
    Product.RESULT: "only a report",
    Product.DATA: "data",
    Product.FLOAT: "a float torch model",
    Product.FAKE_QUANTIZED: "a fake-quantized model",
    Product.QUANTIZED: "a converted model",
    Product.DEPLOYED: "an ONNX or other deployed model",
    Product.TORCH: "a torch model",
    Product.MODEL: "a model",
}


@dataclass(frozen=True)
class Groups:
    """The chosen entry of each config group, and the folders that hold other entries."""

    entries: Mapping[str, Mapping[str, Any]]
    folders: Sequence[Path] = ()

    def option(self, group: str, own: Any) -> Any:
        """A stage's `recipe` or `target`. A name replaces the entry; a mapping merges over it."""
        if isinstance(own, str):
            return configs.read_entry(group, own, self.folders)
        if group == "target" and isinstance(own, Mapping) and {"name", "accelerator"} <= set(own):
            return own  # a complete target must not inherit the group entry's operators
        if group == "target" and own and isinstance(own, Mapping):
            own = {"example": False, **own}  # a user who edits its rules has chosen this target
        if own is None or isinstance(own, Mapping):
            return configs.merged(self.entries[group], own or {})
        raise InputError(f"should be a name or a mapping, not {own!r}")


@dataclass(frozen=True)
class Context:
    """What the runner hands to a stage."""

    stage_id: str
    written_options: Collection[str]  # the options that are set on the stage, and not by a group
    folder: Path
    seed: int  # the run's seed. The generators are already seeded from it and the stage's id
    device: str
    values: Mapping[str, Any]  # the models and data that it reads, by stage id
    stages: Mapping[str, Stage]
    shared: Callable[[Context], Outcome] | None = None  # shares passes with later analyses
    runtime: Mapping[str, Any] = field(default_factory=lambda: {"name": "onnxruntime"})

    def model(self, stage_id: str) -> Any:
        """That stage's model. It gets the run's runtime, unless the stage names another."""
        model = self.values[stage_id]
        has_own = getattr(self.stages.get(stage_id), "runtime", None)
        return model if has_own else model.with_runtime(runtime_of(self.runtime))


@dataclass
class Outcome:
    result: Result
    value: Any = None
    inputs: dict[str, Any] = field(default_factory=dict)  # what it read from outside the run
    samples: Samples | None = None  # the fingerprint of the data, if the stage loads data


class Stage(configs.Options):
    """A subclass declares its options as fields, and its edges in `takes`."""

    takes: ClassVar[Mapping[str, Product]] = {}
    gives: ClassVar[Product] = Product.RESULT
    # The config group that supplies its default options, and the options that take a group's entry.
    source_group: ClassVar[str | None] = None
    group_options: ClassVar[tuple[str, ...]] = ()
    # Tables that its result has, with no rows, even when an absent device skips it.
    promised_tables: ClassVar[tuple[str, ...]] = ()
    # Whether its figures are times, which other work on the host would spoil.
    measures_time: ClassVar[bool] = False

    kind: str

    @classmethod
    def product(cls, options: Mapping[str, Any]) -> Product:
        """What the stage produces. The options have not been validated yet."""
        return cls.gives

    @classmethod
    def idle_edges(cls, options: Mapping[str, Any]) -> Collection[str]:
        """The edges that the stage does not use with these options, and so does not wait for."""
        return ()

    def is_needless(self, context: Context) -> bool:
        """Whether this stage does not apply to its inputs. Its dependants are then left out too."""
        return False

    def require_runtime(self, context: Context) -> None:
        """Skips a stage that makes a model, if the run deploys to a runtime that is missing."""
        deploys = any(it.gives is Product.DEPLOYED for it in context.stages.values())
        if deploys and self.gives in Product.MODEL and "." not in context.runtime["name"]:
            require_installed(context.runtime["name"])

    def unchecked_goals(self, stage_id: str, reason: str) -> list[Gate]:
        """The goals of a skipped stage, as gates that have failed."""
        if not isinstance(self, Bounds):
            return []
        return [goal.check(stage_id, [], [reason]) for goal in self.each()]

    def run(self, context: Context) -> Outcome:
        raise NotImplementedError
