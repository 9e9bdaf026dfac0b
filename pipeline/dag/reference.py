"""`python -m pipeline.dag.reference FILE`: writes the manual's reference from the code."""

from __future__ import annotations

import argparse
import inspect
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from pipeline import profiling
from pipeline.analysis.placement.facts import FACTS
from pipeline.analysis.placement.rules import Rule
from pipeline.analysis.placement.target import Target
from pipeline.core.configs import files
from pipeline.core.configs.groups import BUILT_IN
from pipeline.core.configs.wording import default_words, type_words
from pipeline.core.limits import Limits
from pipeline.dag import host_lock
from pipeline.dag.settings import Settings
from pipeline.quantize.recipe import Recipe
from pipeline.report import decisions, writing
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

| to look up | see |
|---|---|
| What to run | [Experiments](#experiments), and the [stages](#stages) that they consist of |
| What to set | [Root keys](#root-keys), [shared options](#shared-options), [tasks](#tasks), [recipe](#recipe), [limits](#limits), [target rule file](#target-rule-file) |
| What a report says | [Decisions](#decisions), [findings](#findings), [columns](#columns), [report format](#report-format) |
| How a run behaves | [Sharing a host](#sharing-a-host), [runs that end early](#runs-that-end-early), [profilers](#profilers) |

Set a root key as `seed=1`, and an option of a stage as `++stages.ID.OPTION=VALUE`.
In the tables, "Null:" says what happens if an option is not set. These types have a special meaning:

| type | is |
|---|---|
| stage | The id of another stage, which must give what the table says |
| code | A dotted path, such as `my_net.build`, or a mapping with that path as `_target_` and its arguments |
| device | `cpu`, `cuda`, `cuda:N`, `mps` or `auto` |
| entry | The name of an entry of that config group, the path of a YAML file, or a mapping that merges over the group's entry |"""  # noqa: E501
_ABOUT_STAGES = """\
Every kind is also [a Python function](python.md). A kind that gives only a report is an analysis.
If you drop a stage, any analysis of it that has `optional: true` is dropped too."""
_ABOUT_SHARED = (
    "Every analysis takes `models` and `data`. Each stage lists the others that it takes."
)


def reference() -> str:
    shared = _shared_rows()
    blocks = [
        _INTRODUCTION,
        "## Experiments",
        _table(("name", "purpose", "data and model ids", "analysis ids"), _experiment_rows()),
        "## Root keys",
        _about(Settings),
        _table(("key", *_OPTION_HEADER[1:]), _rows(Settings)),
        "## Stages",
        _table(("kind", "gives", "what it is"), map(_overview, KINDS)),
        _ABOUT_STAGES,
        "### Shared options",
        _ABOUT_SHARED,
        _table(_OPTION_HEADER, [*_stage_rows(Analysis), *shared]),
        *(block for kind in KINDS for block in _section(kind, shared)),
        "## Tasks",
        "Give a task settings as in `'task={name:binary,threshold:0.3}'`. See also [each task's "
        "metrics](methods.md#task-scores).",
        *(block for name in SETTINGS for block in _task_section(name)),
        "## Recipe",
        _about(Recipe),
        _table(_OPTION_HEADER, _nested_rows(Recipe)),
        "## Limits",
        _about(Limits),
        _table(("key", "meaning"), ((row[0], row[-1]) for row in _rows(Limits))),
        *_target_section(),
        f"## Decisions\n\n{_about(decisions)}",
        "## Findings",
        "Within a severity, a report lists them in this order.",
        _table(
            ("code", "title", "severity", "raised when"),
            ((f"`{code}`", *entry) for code, entry in CATALOGUE.items()),
        ),
        "## Columns",
        "These are the page's tooltips. See also [how figures are computed](methods.md).",
        _table(("column", "meaning"), _column_rows()),
        f"## Report format\n\n{schema.OVERVIEW}",
        _stored_fields(),
        f"## Sharing a host\n\n{_about(host_lock)}",
        f"## Runs that end early\n\n{_about(writing)}",
        f"## Profilers\n\n{_about(profiling)}",
    ]
    return "\n\n".join(blocks) + "\n"


def _about(owner: object) -> str:
    return inspect.cleandoc(_required(owner.__doc__, f"the docstring of {owner}"))


def _experiment_rows() -> Iterator[tuple[str, ...]]:
    for file in sorted(BUILT_IN.glob("experiment/*.yaml")):
        kinds = {name: it["kind"] for name, it in files.read_yaml(file)["stages"].items()}
        analyses = [name for name in kinds if issubclass(KINDS[kinds[name]], Analysis)]
        yield (
            f"`{file.stem}`",
            files.read_text(file).splitlines()[1].removeprefix("# "),
            ", ".join(f"`{name}`" for name in kinds if name not in analyses),
            ", ".join(f"[`{name}`](#{kinds[name]})" for name in analyses),
        )


def _shared_rows() -> list[tuple[str, ...]]:
    """The options that three or more stages describe alike, unless they are required."""
    counts = Counter(row for stage in KINDS.values() for row in _stage_rows(stage))
    return sorted(row for row, count in counts.items() if count > 2 and row[2] != "required")


def _overview(kind: str) -> tuple[str, ...]:
    stage = KINDS[kind]
    gives = "a model" if stage.source_group == "model" else str(stage.gives)
    purpose = _about(stage).partition("\n\n")[0].replace("\n", " ")
    return f"[`{kind}`](#{kind})", gives, purpose


def _section(kind: str, shared: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """After its first paragraph, a stage's docstring has its details and limits."""
    stage = KINDS[kind]
    common = list(_stage_rows(Analysis)) if issubclass(stage, Analysis) else []
    yield f"### `{kind}`"
    yield _about(stage)
    rows, limits = [row for row in _stage_rows(stage) if row not in common], list(_rows(Limits))
    if own := [row for row in rows if row not in shared and row not in limits]:
        yield _table(_OPTION_HEADER, own)
    for link, others in ("[shared options](#shared-options)", shared), ("[goals](#limits)", limits):
        if names := [row[0] for row in rows if row in others]:
            yield f"It takes these {link}: {', '.join(names)}."


def _task_section(name: str) -> Iterator[str]:
    settings = SETTINGS[name]
    yield f"### `task={name}`"
    yield _about(settings)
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
    yield _about(Target)
    yield _table(("key", *_OPTION_HEADER[1:]), _nested_rows(Target))
    yield "### Rules"
    yield _about(Rule)
    yield _table(("key", *_OPTION_HEADER[1:]), _rows(Rule))
    facts = ((f"`{name}`", it.kind or "any", it.label) for name, it in sorted(FACTS.items()))
    yield _table(("fact", "is", "meaning"), facts)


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
