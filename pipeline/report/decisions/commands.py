"""Builds commands to paste, from the command line that made a report."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.redaction import MASK
from pipeline.core.results import Row
from pipeline.report.formats import printable
from pipeline.report.store.files import read_config, read_manifest
from pipeline.report.store.manifest import FROM_PYTHON
from pipeline.report.store.origins import stage_options
from pipeline.report.store.report import Report

SECRET_VARIABLE = "QUANTSCOPE_SECRET"
# These options say what a stage is for in one experiment, and do not describe the model or data.
_ROLE_OPTIONS = ("kind", "model", "split", "limit", "default_limit", "calibration_size", "note")
_ROOT_DEFAULTS = {"task": "auto", "metrics": [], "output_root": "outputs"}
_OF_THE_MACHINE = ("output_root", "threads", "runtime", "device", "cache", "cache_dir")
_BARE_WORD = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII)


def rerun(report: Report, *changes: str, without: Collection[str] = (), sweep: bool = False) -> str:
    """The report's own command with `changes`, less the overrides of the keys in `without`."""
    kept = [it for it in report.manifest.overrides if not _is_under(it, without)]
    return _joined([*_start(report), *["-m"] * (sweep or report.is_sweep)], kept, changes)


def on_another_model(report: Report, *changes: str) -> str:
    """A new command that keeps only the user's overrides for this machine."""
    kept = [it for it in report.manifest.overrides if _is_under(it, _OF_THE_MACHINE)]
    return _joined(_start(report, with_root=False), changes, kept)


def in_experiment(report: Report, experiment: str, model: str | None, *changes: str) -> str | None:
    """Runs a built-in experiment on the float source of `model`, with the same data.

    Returns None where the report has no float source that could be quantized.
    """
    config, kinds = read_config(report.folder) or {}, report.manifest.kinds
    loaded = (it for it in kinds if report.is_given(it))
    source = report.path_to(model)[0] if model else next(loaded, None)
    if source is None or report.is_quantized(source):
        return None
    # Overrides of a user's own root config, such as a stored one, do not apply to the built-in.
    has_root = _start(report) != _start(report, with_root=False)
    dropped = ["experiment", "name", "stages", "models", "limits.model", "profiler"]
    added = [setting(k, config[k]) for k, it in _ROOT_DEFAULTS.items() if config.get(k, it) != it]
    for group, own in (("model", stage_options(config, source)), ("data", _data(report, config))):
        own = {key: it for key, it in own.items() if key not in _ROLE_OPTIONS and it is not None}
        if (is_whole := "path" in own or "factory" in own) or has_root:
            own = own if is_whole else (config.get(group) or {}) | own
            dropped.append(group)
            added.append(f"{group}=custom")
        added += [setting(f"++{group}.{key}", it) for key, it in own.items() if it is not None]
    kept = [it for it in report.manifest.overrides if not (has_root or _is_under(it, dropped))]
    first = f"+experiment={experiment}"
    return _joined(_start(report, with_root=False), [first, *kept], [*added, *changes])


def with_recipe_override(report: Report, model: str | None, override: Row | None) -> str | None:
    """Adds the override to the recipe that made `model`. None if no stage here quantized it."""
    makers = (it for it in report.path_to(model or "") if report.manifest.kinds.get(it) != "tune")
    made = {it: report.results[it].summary for it in makers if it in report.results}
    stage = next((it for it in made if made[it].get("recipe") and not report.is_given(it)), None)
    if stage is None or override is None:
        return None
    config = read_config(report.folder) or {}
    if stage_options(config, stage).get("recipe"):  # it may be a name, which takes no more keys
        recipe = made[stage]["recipe"]
        recipe = recipe | {"overrides": [*recipe.get("overrides", []), override]}
        return rerun(report, setting(f"++stages.{stage}.recipe", recipe))
    earlier = (config.get("recipe") or {}).get("overrides") or []
    return rerun(report, setting("++recipe.overrides", [*earlier, override]))


