"""`python -m pipeline.dag.reference FILE`: writes the manual's reference from the code."""

from __future__ import annotations

import argparse
import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pipeline import profiling
from pipeline.analysis.placement.facts import FACTS, Kind
from pipeline.analysis.placement.rules import Rule
from pipeline.analysis.placement.target import Target
from pipeline.core.configs.wording import default_words, type_words
from pipeline.core.limits import Limits
from pipeline.dag.settings import Settings
from pipeline.quantize.recipe import Recipe
from pipeline.report import decisions
from pipeline.report.catalogue import CATALOGUE
from pipeline.report.store import schema
from pipeline.report.views.column_help import COLUMN_HELP, IN_ONE_KIND
from pipeline.stages.analyses import Analysis
from pipeline.stages.base import Stage
from pipeline.stages.registry import KINDS
from pipeline.tasks.options import SETTINGS

COMMAND = "python -m pipeline.dag.reference docs/reference.md"

_OPTION_HEADER = ("option", "type", "default", "meaning")
_INTRODUCTION = f"""\
# Reference

<!-- Written from the code. After a change there, run: {COMMAND} -->

[Root keys](#root-keys) · [Stages](#stages) · [Tasks](#tasks) · [Recipe](#recipe) ·
[Target rule file](#target-rule-file) · [Profilers](#profilers) · [Findings](#findings) ·
[Decisions](#decisions) · [Columns](#columns) · [Limits](#limits) · [Report format](#report-format)

Set a root key as `seed=1`, and an option of a stage as `++stages.ID.OPTION=VALUE`.

| type | is |
|---|---|
| stage | The id of another stage, which must give what the table says |
| code | A dotted path, such as `my_net.build`, or a mapping with that path as `_target_` and its arguments |
| device | `cpu`, `cuda`, `cuda:N`, `mps` or `auto` |
| entry | The name of an entry of that config group, the path of a YAML file, or a mapping that merges over the group's entry |"""  # noqa: E501
_ABOUT_ANALYSES = """\
Every kind is also [a Python function](python.md). A kind that gives only a report is an analysis.
With `optional: true`, it is dropped when a stage that it names is dropped. All take these:"""


def reference() -> str:
    blocks = [
        _INTRODUCTION,
        "## Root keys",
        inspect.cleandoc(Settings.__doc__ or ""),
        _table(("key", *_OPTION_HEADER[1:]), _rows(Settings)),
        "## Stages",
        _table(("kind", "gives", "what it is"), map(_overview, KINDS)),
        _ABOUT_ANALYSES,
        _table(_OPTION_HEADER, _stage_rows(Analysis)),
        *(block for kind in KINDS for block in _section(kind)),
        "## Tasks",
        "Give a task settings as in `'task={name:binary,threshold:0.3}'`. See also [each task's "
        "metrics](methods.md#task-scores).",
        *(block for name in SETTINGS for block in _task_section(name)),
        "## Recipe",
        "The defaults are those of the recipe `default`. See [Quantize](quantize.md).",
        _table(_OPTION_HEADER, _nested_rows(Recipe)),
        *_target_section(),
        "## Profilers",
        inspect.cleandoc(profiling.__doc__ or ""),
        "## Decisions",
        inspect.cleandoc(decisions.__doc__ or ""),
        "## Findings",
        "Within a severity, a report lists them in this order.",
        _table(
            ("code", "title", "severity", "raised when"),
            ((f"`{code}`", *entry) for code, entry in CATALOGUE.items()),
        ),
        "## Columns",
        "These are the page's tooltips. See also [how figures are computed](methods.md).",
        _table(("column", "meaning"), _column_rows()),
        "## Limits",
        inspect.cleandoc(Limits.__doc__ or ""),
        _table(("key", "meaning"), ((row[0], row[-1]) for row in _rows(Limits))),
        "## Report format",
        schema.OVERVIEW,
        _stored_fields(),
    ]
    return "\n\n".join(blocks) + "\n"


