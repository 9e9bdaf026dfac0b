"""Gives each module of an eager model its path, and separates the quantizers from the layers."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn
from torch.fx import GraphModule

from pipeline.models.state import is_quantizer
from pipeline.models.torch_ao import modules as ao


class Layout:
    """The paths of a model's modules.

    `source_paths` are the float model's paths. A wrapper that is not among them, such as a
    QuantWrapper, is skipped, and the module inside it takes the wrapper's path.
    """

    def __init__(self, root: nn.Module, source_paths: Collection[str] | None = None) -> None:
        self.root = root
        self.paths: dict[nn.Module, str] = {}  # every module, by its first path
        self.modules: dict[str, nn.Module] = {}  # the modules that are not part of a quantizer
        self.quantizers: dict[str, nn.Module] = {}
        self.graphs: dict[str, GraphModule] = {}
        self._source_paths = source_paths
        self._wrapped_paths: set[str] = set()  # the paths as they would be with the wrappers
        # FX fusion also puts a shared ReLU inside a fused group. Groups are visited last, so that
        # the ReLU keeps its original path.
        self._parts: list[tuple[nn.Module, str, bool]] = [(root, "", False)]
        for part in self._parts:  # the list grows during the loop
            self._add(*part)

    def stored_names(self) -> dict[int, str]:
        """The name of each parameter and buffer, by its id."""
        names: dict[int, str] = {}
        for module, path in self.paths.items():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    names.setdefault(id(tensor), join(path, name))
        return names

    def traced_path(self, graph_path: str, relative: str) -> str:
        """The path of a module that an FX graph names, even if tracing removed the module
        itself."""
        path = graph_path
        for name in relative.split("."):
            path = path if join(path, name) in self._wrapped_paths else join(path, name)
        return path

    def owner(self, path: str) -> str:
        """The torch.ao layer that a module is part of, or else the module itself."""
        return next((p for p in ancestors(path) if p in self.modules and self._is_unit(p)), path)

    def _is_unit(self, path: str) -> bool:
        return ao.is_layer(self.modules[path]) or ao.is_functional(self.modules[path])

    def _add(self, module: nn.Module, path: str, hidden: bool) -> None:
        if module in self.paths:
            return
        self.paths[module] = path
        wrapped = None if hidden else self._wrapped(module, path)
        if is_quantizer(module) and not hidden:
            self.quantizers[path] = module
        hidden = hidden or is_quantizer(module)
        if not hidden and wrapped is None:
            self.modules[path] = module
        if wrapped is not None:
            self._wrapped_paths.add(join(path, wrapped))
        if isinstance(module, GraphModule):
            self.graphs[path] = module
        renamed = {} if hidden else self._renumbered(module, path, wrapped)
        for name, child in module.named_children():
            is_placeholder = ao.is_functional(module) and not is_quantizer(child)
            own_path = path if name == wrapped else join(path, renamed.get(name, name))
            part = child, own_path, hidden or is_placeholder
            if ao.is_layer(module):
                self._parts.append(part)
            else:
                self._add(*part)

    def _wrapped(self, module: nn.Module, path: str) -> str | None:
        """If the module is only a wrapper, the name of the child that it wraps."""
        known = self._source_paths
        if known is None or ao.is_layer(module):
            return None
        children = dict(module.named_children())
        working = [
            n for n, child in children.items() if not (ao.is_stub(child) or is_quantizer(child))
        ]
        if len(working) != 1:
            return None
        has_stubs = any(map(ao.is_stub, children.values()))
        inner = [name for name, _ in children[working[0]].named_modules() if name]
        as_it_is, unwrapped = (
            sum(join(base, name) in known for name in inner)
            for base in (join(path, working[0]), path)
        )
        if join(path, working[0]) in known:  # it may match by chance, as a Sequential's numbers do
            return working[0] if has_stubs and unwrapped > as_it_is else None
        return working[0] if has_stubs or unwrapped else None

    def _renumbered(self, module: nn.Module, path: str, wrapped: str | None) -> dict[str, str]:
        """Restores the source's numbers in a Sequential into which stubs were inserted."""
        known, children = self._source_paths, module._modules
        stubs = [name for name, child in module.named_children() if ao.is_stub(child)]
        if known is None or not stubs or not all(map(str.isdigit, stubs)):
            return {}
        apart = {name: f"stub{name}" for name in stubs}
        if wrapped is not None:
            return apart
        working = [name for name in children if name.isdigit() and name not in stubs]
        in_source = {n for n in range(len(children)) if join(path, str(n)) in known}
        if in_source != set(range(len(working))):
            return {}
        return apart | {name: str(number) for number, name in enumerate(working)}


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def ancestors(path: str) -> list[str]:
    """The paths of a module's ancestors, starting with the root's empty path."""
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"
