"""The part of a fingerprint that is code.

The user's code counts with its bytecode, its source file and every value that it names. Installed
code counts with its name and its file, since the versions of all packages are in every key.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch._ops import OperatorBase, OpOverloadPacket

from pipeline.cache.files import NoFingerprintError
from pipeline.cache.user_code import is_installed

if TYPE_CHECKING:
    from pipeline.cache.values import Fingerprint

_KNOWN_OPERATORS = {"aten", "prims", "higher_order", "quantized", "quantized_decomposed", "torchao"}
_LOOKS_UP_BY_TEXT = {"getattr", "globals", "vars", "eval", "exec", "__dict__"}
_IMPORT = dis.opmap["IMPORT_NAME"]
_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_WRAPPERS = (property, staticmethod, classmethod, functools.cached_property)


def add_code(into: Fingerprint, value: Any) -> bool:
    """False if the value is no code."""
    if isinstance(value, type):
        _add_class(into, value)
    elif isinstance(value, types.FunctionType):
        _add_function(into, value)
    elif isinstance(value, types.MethodType):
        into.add(("method", value.__func__, value.__self__))
    elif isinstance(value, _WRAPPERS):
        into.add((type(value).__name__, *_wrapped(value)))
    elif isinstance(value, types.ModuleType):
        if _note_module(into, value):
            into.add_named(_public(vars(value)))
    elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        owner = value.__self__
        into.add(("built in", value.__qualname__))
        _note_module(into, owner) if isinstance(owner, types.ModuleType) else into.add(owner)
    elif isinstance(value, _DESCRIPTORS):
        into.add(("descriptor", value.__name__))
    elif isinstance(value, OperatorBase | OpOverloadPacket):
        into.add(("operator", operator_name(value)))
    else:
        return False
    return True


def operator_name(operator: Any) -> str:
    """Its path below `torch.ops`."""
    name = str(operator) if "." in str(operator) else f"{operator.namespace}.{operator.name()}"
    if name.partition(".")[0] not in _KNOWN_OPERATORS:
        raise NoFingerprintError(f"the code of the custom operator {name} cannot be seen")
    return name


def _add_class(into: Fingerprint, cls: type) -> None:
    into.add(("class", cls.__module__, cls.__qualname__, cls.__bases__))
    module = sys.modules.get(cls.__module__)
    is_users = module is None or _note_module(into, module)
    if is_users or (cls.__module__ in ("abc", "types") and not hasattr(module, cls.__name__)):
        into.add(type(cls))
        into.add_named({n: item for n, item in vars(cls).items() if _is_behaviour(n, item)})
    else:
        is_made_on_the_spot = "<locals>" in cls.__qualname__ or not hasattr(module, cls.__name__)
        members = vars(cls).items()
        patches = {name: item for name, item in members if _is_users_function(item)}
        properties = {name: item for name, item in members if isinstance(item, property)}
        into.add_named(patches | properties if is_made_on_the_spot else patches)


def _add_function(into: Fingerprint, function: types.FunctionType) -> None:
    code = function.__code__
    into.add(("function", function.__module__, code.co_qualname))
    into.add_named(dict(zip(code.co_freevars, map(_held, function.__closure__ or ()), strict=True)))
    if is_installed(code.co_filename):
        into.add_local(code.co_firstlineno)  # lambdas share one name
        return
    # Not the source alone: Python runs its old bytecode after an edit of the same size and time.
    blocks = list(_blocks(code))
    into.add_local([Path(code.co_filename).name, *map(_instructions, blocks)])
    if file := function.__globals__.get("__file__"):
        into.user_files.add(Path(file))
    into.add((function.__defaults__, function.__kwdefaults__, _public(vars(function))))
    names = list(dict.fromkeys(name for block in blocks for name in block.co_names))
    texts = [item for block in blocks for item in block.co_consts if isinstance(item, str)]
    into.texts.update(texts, (str(Path(code.co_filename).parent / text) for text in texts))
    namespace = _imported_inside(function, blocks) | function.__globals__
    named = _add_reachable(into, namespace, names + texts, {id(function.__globals__)})
    # Whoever reads it: the name may be handed to a helper.
    texts += [item for item in named if isinstance(item, str)]
    into.add({text: os.environ[text] for text in texts if _is_variable(text)})


def _imported_inside(function: types.FunctionType, blocks: list[types.CodeType]) -> dict[str, Any]:
    """The user's modules that its own import statements bring in, under the names that they use."""
    package = (function.__globals__.get("__package__") or "").split(".")
    parents = [package[:length] for length in range(len(package) + 1)]  # for a relative import
    found = {}
    for block in (block for block in blocks if _IMPORT in block.co_code[::2]):
        for name in (it.argval for it in dis.get_instructions(block) if it.opcode == _IMPORT):
            for path in (".".join(filter(None, (*parent, name))) for parent in parents):
                file = getattr(sys.modules.get(path), "__file__", None)
                if isinstance(file, str) and not is_installed(file):
                    found[name] = sys.modules[path]
    return found


def _add_reachable(
    into: Fingerprint, namespace: dict[str, Any], names: list[str], entered: set[int]
) -> list[Any]:
    """What a function with these names in it can read, here and in the user's other modules."""
    entered.add(id(namespace))
    found = _public(namespace)
    if _LOOKS_UP_BY_TEXT.isdisjoint(names):
        found = {name: found[name] for name in names if name in found}
    values = {n: item for n, item in found.items() if not isinstance(item, types.ModuleType)}
    into.add_named(values)
    reached = list(values.values())
    for module in (item for name, item in found.items() if name not in values):
        if _note_module(into, module):
            if id(vars(module)) not in entered:
                reached += _add_reachable(into, vars(module), names, entered)
        else:
            own = vars(module)
            into.add_named({name: own[name] for name in names if _is_users_function(own.get(name))})
    return reached


def _note_module(into: Fingerprint, module: types.ModuleType) -> bool:
    """Returns whether it is the user's."""
    into.add(("module", module.__name__))
    file = vars(module).get("__file__")
    if not isinstance(file, str):
        folders = vars(module).get("__path__") or ()  # a package with no __init__.py
        return module.__name__ == "__main__" or not all(map(is_installed, folders))
    if not is_installed(file):
        into.user_files.add(Path(file))
        return True
    if file.endswith(".py") and Path(file).is_file():
        into.installed_files.add(Path(file))
    return False


def _is_users_function(item: Any) -> bool:
    if not isinstance(item, types.FunctionType):
        return False
    file = item.__code__.co_filename
    return not (file.startswith("<") or is_installed(file))


def _is_behaviour(name: str, item: Any) -> bool:
    """Python's own notes on a class are not, and some of them appear only with use."""
    is_note = name.startswith("__") and name.endswith("__")
    return name != "_abc_impl" and (
        not is_note or isinstance(item, (types.FunctionType, *_WRAPPERS))
    )


def _is_variable(text: str) -> bool:
    return text.isascii() and text in os.environ


def _public(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in namespace.items() if not name.endswith("__")}


def _wrapped(wrapper: Any) -> list[Any]:
    return [getattr(wrapper, name, None) for name in ("fget", "fset", "__func__", "func")]


def _held(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)


def _instructions(block: types.CodeType) -> tuple[Any, ...]:
    constants = [
        sorted(map(repr, item)) if isinstance(item, frozenset) else item
        for item in block.co_consts
        if not isinstance(item, types.CodeType)
    ]
    lines = block.co_firstlineno, block.co_linetable  # a report names them
    return block.co_code, constants, block.co_names, block.co_varnames, lines
