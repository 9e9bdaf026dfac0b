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
from pipeline.analysis.placement.rules import Conditions, Rules
from pipeline.core import configs
from pipeline.core.errors import InputError, did_you_mean
from pipeline.quantize.recipe import Activations, Weights

# A row of a provider's table. One row has a dot in place of the colon: `ai.onnx.ReduceSum`.
_ROW = re.compile(r"^\|\s*([\w.]+)[:.](\w+)\s*\|", re.MULTILINE)


def _with_empty_rules(operators: Any) -> Any:
    """A bare `Relu:`, or a plain list of operators, means that they have no rules."""
    if isinstance(operators, list) and all(isinstance(name, str) for name in operators):
        return {name: [] for name in operators}
    if isinstance(operators, Mapping):
        return {name: [] if rules is None else rules for name, rules in operators.items()}
    return operators


Operators = Annotated[dict[str, Rules], BeforeValidator(_with_empty_rules)]


Allowed = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Quantization(configs.Options):
    """The limits that a target puts on the recipe."""

    activations: Allowed = Field(
        default_factory=dict,
        description="The values that each of the recipe's `activations` options may have, as in "
        "`{symmetric: [true]}`. The first value replaces a default that is not allowed, and any "
        "other value is refused",
    )
    weights: Allowed = Field(default_factory=dict, description="The same for `weights`")
    linear_weights: dict[Literal["symmetric", "per_channel"], bool] = Field(
        default_factory=dict, description="Settings that the weights of linears always get"
    )
    operators: list[str] | None = Field(
        None, description="The operators without weights that may compute on integers. Null: all"
    )

    @field_validator("activations", "weights")
    @classmethod
    def _are_options(cls, allowed: Allowed, info: ValidationInfo) -> Allowed:
        group = Weights if info.field_name == "weights" else Activations
        for option, value in ((name, it) for name, values in allowed.items() for it in values):
            configs.parse(group, {option: value}, "recipe")
        return allowed


class Target(configs.Options):
    """Pass a file's path as `target=chips/tiny.yaml`, or save it as `configs/target/tiny.yaml` and
    use `--config-dir configs target=tiny`. To extend another target, begin the file with
    `defaults: [bpu_bayes, _self_]`. Your lists then replace that target's lists.

    An operator counts for the first of `cpu`, `accelerator`, `on_request` and `not_integrated` that
    names it. `QLinearConv` and the like count as their float operator unless they are listed.
    Unknown keys, facts and attributes are refused. A misspelt operator is pointed out in the reason
    of the operator that it misses, or refused if it would otherwise go unnoticed.

    When you quantize for a target, dynamic quantization and weights in blocks are refused. Weights
    keep to the range that cannot saturate on x86, so `recipe=full_range` is finer on the chip. QNN
    and NNAPI get a batch of 1, unless the float file is fixed at another size.
    """

    name: str = Field(description="The name shown in reports")
    description: str = Field("", description="What the hardware is")
    source: str = Field("", description="Where the limits are published")
    example: bool = Field(False, description="Whether its findings are only `info`")
    opset: PositiveInt | None = Field(
        None,
        description="The last ONNX opset that the lists cover. A newer operator is then a warning, "
        "not an error",
    )
    provider: bool = Field(False, description="Whether it is an execution provider of onnxruntime")
    onnxruntime_table: str | None = Field(
        None,
        description="The file in onnxruntime's `tools/mobile_helpers` that lists the operators. "
        "`accelerator` then only adds rules, and `provider` is implied",
    )
    computes_in: Literal["int8", "int16", "float16", "as_written"] = Field(
        "int8", description="The type that the compiler gives to float tensors"
    )
    fixes_input_shapes: bool = Field(
        True,
        description="Whether dynamic input axes are fixed at the data's lengths. The batch axis "
        "always is",
    )
    takes_open_axes: bool = Field(
        False, description="Whether accelerated operators may read an axis that stays dynamic"
    )
    note: str = Field("", description="Text to show with every result")

    limits: Rules = Field(default_factory=list, description="Rules for every accelerated operator")
    cpu: list[str] = Field(default_factory=list, description="Operators that run on the CPU")
    accelerator: Operators = Field(description="Accelerated ONNX operators, each with its rules")
    on_request: Operators = Field(
        default_factory=dict, description="The same, for operators that `opt_in` must name"
    )
    not_integrated: list[str] = Field(
        default_factory=list,
        description="Operators that the vendor lists for the CPU but has no kernel for yet",
    )
    unlisted: Literal["cpu", "unsupported"] = Field(
        "unsupported", description="What happens to any other operator"
    )

    removed: list[str] = Field(
        default_factory=lambda: ["Dropout"], description="Operators that only pass their input on"
    )
    folded_into: dict[str, list[str]] = Field(
        default_factory=dict,
        description="For an operator, the operators that absorb it when it is their only reader",
    )
    int32_outputs: dict[str, Conditions] = Field(
        default_factory=dict,
        description="Operators that write int32 at the end of a partition, each with conditions as "
        "in `when`",
    )
    notes: dict[str, str] = Field(
        default_factory=dict,
        description="For an operator, text to add to the reason why it is not accelerated",
    )
    quantization: Quantization = Quantization()

    @field_validator("onnxruntime_table")
    @classmethod
    def _is_shipped(cls, table: str | None) -> str | None:
        if table is not None:
            _read_table(table)
        return table

    @property
    def is_provider(self) -> bool:
        """A provider of onnxruntime takes the file node by node, while a compiler rewrites it.

        A provider's partition count can differ from that of onnxruntime's `usability_checker`. Here
        the rules apply too, work on constants is left out, and an If or a Loop is placed whole.
        """
        return self.provider or self.onnxruntime_table is not None

    @property
    def computes_in_integers(self) -> bool:
        return self.computes_in.startswith("int")

    @property
    def listed(self) -> set[str]:
        return {*self.cpu, *self.accelerator, *self.on_request, *self.not_integrated}

    def accelerates(self, op_type: str, domain: str = "") -> bool:
        """Case is ignored in a provider's table, since MLProgram's table spells ArgMax as
        `Argmax`."""
        if (table := self.onnxruntime_table) is None:
            return op_type in self.accelerator
        return (domain or "ai.onnx", op_type.lower()) in _read_table(table)


def load_target(target: str | os.PathLike[str] | Target | Mapping[str, Any]) -> Target:
    """Load a target from a built-in name, the path of a rule file, or the rules themselves."""
    where, values = "target", target
    if isinstance(target, str | os.PathLike):
        where, values = (
            f"{os.fspath(target)}: target",
            configs.read_entry("target", os.fspath(target)),
        )
    loaded = configs.parse(Target, values, where)
    # A rule on a misspelt attribute would never apply. This is not a validator, because it needs
    # onnx, which config checks must not import.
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
    """Whether `name` is a typo for `op_type`: wrong case, two letters swapped, or a letter dropped
    or doubled.

    A looser match would be wrong, since a data sheet may list `Rsqrt` or `Relu6`, which ONNX lacks.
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
    """The attribute names of each ONNX operator, in any opset."""
    import onnx  # imported late, to keep config checks fast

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
        hint = (
            did_you_mean(table, files)
            or "Install a build of onnxruntime that has `tools/mobile_helpers`."
        )
        raise InputError(f"the installed onnxruntime ships no table '{table}'. {hint}")
    rows = _ROW.findall(files[table].read_text(encoding="utf-8"))
    if not rows:
        raise InputError(f"{files[table]} lists no operators in a format that quantscope can read")
    return frozenset((domain, op_type.lower()) for domain, op_type in rows)
