"""Finds anything in a saved graph's JSON that torch would run as code.

torch evaluates shape expressions, imports the modules that a container names, calls whichever
function a node names, and writes names into the Python source of `forward`.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

import sympy
from torch.utils._sympy import functions as torch_functions

_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized|quantized_decomposed|torchao|torchvision)"
    r"\.(?!(from_file|save)\.)\w+\.[A-Za-z]\w*"
    r"|torch\.ops\.export\.access_subclass_inner_tensor\.default"  # reads a torchao weight's parts
)
# torch's verifier limits `_operator` and `math` to arithmetic before anything runs.
_FUNCTION = re.compile(
    r"(_operator|math)\.[a-z]\w*|torch\._?sym_\w+|torch\.ops\.higher_order\."
    r"(cond|while_loop|map_impl|scan|associative_scan|wrap_with_(set_grad_enabled|autocast))"
)
_WORD = re.compile(r"\w*")
_INPUT_KEY = re.compile(r"[\w .\-/]*")
_PATH = re.compile(r"[^\"'\\\x00-\x1f]*")  # a module's or tensor's path, which torch puts in quotes
_OTHER = re.compile(r"[\w.+<=-]*")
_SYMBOL = re.compile(r"[a-z]{1,3}\d+|true|false|oo|int_oo")
_PATTERNS = {
    "as_operator": _OPERATOR,
    **dict.fromkeys(("name", "as_name", "forward_arg_names"), _WORD),
    **dict.fromkeys(("fqn", "parameter_name", "buffer_name", "tensor_constant_name"), _PATH),
}
# These never run: metadata, strings that are quoted where used, and guards, which we parse.
_INERT = ("metadata", "as_string", "as_strings", "guards_code")
# In these mappings and the `*_values` tables the file chooses the keys, so keys are checked too.
_BY_NAME = ("as_string_to_argument", "range_constraints", "treespec_namedtuple_fields")


def code_in(item: Any, key: str = "") -> Iterator[str]:
    """Yields each piece of text that is not known to be plain data."""
    if isinstance(item, dict):
        if key == "nodes" and not _is_operator(item["target"]):
            yield item["target"]
        is_by_name = key.endswith("_values") or key in _BY_NAME
        for name, value in item.items():
            if is_by_name:
                yield from code_in(name, "fqn" if key in _BY_NAME[1:] else "name")
                yield from code_in(value)
            elif name not in _INERT:
                yield from code_in(value, name)
    elif isinstance(item, list):
        for value in item:
            yield from code_in(value, key)
    elif isinstance(item, str) and not _is_plain(item, key):
        yield item


def _is_operator(target: str) -> bool:
    return bool(_OPERATOR.fullmatch(target) or _FUNCTION.fullmatch(target))


def _is_plain(text: str, key: str) -> bool:
    if key == "expr_str":
        return _is_arithmetic(ast.parse(text, mode="eval").body)
    if key in ("in_spec", "out_spec"):
        return _is_plain_container(json.loads(text)[1], is_input=key == "in_spec")
    return bool(_PATTERNS.get(key, _OTHER).fullmatch(text))


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Name(name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(_, operand):
            return _is_arithmetic(operand)
        case ast.BinOp(left, _, right):
            return _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name(name), arguments, keywords):
            # Any other sympy class would evaluate a string.
            match arguments:
                case [ast.Constant(str(text))] if name in ("Symbol", "Float"):
                    arguments = [] if re.fullmatch(r"\w+|[\d.e+-]+", text) else arguments
            kind = getattr(torch_functions, name, None) or getattr(sympy, name, None)
            parts = (*arguments, *(keyword.value for keyword in keywords))
            is_sympy = isinstance(kind, type) and issubclass(kind, sympy.Basic)
            return is_sympy and all(map(_is_arithmetic, parts))
    return False


def _is_plain_container(spec: dict[str, Any], is_input: bool) -> bool:
    """Rejects enums and defaultdicts, which torch loads by importing the module in their
    context."""
    context = spec["context"]
    if spec["type"] != "collections.namedtuple":  # its context is a registered name
        context = json.loads(context) if isinstance(context, str) else context
    return _are_keys(context, is_input) and all(
        _is_plain_container(child, is_input) for child in spec["children_spec"]
    )


def _are_keys(context: Any, is_input: bool) -> bool:
    if isinstance(context, list):
        return all(_are_keys(key, is_input) for key in context)
    if isinstance(context, str):
        return not is_input or bool(_INPUT_KEY.fullmatch(context))
    return not isinstance(context, dict)
