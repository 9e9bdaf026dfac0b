"""A target's rule file."""

from __future__ import annotations

import importlib.util
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, field_validator

from pipeline.analysis.placement.facts import ATTRIBUTE
from pipeline.analysis.placement.rules import Conditions, Rule
from pipeline.core import configs
from pipeline.core.errors import InputError, did_you_mean
from pipeline.quantize.recipe import Activations, Weights

# Of a provider's table. One has a dot where the others have a colon: `ai.onnx.ReduceSum`.
_ROW = re.compile(r"^\|\s*([\w.]+)[:.](\w+)\s*\|", re.MULTILINE)


def _with_empty_rules(operators: Any) -> Any:
    """A bare `Relu:`, or a plain list of operators, means that they have no rules."""
    if isinstance(operators, list) and all(isinstance(name, str) for name in operators):
        return {name: [] for name in operators}
    if isinstance(operators, Mapping):
        return {name: [] if rules is None else rules for name, rules in operators.items()}
    return operators


Operators = Annotated[dict[str, list[Rule]], BeforeValidator(_with_empty_rules)]


Allowed = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Quantization(configs.Options):
    """The values that a recipe's options may have. The first replaces a default that is not one."""

    activations: Allowed = Field(default_factory=dict)
    weights: Allowed = Field(default_factory=dict)
    linear_weights: dict[Literal["symmetric", "per_channel"], bool] = Field(default_factory=dict)
    operators: list[str] | None = None  # without weights, that it has in integers. None: all

    @field_validator("activations", "weights")
    @classmethod
    def _are_options(cls, allowed: Allowed, info: ValidationInfo) -> Allowed:
        group = Weights if info.field_name == "weights" else Activations
        for option, value in ((name, it) for name, values in allowed.items() for it in values):
            configs.parse(group, {option: value}, "recipe")
        return allowed


class Target(configs.Options):
    name: str
    description: str = ""
    source: str = ""
    example: bool = False  # the user did not choose it, so what it refuses is no fault
    opset: PositiveInt | None = None  # the last that its lists cover
    provider: bool = False  # of onnxruntime, as one with a table always is
    onnxruntime_table: str | None = None  # lists its operators; `accelerator` only adds rules
    computes_in: Literal["int8", "int16", "float16", "as_written"] = "int8"
    fixes_input_shapes: bool = True
    takes_open_axes: bool = False  # of those that it does not fix
    note: str = ""  # shown with every result

    limits: list[Rule] = Field(default_factory=list)  # for every accelerated operator
    # An operator that is listed twice counts for the first of these four.
    cpu: list[str] = Field(default_factory=list)
    accelerator: Operators
    on_request: Operators = Field(default_factory=dict)
    not_integrated: list[str] = Field(default_factory=list)
    unlisted: Literal["cpu", "unsupported"] = "unsupported"

    removed: list[str] = Field(default_factory=lambda: ["Dropout"])
    folded_into: dict[str, list[str]] = Field(default_factory=dict)
    int32_outputs: dict[str, Conditions] = Field(default_factory=dict)
    notes: dict[str, str] = Field(default_factory=dict)  # why an operator is not accelerated
    quantization: Quantization = Quantization()

    @field_validator("onnxruntime_table")
    @classmethod
    def _is_shipped(cls, table: str | None) -> str | None:
        if table is not None:
            _read_table(table)
        return table

    @property
    def is_provider(self) -> bool:
        """A provider of onnxruntime takes the file node by node, where a compiler rewrites it."""
        return self.provider or self.onnxruntime_table is not None

    @property
    def computes_in_integers(self) -> bool:
        return self.computes_in.startswith("int")

    @property
    def listed(self) -> set[str]:
        return {*self.cpu, *self.accelerator, *self.on_request, *self.not_integrated}

    def accelerates(self, op_type: str, domain: str = "") -> bool:
        """In a table case is ignored, since MLProgram's spells ArgMax as `Argmax`."""
        if (table := self.onnxruntime_table) is None:
            return op_type in self.accelerator
        return (domain or "ai.onnx", op_type.lower()) in _read_table(table)


def load_target(target: str | os.PathLike[str] | Target | Mapping[str, Any]) -> Target:
    """From a built-in name, the path of a rule file, or the rules themselves."""
    where, values = "target", target
    if isinstance(target, str | os.PathLike):
        where, values = (
            f"{os.fspath(target)}: target",
            configs.read_entry("target", os.fspath(target)),
        )
    loaded = configs.parse(Target, values, where)
    # A misspelt attribute would never break its rule. A validator could not import onnx.
    known = {"": set[str]().union(*_attributes().values()), **_attributes()}
    by_operator = ("", loaded.limits), *loaded.accelerator.items(), *loaded.on_request.items()
    for op_type, rules in (item for item in by_operator if item[0] in known):
        facts = (name for rule in rules for name in (rule.fact, *rule.when))
        for key in (name.removeprefix(ATTRIBUTE) for name in facts if name.startswith(ATTRIBUTE)):
            if key not in known[op_type]:
                owner = f"{op_type} has no" if op_type else "no ONNX operator has an"
                hint = did_you_mean(key, known[op_type])
                raise InputError(
                    f"{where} {loaded.name}: {owner} attribute '{key}'. {hint}".strip()
                )
    return loaded


def is_slip_for(name: str, op_type: str) -> bool:
    """Wrong case, two letters swapped, or one dropped or doubled.

    No more than that, since a data sheet may well list `Rsqrt` or `Relu6`, which ONNX lacks.
    """
    if name == op_type or name in _attributes():
        return False
    word = op_type.lower()
    slips = {word}
    for n in range(len(word)):
        before, letter, after = word[:n], word[n], word[n + 1 :]
        slips |= {before + after, before + after[:1] + letter + after[1:], word[: n + 1] + word[n:]}
    return name.lower() in slips


@cache
def _attributes() -> dict[str, set[str]]:
    """Of each ONNX operator, in any opset."""
    import onnx  # not while a config is checked

    found: dict[str, set[str]] = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        found[schema.name] |= set(schema.attributes)
    return dict(found)


@cache
def _read_table(table: str) -> frozenset[tuple[str, str]]:
    """The domain and the lower-case name of each operator."""
    spec = importlib.util.find_spec("onnxruntime")  # found, not imported: its tools import torch
    assert spec is not None and spec.origin is not None
    folder = Path(spec.origin).parent / "tools" / "mobile_helpers"
    files = {file.name: file for file in folder.glob("*.md")}
    if table not in files:
        hint = did_you_mean(table, files) or "Install a build of it that has its mobile helpers."
        raise InputError(f"the installed onnxruntime ships no table '{table}'. {hint}")
    rows = _ROW.findall(files[table].read_text(encoding="utf-8"))
    if not rows:
        raise InputError(f"{files[table]} lists no operators in a form that is known here")
    return frozenset((domain, op_type.lower()) for domain, op_type in rows)