def _overview(kind: str) -> tuple[str, ...]:
    stage = KINDS[kind]
    gives = "a model" if stage.source_group == "model" else str(stage.gives)
    purpose = inspect.cleandoc(stage.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
    return f"[`{kind}`](#{kind})", gives, _required(purpose, f"{stage.__name__}'s docstring")


def _section(kind: str) -> Iterator[str]:
    """After its first paragraph, a stage's docstring has its details and limits."""
    stage = KINDS[kind]
    common = list(_stage_rows(Analysis)) if issubclass(stage, Analysis) else []
    yield f"### `{kind}`"
    yield inspect.cleandoc(stage.__doc__ or "")
    yield _table(_OPTION_HEADER, (row for row in _stage_rows(stage) if row not in common))


def _task_section(name: str) -> Iterator[str]:
    settings = SETTINGS[name]
    yield f"### `task={name}`"
    yield inspect.cleandoc(_required(settings.__doc__, f"{settings.__name__}'s docstring"))
    if settings.model_fields:
        yield _table(("setting", *_OPTION_HEADER[1:]), _rows(settings))


def _stage_rows(stage: type[Stage]) -> Iterator[tuple[str, ...]]:
    fields = {name: field for name, field in stage.model_fields.items() if name != "kind"}
    for name in sorted(fields, key=lambda name: not fields[name].is_required()):
        option, takes, default, meaning = _row(stage, name, fields[name])
        if name in stage.takes:
            takes = f"{'stages' if takes.startswith('list') else 'stage'}: {stage.takes[name]}"
        elif name in stage.group_options:
            takes = "entry"
            default = "the group's"
        yield option, takes, default, meaning


def _target_section() -> Iterator[str]:
    yield "## Target rule file"
    yield inspect.cleandoc(Target.__doc__ or "")
    yield _table(("key", *_OPTION_HEADER[1:]), _nested_rows(Target))
    yield "### Rules"
    yield inspect.cleandoc(Rule.__doc__ or "")
    yield _table(("key", *_OPTION_HEADER[1:]), _rows(Rule))
    for kind in get_args(Kind):
        facts = (f"`{name}` ({it.label})" for name, it in FACTS.items() if it.kind == kind)
        yield f"These facts are each {kind}: {', '.join(facts)}."


def _nested_rows(options: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in options.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _rows(type(field.default), f"{name}.")
        else:
            yield _row(options, name, field)


def _rows(options: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, ...]]:
    return (_row(options, prefix + name, field) for name, field in options.model_fields.items())


def _row(owner: type[BaseModel], name: str, field: FieldInfo) -> tuple[str, ...]:
    meaning = _required(field.description, f"the description of {owner.__name__}'s `{name}`")
    return f"`{name}`", type_words(field), default_words(field), meaning


def _column_rows() -> Iterator[tuple[str, str]]:
    """Columns with the same meaning share a row."""
    names: dict[str, list[str]] = {}
    for name in sorted({*COLUMN_HELP, *(own for _, own in IN_ONE_KIND)}):
        others = (f"In `{kind}`: {it}" for (kind, own), it in IN_ONE_KIND.items() if own == name)
        meaning = ". ".join(filter(None, (COLUMN_HELP.get(name), *others)))
        names.setdefault(meaning, []).append(f"`{name}`")
    return ((", ".join(own), meaning) for meaning, own in names.items())


def _stored_fields() -> str:
    """A list of the objects in the stored files' JSON Schemas, each with its fields."""
    objects = {}
    for file in schema.FILES:
        objects[f"`{file}.json`"] = root = json.loads(schema.schema_text(file))
        for name, field in root["properties"].items():
            if "properties" in (own := field.get("additionalProperties", field)):
                objects[f"`{name}`"], root["properties"][name] = own, {}
        objects |= root["$defs"]
    lines = []
    for title, own in objects.items():
        fields = {f"`{name}`": it.get("description") for name, it in own["properties"].items()}
        plain = ", ".join(name for name, meaning in fields.items() if not meaning)
        lines.append(f"- **{title}**. {own['description']} It has {plain}.")
        lines += (f"  - {name}: {meaning}" for name, meaning in fields.items() if meaning)
    return "\n".join(lines)


def _required(text: str | None, what: str) -> str:
    if not text:
        raise ValueError(f"the reference needs {what}")
    return text


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join((head, "|---" * len(header) + "|", *body))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m pipeline.dag.reference", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.parse_args(arguments).file.write_text(reference(), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
