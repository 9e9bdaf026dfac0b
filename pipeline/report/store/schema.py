"""The JSON Schemas of the stored files. The files in `schemas/` are this module's output."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from pipeline.core.results import Result
from pipeline.report.store.manifest import SCHEMA, Manifest

# Each file's model, with the keys that every release has written.
FILES: dict[str, tuple[type[BaseModel], list[str]]] = {
    "manifest": (Manifest, ["name", "status", "stages", "environment", "inputs"]),
    "result": (Result, ["kind", "summary", "tables", "findings"]),
}
OVERVIEW = f"""\
A report's data is its `manifest.json`, and a `result.json` for each stage that has a result. Both
carry `schema`, now {SCHEMA}. Every release reads all earlier formats. A format can gain new
fields, so ignore those that you do not know. NaN and infinity are stored as null. A result's
`shown_samples` are in `shown_samples.json`. Each table is also a CSV file, in which null is an
empty cell, and text that a spreadsheet would run as a formula starts with an apostrophe.
`quantscope report schema manifest` (or `result`) prints the JSON Schema.

The summary of a stage that scores has `task`, `task_reason` and `task_settings`. `sweep.json` has
the format of a result. Its table names the task's `score`, and gives `score_low`, `score_high`,
`score_reference_value`, `score_drop` with its interval, and `score_change` in words."""


def _or_null(kind: str, **more: Any) -> dict[str, Any]:
    return {"type": [kind, "null"], **more}


_TEXT = {"type": "string"}
# The models hold these as plain mappings. All their keys are optional, and more may be added.
_ENVIRONMENT = {
    **dict.fromkeys(("python", "host", "platform", "machine", "processor"), _TEXT),
    **dict.fromkeys(("cpus", "threads", "memory_bytes"), _or_null("integer")),
    "packages": {"type": "object", "additionalProperties": _or_null("string")},
    "variables": {
        "type": "object",
        "description": "Numbers and switches that the config read",
    },
    "git": _or_null("object", properties={"commit": _TEXT, "dirty": _or_null("boolean")}),
    **dict.fromkeys(
        ("processor_flags", "devices", "onnxruntime_providers"), _or_null("array", items=_TEXT)
    ),
    "gpus": _or_null(
        "array", items={"type": "object", "properties": {"name": _TEXT, "driver": _TEXT}}
    ),
    **dict.fromkeys(("cuda", "rocm"), _or_null("string")),
}
_INPUT = {
    "factory": {"type": ["string", "object", "null"]},
    **dict.fromkeys(("path", "given_path", "sha256_reason"), _or_null("string")),
    "sha256": _or_null("string", description="A hash of the weights and code, or of the samples"),
    "sha256_version": {"type": "integer", "description": "The hashing method. 1 if absent"},
    "files": _or_null(
        "object", additionalProperties=_or_null("string"), description="Each file's SHA-256"
    ),
}


class _Generator(GenerateJsonSchema):
    """Leaves out redundant titles, and whatever differs between releases of pydantic."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        found = super().dict_schema(schema)
        return {key: value for key, value in found.items() if value is not True}


def schema_text(name: str) -> str:
    model, required = FILES[name]
    body = model.model_json_schema(schema_generator=_Generator)
    properties = {"schema": {"const": SCHEMA}, **body["properties"]}
    if model is Manifest:
        about = "The machine and software of the run."
        properties["environment"] |= {"description": about, "properties": _ENVIRONMENT}
        entry = {"type": "object", "description": "The source of each loaded model and data set."}
        properties["inputs"]["additionalProperties"] = entry | {"properties": _INPUT}
    head = {
        "$schema": _Generator.schema_dialect,
        "title": f"quantscope {name}.json, format {SCHEMA}",
    }
    rest = {key: value for key, value in body.items() if key not in ("title", "$defs")}
    own = {"properties": properties, "required": ["schema", *required], "$defs": body["$defs"]}
    return json.dumps(head | rest | own, indent=1) + "\n"