def with_more_samples(report: Report, stage: str, used: int, wanted: int) -> str | None:
    """Raises the limit on the samples that `stage` reads. None if no limit held them back."""
    config = read_config(report.folder) or {}
    loader = stage_options(config, stage).get("data")
    own = stage_options(config, loader)
    limit = own.get("limit") or (config.get("data") or {}).get("limit") or own.get("default_limit")
    return rerun(report, f"++stages.{loader}.limit={wanted}") if limit == used else None


def with_layer_errors(report: Report, stage: str, *models: str) -> str:
    """Adds a stage that compares the layers of two models, on the data that `stage` read."""
    needs, kinds = report.manifest.needs.get(stage, ()), report.manifest.kinds
    data = next((it for it in needs if kinds.get(it) == "load_data"), None)
    added = {"kind": "featuremap_similarity", "models": list(models), "data": data}
    return rerun(report, setting("++stages.lost_where", added))


def as_call(command: str) -> str:
    """A command that names an experiment, as a call of `run`. Any other is for a cell's shell."""
    if command.startswith(f"{FROM_PYTHON}("):
        return command
    _, *words = shlex.split(command)
    words = words[2:] if words[:2] == ["-m", "pipeline"] else words
    for word in (it for it in words if it.startswith("+experiment=")):
        arguments = [word.partition("=")[2], *(it for it in words if it != word)]
        return f"{FROM_PYTHON}({', '.join(map(repr, arguments))})"
    return f"!{command}"


def setting(key: str, value: Any) -> str:
    return f"{key}={_in_hydras_grammar(value)}"


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_in_hydras_grammar(it)}" for k, it in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydras_grammar, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    from hydra.core.override_parser.types import Quote, QuotedString  # slow, and seldom needed

    return value if _BARE_WORD.fullmatch(value) else QuotedString(value, Quote.double).with_quotes()


def _data(report: Report, config: dict[str, Any]) -> dict[str, Any]:
    """The options of the data that was scored, with any other file that was calibrated on."""

    def read_by(*kinds: str) -> Iterator[dict[str, Any]]:
        stages = (it for kind in kinds for it in report.of_kind(kind))
        return (stage_options(config, stage_options(config, it).get("data")) for it in stages)

    loaders = (stage_options(config, it) for it in report.of_kind("load_data"))
    own = next(read_by("evaluate"), None) or next(loaders, {})
    other = next(read_by("calibrate", "quantize"), {}).get("path")
    return {"calibration_path": other if other != own.get("path") else None} | own


def _start(report: Report, with_root: bool = True) -> list[str]:
    """The program and its flags. A job has those of its sweep."""
    words = report.manifest.command
    if report.is_job and not words:
        with suppress(InputError):
            words = read_manifest(report.folder.parents[1]).command
    if not with_root and any(it.startswith(("--config-name=", "--config-path=")) for it in words):
        words = [it for it in words if not it.startswith("--config-")]
    return words or ["quantscope"]


def _key(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def _is_under(override: str, keys: Collection[str]) -> bool:
    return any(f"{_key(override)}.".startswith(f"{key}.") for key in keys)


def _joined(start: Sequence[str], overrides: Sequence[str], changes: Sequence[str]) -> str:
    """A report holds no secret, so the command reads each one from a numbered variable."""
    changed, numbers = set(map(_key, changes)), count(1)
    words = [*(it for it in overrides if _key(it) not in changed), *changes]

    def variable(_: re.Match[str]) -> str:
        return f"${{oc.env:{SECRET_VARIABLE}_{next(numbers)}}}"

    line = shlex.join([*start, *(re.sub(re.escape(MASK), variable, it) for it in words)])
    # A run from Python gets a call, since a shell cannot reach the code of a notebook.
    return printable(as_call(line) if start[0] == FROM_PYTHON else line)
