"""Reads the shape guards that `torch.export` recorded, and writes ours into a program."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
import torch.utils._pytree as pytree
from torch.export import ExportedProgram
from torch.export.exported_program import _convert_guards_to_code
from torch.fx import Graph, GraphModule

from pipeline.core.errors import InputError
from pipeline.models.graph.nodes import gives_tensors
from pipeline.models.graph.program import is_dynamic
from pipeline.models.guards import interpret

_LENGTH = re.compile(r"L((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")


def noted_guards(source: ExportedProgram | GraphModule) -> tuple[str, ...]:
    """The guards on the shapes of tensor inputs. Many only choose a memory layout, and are
    harmless."""
    if isinstance(source, ExportedProgram):
        module, texts = source.module(check_guards=False), source._guards_code
    else:
        module, texts = source, _convert_guards_to_code(_inputs_alone(source))
    positions = _positions(module)

    def length(found: re.Match[str]) -> str:
        keys = re.findall(r"\w+", found[1])
        # torch puts the name of a `**kwargs` before its keys.
        position = positions.get("_".join(keys), positions.get("_".join(keys[1:])))
        return found[0] if position is None else f"inputs[{position}].shape[{found[2]}]"

    guards = []
    for guard in dict.fromkeys([*(_LENGTH.sub(length, text) for text in texts), *_ranges(module)]):
        with suppress(InputError):  # it tests a stride, or an input that is not a tensor
            interpret(guard, lambda *_: 0)
            guards.append(guard)
    return tuple(guards)


def guards_added(before: ExportedProgram, after: ExportedProgram) -> list[str]:
    """The guards that a pass added when it traced the program again."""
    if set(after._guards_code) <= set(before._guards_code):
        return []
    known = noted_guards(before)
    return [guard for guard in noted_guards(after) if guard not in known]


def stated_guards(source: ExportedProgram | GraphModule) -> tuple[str, ...]:
    """The guards of a graph whose source model is not available to test them on.

    We enforce them as torch does, except for the `!= 1` guards that come from checking whether a
    tensor is contiguous.
    """
    return tuple(guard for guard in noted_guards(source) if not guard.endswith(") != 1"))


def add_guards(program: ExportedProgram, guards: Sequence[str]) -> None:
    """Adds guards to a program, so that plain torch also refuses those shapes in the saved file."""
    paths = list(_paths(program.module(check_guards=False))) if guards else []

    def length(found: re.Match[str]) -> str:
        name, rest = paths[int(found[1])]
        return f"L[{name!r}]{rest}.size()"

    for guard in guards:
        interpret(guard, lambda *_: 0)  # torch will run it, so it must be only arithmetic
        program._guards_code.append(re.sub(r"inputs\[(\d+)\]\.shape", length, guard))


def _inputs_alone(module: GraphModule) -> GraphModule:
    """A graph of only the inputs. torch needs nodes from a single trace, and QAT adds others."""
    graph = Graph()
    graph.output([graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")])
    return GraphModule({}, graph)


def _paths(module: GraphModule) -> Iterator[tuple[str, str]]:
    """For each flat input, the name of its argument and the path within that argument."""
    spec, names = module._in_spec, module.graph._codegen.pytree_info.orig_args  # type: ignore[attr-defined]
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        for path, _ in pytree.tree_flatten_with_path(value)[0]:
            yield name, pytree.keystr(path)


def _positions(module: GraphModule) -> dict[str, int]:
    """Maps each name that a guard may use for an input to its position among the tensor inputs."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), _paths(module), strict=True)
    tensors = [(n, "".join(path)) for n, (node, path) in enumerate(inputs) if gives_tensors(node)]
    return {
        name: position
        for position, (flat, path) in enumerate(tensors)
        for name in ("_".join(re.findall(r"\w+", path)), f"flat_args_{flat}")
    }


def _ranges(module: GraphModule) -> Iterator[str]:
    inputs = filter(gives_tensors, module.graph.find_nodes(op="placeholder"))
    for position, node in enumerate(inputs):
        for axis, length in enumerate(node.meta["val"].shape):
            if isinstance(length, torch.SymInt) and is_dynamic(length):
                assert length.node.shape_env is not None
                bounds = length.node.shape_env.bound_sympy(length.node.expr)
                if bounds.lower > 2:  # export assumes that every length is at least 2
                    yield f"inputs[{position}].shape[{axis}] >= {bounds.lower}"
                if bounds.upper < 2**31:
                    yield f"inputs[{position}].shape[{axis}] <= {bounds.upper}"
