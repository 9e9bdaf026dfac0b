"""The root key `profiler`: which profiler to put on which stages."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, NonNegativeInt, PositiveInt

from pipeline.core import configs, plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.device_names import DeviceName
from pipeline.profiling.ops.events import Preset
from pipeline.stages.base import Stage


def _as_list(ids: Any) -> Any:
    return [ids] if isinstance(ids, str) else ids


class ProfilerChoice(configs.Options):
    """A subclass's other fields go to the profiler. Null leaves one at the profiler's default."""

    target: ClassVar[str | None] = None
    needs: ClassVar[str | None] = None

    kind: str
    stages: Annotated[list[str] | None, BeforeValidator(_as_list)] = None

    def require_stages(self, ids: Collection[str], sound: Mapping[str, Stage]) -> None:
        """Checks the chosen stage ids. `sound` holds only the stages whose options are valid."""
        problems = []
        for stage_id in self.stages or []:
            if stage_id not in ids:
                problems.append(f"no stage '{stage_id}'. {did_you_mean(stage_id, ids)}")
            elif stage_id in sound and sound[stage_id].measures_time:
                problems.append(
                    f"'{stage_id}' measures time, which a profiler would distort. Leave it out; "
                    "+experiment=profile shows where a model's time goes."
                )
        if problems:
            raise InputError("\n".join(f"profiler.stages: {problem}" for problem in problems))

    def covers(self, stage_id: str, stage: Stage) -> bool:
        return not stage.measures_time if self.stages is None else stage_id in self.stages

    def arguments(self, device: str) -> dict[str, Any]:
        """The profiler's arguments, for a stage that runs on `device`."""
        return self.model_dump(exclude={"kind", "stages"}, exclude_none=True)


class _CpuMemory(ProfilerChoice):
    target = "pipeline.profiling.CpuMemoryProfiler"

    children: bool | None = None
    reset_peaks: bool | None = True  # once for each stage, before any of its code runs


class _GpuMemory(ProfilerChoice):
    target = "pipeline.profiling.GpuMemoryProfiler"

    device: DeviceName | None = None
    snapshots: bool | None = True
    history: PositiveInt | None = None
    reset_peaks: bool | None = True

    def arguments(self, device: str) -> dict[str, Any]:
        return {"device": device, **super().arguments(device)}


class _Memray(ProfilerChoice):
    target = "pipeline.profiling.MemrayProfiler"
    needs = "memray.Tracker"

    min_bytes: NonNegativeInt | None = None
    small_objects: bool | None = False  # tracing a model allocates hundreds of millions
    native: bool | None = None


class _Torch(ProfilerChoice):
    target = "pipeline.profiling.TorchProfiler"

    preset: Preset | None = None
    shapes: bool | None = None
    flops: bool | None = None
    memory: bool | None = None
    stacks: bool | None = None
    gzip: bool | None = None


class _UsersOwn(ProfilerChoice):
    model_config = ConfigDict(extra="allow")


KINDS: dict[str, type[ProfilerChoice]] = {
    "cpu_memory": _CpuMemory,
    "gpu_memory": _GpuMemory,
    "memray": _Memray,
    "torch": _Torch,
}


def choose_profiler(entry: Any) -> ProfilerChoice | None:
    """`entry` is null, a kind, or a mapping of `kind`, `stages` and that kind's options."""
    entry = {"kind": entry} if entry is None or isinstance(entry, str) else entry
    if not isinstance(entry, Mapping):
        raise InputError(f"profiler: should be a kind or a mapping, not {entry!r}")
    kind = entry.get("kind")
    if kind is None and all(value is None for value in entry.values()):
        return None
    if not isinstance(kind, str):
        raise InputError(f"profiler.kind: is required. {did_you_mean('', KINDS)}")
    if kind not in KINDS and "." not in kind:
        raise InputError(f"profiler.kind: unknown kind '{kind}'. {did_you_mean(kind, KINDS)}")
    choice = configs.parse(KINDS.get(kind, _UsersOwn), dict(entry), "profiler")
    if needed := choice.needs if kind in KINDS else kind:
        try:
            plugins.require_module(needed)
        except InputError as error:
            raise InputError(f"profiler.kind: {error}") from None
    return choice
