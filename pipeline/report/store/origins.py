"""What a run's figures were measured on, and whether two runs had the same."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from pipeline.report.store.files import Report

Config = dict[str, Any]

_NO_PART_OF_THE_SAMPLES = ("kind", "model", "batch_size", "factory", "path", "calibration_path")


class Samples(BaseModel):
    """Describes one stage's data. A fact that the report omits is None, and never differs."""

    sha256: str | None = None
    files: list[str] | None = None  # their hashes
    source: Any = None
    options: dict[str, Any] | None = None
    seed: int | None = None  # set only if it picks or makes the samples
    count: Any = None
    shapes: Any = None
    chosen: list[int] | None = None

    def difference(self, other: Samples) -> str | None:
        """Why figures on these samples cannot be compared with figures on the others."""
        causes = {
            "count": "the number of samples",
            "chosen": "the choice of the worst samples",
        }
        if self.sha256 and other.sha256:  # the samples themselves, wherever they came from
            causes["sha256"] = "the samples' hash"
        else:
            is_hashed = self.files and other.files
            causes |= {"files": "its file's hash"} if is_hashed else {"source": "its source"}
            causes["shapes"] = "the samples' shape"
            causes["options"] = "the way it is read"
            causes["seed"] = "the seed that picks the samples"
        for name, cause in causes.items():
            one, two = getattr(self, name), getattr(other, name)
            if one is not None and two is not None and one != two:
                return f"different data: {cause} differs"
        return None


class Machine(BaseModel):
    processor: str | None = None
    cpus: int | None = None
    processor_flags: list[str] | None = None

    def difference(self, other: Machine) -> str | None:
        """How the machines differ. Cloud processors share names, so flags and cores count too."""
        for name, one in self:
            two = getattr(other, name)
            if one is None or two is None or one == two:
                continue
            if name == "processor_flags":
                flags = ", ".join(sorted({*one} ^ {*two}))
                return f"different hardware: only one processor has {flags}"
            return f"different hardware: {one} against {two}{' cores' * (name == 'cpus')}"
        return None


def stage_options(config: Config | None, stage: Any) -> Config:
    stages = (config or {}).get("stages")
    options = stages.get(stage) if isinstance(stages, dict) and isinstance(stage, str) else None
    return options if isinstance(options, dict) else {}


def samples_of(report: Report, config: Config | None, stage: str) -> Samples:
    """The samples that an analysis ran on, or that `tune` held out."""
    written, summary = stage_options(config, stage), report.results[stage].summary
    count = summary.get("samples")
    found = Samples(
        count=count.get("holdout") if isinstance(count, dict) else count,
        chosen=sorted(summary["sample_indices"]) if summary.get("sample_indices") else None,
    )
    loader = written.get("holdout") or written.get("data")
    if config is None or not isinstance(loader, str) or loader not in report.results:
        return found
    options, entry = stage_options(config, loader), report.manifest.inputs.get(loader, {})
    if options.get("path") is None and not _target(options.get("factory")):
        options = {**(config.get("data") or {}), **options}
    factory = entry.get("factory", options.get("factory"))
    found.sha256 = entry.get("sha256")
    hashes = list((entry.get("files") or {}).values())
    found.files = sorted(hashes) if all(hashes) and not factory else None
    found.source = factory or options.get("path")
    found.options = {
        key: value
        for key, value in options.items()
        if value is not None
        and key not in _NO_PART_OF_THE_SAMPLES
        and (key, value) != ("split", "all")
    }
    is_drawn = factory or "split" in found.options
    found.seed = config.get("seed") if is_drawn else None
    found.shapes = list(report.results[loader].summary.get("shapes", {}).values())
    return found


def _target(factory: Any) -> Any:
    return factory.get("_target_") if isinstance(factory, dict) else factory


def machine_of(report: Report) -> Machine:
    return Machine.model_validate(report.manifest.environment)


def model_inputs(report: Report) -> dict[str, dict[str, Any]]:
    kinds = report.manifest.kinds
    return {key: it for key, it in report.manifest.inputs.items() if kinds.get(key) == "load_model"}


def comparable(old: Config, new: Config) -> tuple[Config, Config]:
    """Two entries of `inputs`, without their `sha256` if the hashes are of different versions."""
    if old.get("sha256_version") == new.get("sha256_version"):
        return old, new
    one, two = ({k: v for k, v in it.items() if not k.startswith("sha256")} for it in (old, new))
    return one, two


def networks_of(report: Report) -> list[Any]:
    """Which models the run is about. A new checkpoint for the same factory is the same network."""
    return [
        entry.get("factory") or PurePath(entry.get("path") or "").name
        for entry in model_inputs(report).values()
    ]
