"""What changed around the figures: config, environment, inputs, stages, gates and findings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.core.results import SEVERITY_RANK, Finding
from pipeline.report.diff.changes import Change
from pipeline.report.store.manifest import Manifest
from pipeline.report.store.migration import migrate_config
from pipeline.report.store.origins import Config, comparable
from pipeline.report.store.report import Report

# These keys only say what is stored and where. They change no figure.
HOUSEKEEPING = ("output_root", "cache", "cache_dir", "cache_limit_gb", "junit", "show_samples")
JUDGING_KEYS = ("name", "fail_on", "limits")  # these change none either, but are listed


def config_changes(old: Config, new: Config) -> list[Change]:
    both = map(migrate_config, (old, new))
    one, two = ({k: v for k, v in own.items() if k not in HOUSEKEEPING} for own in both)
    return list(_changes("", one, two))


def environment_changes(old: Manifest, new: Manifest) -> list[Change]:
    return list(_changes("", old.environment, new.environment))


def input_changes(old: Manifest, new: Manifest) -> list[Change]:
    """One change that several stages share is listed once, under all their ids."""
    found: dict[str, tuple[Change, list[str]]] = {}
    for stage in (stage for stage in old.inputs if stage in new.inputs):
        for change in _changes("", *comparable(old.inputs[stage], new.inputs[stage])):
            if change.key != "given_path":  # `path` says the same
                found.setdefault(repr(change), (change, []))[1].append(stage)
    return [Change(f"{', '.join(ids)}: {it.key}", it.old, it.new) for it, ids in found.values()]


def stage_changes(old: Manifest, new: Manifest) -> list[Change]:
    one, two = (
        {stage: "ok" if it.succeeded else it.status for stage, it in own.stages.items()}
        | dict.fromkeys(own.stages_left, "not run")
        for own in (old, new)
    )
    return list(_changes("", one, two))


def gate_changes(old: Manifest, new: Manifest) -> list[Change]:
    one, two = (
        {it.name: "passed" if it.passed else "failed" for it in own.gates} for own in (old, new)
    )
    return list(_changes("", one, two))


def findings_only_in(report: Report, other: Report, names: Mapping[str, str]) -> list[Finding]:
    """The findings that `other` does not have, most severe first. Their messages are ignored.

    `names` gives a model's id in the other report, where that differs.
    """
    known = {(f.code, f.severity, f.model, f.layer) for f in other.findings}
    own = {
        (f.code, f.severity, names.get(f.model or "", f.model), f.layer): f for f in report.findings
    }
    found = (finding for key, finding in own.items() if key not in known)
    return sorted(found, key=lambda finding: -SEVERITY_RANK[finding.severity])


def _changes(key: str, old: Any, new: Any) -> Iterator[Change]:
    """Yields each changed value. An added stage or a different target is a single change."""
    old, new = _if_set(old), _if_set(new)
    is_stage = key.startswith("stages.") and key.count(".") == 1
    if old == new:
        return
    if key.rpartition(".")[2] == "target" and _name(old) != _name(new):
        yield Change(key, _name(old), _name(new))
    elif all(isinstance(side, dict) or (side is None and not is_stage) for side in (old, new)):
        old, new = old or {}, new or {}
        for name in old | new:
            yield from _changes(f"{key}.{name}" if key else str(name), old.get(name), new.get(name))
    else:
        yield Change(key, old, new)


def _if_set(value: Any) -> Any:
    """Null, `{}` and a missing key all say that nothing is set."""
    if not isinstance(value, dict):
        return value
    own = ((key, _if_set(item)) for key, item in value.items())
    return {key: item for key, item in own if item is not None} or None


def _name(target: Any) -> Any:
    return target.get("name") if isinstance(target, dict) else target
