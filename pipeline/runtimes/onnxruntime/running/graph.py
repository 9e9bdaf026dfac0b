"""Starts a session and reads the graph that it really runs, with each node under its layer's
name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.core import scratch
from pipeline.core.errors import InputError
from pipeline.models.layer_graph import Member
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import Role
from pipeline.runtimes.file_nodes import own_layers
from pipeline.runtimes.onnxruntime.running.origins import Tags, find_origins, served_nodes
from pipeline.runtimes.onnxruntime.running.roles import read_roles
from pipeline.runtimes.onnxruntime.sessions import (
    CPU,
    assigned_nodes,
    profile_into,
    run_session,
    setup_of,
    start_session,
)

_OPTIMIZED_SIDE_FILE = "session.optimized_model_external_initializers_file_name"
_CANNOT_BE_SAVED = "compiled nodes"


@dataclass(eq=False)
class RunNode:
    """A node that really runs."""

    node: ir.Node
    name: str  # as the runtime calls it when it runs the file itself
    role: Role
    sources: list[ir.Node]  # the nodes of the file whose work it does
    provider: str | None
    # The layer calls that it computes, or that a conversion serves. The last one names the layer.
    members: tuple[Member, ...] = ()

    @property
    def scope(self) -> Scope:
        return Scope.of(self.members)

    @property
    def kernel(self) -> str:
        """The operator, with the layout where that makes it another kernel: `nchwc.Conv`."""
        is_blocked = self.node.domain.endswith(".nchwc") and self.role != "conversion"
        return f"nchwc.{self.node.op_type}" if is_blocked else self.node.op_type


@dataclass
class RunGraph:
    session: Any  # its inputs have the file's names, and its outputs are in the file's order
    # The optimised graph. None if a provider compiles its part, which cannot be inspected. `nodes`
    # are then the file's own nodes, all with the role `other`.
    file: OnnxFile | None
    nodes: list[RunNode]  # in running order. A subgraph's nodes follow the node that holds it
    tags: Tags
    folder: Path  # for scratch files

    @cached_property
    def by_name(self) -> dict[str | None, RunNode]:
        """The nodes by the names that the session and its profile use."""
        return {item.node.name: item for item in reversed(self.nodes)}

    @cached_property
    def file_order(self) -> dict[ir.Node, int]:
        return {source: number for number, source in enumerate(self.tags.nodes)}

    def run(self, feed: Mapping[str, Any]) -> None:
        try:
            run_session(self.session, [output.name for output in self.session.get_outputs()], feed)
        except InputError as error:
            raise InputError(self.tags.untagged(str(error))) from error


@contextmanager
def running(
    model: OnnxModel,
    threads: int | None = None,
    profile: bool = False,
    adjust: Callable[[Any], None] | None = None,
) -> Iterator[RunGraph]:
    """`adjust` may change the SessionOptions before the session starts."""
    if model.is_large:
        model.unload()
    tags = Tags(model.file, model.written_graph)
    with scratch.folder() as name:
        folder = Path(name)

        def start(saved_as: Path | None) -> Any:
            def prepare(options: Any) -> None:
                if profile:
                    profile_into(folder, options)
                if saved_as is not None:
                    options.add_session_config_entry(_OPTIMIZED_SIDE_FILE, "weights")
                    options.optimized_model_filepath = str(saved_as)
                if adjust is not None:
                    adjust(options)

            try:
                return start_session(tags.file, model.device, threads, setup_of(model), prepare)
            except InputError as error:
                raise InputError(tags.untagged(str(error))) from error

        path, file = folder / "optimized.onnx", None
        try:
            session = start(path)
            file = OnnxFile(onnx.load(path, load_external_data=False), path)
        except InputError as error:
            if _CANNOT_BE_SAVED not in str(error):
                raise
            session = start(None)
        yield RunGraph(session, file, _read_nodes(file, tags, session), tags, folder)


def _read_nodes(file: OnnxFile | None, tags: Tags, session: Any) -> list[RunNode]:
    run = list((file or tags.file).editable().graph.all_nodes())
    inserted = {node for node in run if tags.node_in(node.name) is None}
    roles: Mapping[ir.Node, Role] = (
        read_roles(run, inserted) if file else dict.fromkeys(run, "other")
    )
    origins, providers = find_origins(run, roles, tags), _providers(session, tags)
    layers = own_layers(origins, tags.nodes)
    served = served_nodes(roles, [node for node in run if layers[node]])
    found: dict[ir.Node, RunNode] = {}
    for node in run:
        named = (tags.node_in(node.name), *origins[node])
        provider = next((providers[source] for source in named if source in providers), None)
        name = tags.untagged(node.name)
        found[node] = RunNode(node, name, roles[node], origins[node], provider, layers[node])
    for node, item in found.items():
        if neighbour := found.get(served.get(node)):  # type: ignore[arg-type]
            item.members = item.members or neighbour.members
            item.provider = item.provider or neighbour.provider
    return list(found.values())


def _providers(session: Any, tags: Tags) -> dict[ir.Node, str]:
    """Providers take their nodes before most fusions, and no fusion joins two providers."""
    if session.get_providers() == [CPU]:
        return dict.fromkeys(tags.nodes, CPU)
    return {node: own for name, own in assigned_nodes(session) if (node := tags.node_in(name))}
