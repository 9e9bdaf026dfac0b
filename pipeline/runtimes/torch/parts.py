"""Isolates a module of a torch model, or its nodes in a graph, together with its real arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.models.eager import EagerModel
from pipeline.models.eager.fx import Place, PlacedInterpreter, calls_per_run, places
from pipeline.models.graph import nodes
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Key
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.state import frozen, torch_threads
from pipeline.profiling.memory.peak import measure_peak
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.rounds import time_side_by_side
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.profiling.timing.timers import torch_subject
from pipeline.runtimes.parts import NoSuchModuleError, layers_under, require_call, with_helpers
from pipeline.runtimes.readings import Usage
from pipeline.runtimes.torch.memory import TorchModel, bytes_of, tensors_in, weight_bytes


@dataclass(frozen=True)
class ModuleCall:
    module: nn.Module
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def fresh(self) -> partial[Any]:
        """The call, on copies of the arguments."""
        args, kwargs = _copied(self.args, self.kwargs, self.module)
        # A graph's own `__call__` would print a failure, and drop its traceback.
        function = self.module.forward if isinstance(self.module, GraphModule) else self.module
        return partial(function, *args, **kwargs)

    def changes_arguments(self) -> bool:
        """Whether it works in place or fills a cache, so that a second call would differ."""
        call = self.fresh()
        before = tensors_in((call.args, call.keywords))
        versions = [(id(tensor), tensor._version) for tensor in before]
        call()
        return versions != [(id(t), t._version) for t in tensors_in((call.args, call.keywords))]


Part = Callable[[Any, Batch], ModuleCall]  # it can find the module in another process's copy too


def find_part(model: TorchModel, path: str, call: int, batch: Batch) -> Part:
    if not isinstance(model, EagerModel):
        return partial(exported_module, layers_under(model, path, call, batch))
    layout, found = model.layout(), {}
    own_paths = {module: own for own, module in model.module.named_modules()}
    under_every_name = model.module.named_modules(remove_duplicate=False)
    for name, module in (*under_every_name, *layout.modules.items()):
        found[model.name_map(name)] = partial(called_module, own_paths[module], call)
    for graph_path, graph in layout.graphs.items():
        for traced in calls_per_run(places(graph)):
            shared = model.name_map(layout.traced_path(graph_path, traced))
            found[shared] = partial(traced_module, own_paths[graph], traced, call)
    if path not in found:
        raise NoSuchModuleError(path, found)
    return found[path]


def measure_part(
    model: TorchModel, part: Part, batch: Batch, threads: int, budget: Budget
) -> tuple[Timing, Usage]:
    call, launch = part(model, batch), Launch(threads, model.device)
    with (
        torch.inference_mode(False),  # inference tensors do not record that they were written to
        frozen(call.module, fast_attention=True),
        torch_threads(threads),
    ):
        subject = torch_subject([call.fresh()], launch)
        # Each call gets fresh arguments, copied before the clock starts.
        if call.changes_arguments():
            time = subject.timer.time
            subject.timer.time = lambda *_: time(call.fresh(), 1)  # type: ignore[method-assign]
        timing = time_side_by_side({"": subject}, budget, launch)[""]
        activations = measure_peak(call.fresh, model.device, warmup=0)
        weights = weight_bytes(call.module, model.device)
    return timing, Usage(weights, bytes_of((call.args, call.kwargs)), activations)


def called_module(own_path: str, call: int, model: EagerModel, batch: Batch) -> ModuleCall:
    module = model.module.get_submodule(own_path)
    found: list[Any] = []

    def keep(_: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        found.append(_copied(args, kwargs, model.module) if len(found) == call else None)

    # This runs before the module's own hooks, since those will run again when it is measured.
    with module.register_forward_pre_hook(keep, with_kwargs=True, prepend=True):
        model.run(batch)
    require_call(own_path, call, len(found))
    return ModuleCall(module, *found[call])


def traced_module(
    graph_path: str, path: str, call: int, model: EagerModel, batch: Batch
) -> ModuleCall:
    """Isolate a module that `torch.fx` has traced through. `path` is relative to the graph."""
    whole = called_module(graph_path, 0, model, batch)
    assert isinstance(whole.module, GraphModule)
    placed = places(whole.module)
    require_call(path, call, calls_per_run(placed)[path])
    inside = [n for n in placed if (path, call) in ((f.path, f.call) for f in placed[n].stack)]
    return _cut(whole, inside, lambda node: node.op == "get_attr", lambda node: False)


def exported_module(layers: Collection[Key], model: GraphModel, batch: Batch) -> ModuleCall:
    def feeds(node: Node) -> bool:
        is_loose = node.op != "placeholder" and not nodes.is_size(node) and not layer_id_of(node)
        return is_loose or node.op == "get_attr" or nodes.is_quantizer_node(node)

    named = ((node, layer_id_of(node)) for node in model.module.graph.nodes)
    inside = [node for node, layer_id in named if layer_id and layer_id.key in layers]
    whole = ModuleCall(model.module, *model.bind(batch))
    return _cut(whole, inside, feeds, nodes.is_quantizer_node)


def _cut(
    whole: ModuleCall,
    inside: Collection[Node],
    feeds: Callable[[Node], bool],
    rounds: Callable[[Node], bool],
) -> ModuleCall:
    source = whole.module
    assert isinstance(source, GraphModule)
    inside = [node for node in inside if node.op not in ("placeholder", "output")]
    order = with_helpers(
        list(source.graph.nodes), lambda node: node.all_input_nodes, inside, feeds, rounds
    )
    chosen, values, memo = set(order), {}, {}  # type: ignore[var-annotated]

    def arrive(place: Place) -> None:
        for given in place.node.all_input_nodes if place.node in chosen else ():
            if given not in chosen and given not in values:
                values[given] = copy.deepcopy(interpreter.env[given], memo)

    interpreter = PlacedInterpreter(source, arrive)
    with frozen(source):
        interpreter.forward(*whole.args, **whole.kwargs)
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(values)}
    for node in order:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    results = [n for n in order if not (n.op == "get_attr" or chosen.issuperset(n.users))]
    if not results:
        raise InputError("nothing reads what the module computes")
    graph.output([copies[node] for node in results])
    return ModuleCall(GraphModule(source, graph), list(values.values()), {})


def _copied(
    args: Sequence[Any], kwargs: dict[str, Any], root: nn.Module
) -> tuple[list[Any], dict[str, Any]]:
    """Copy the arguments. A tensor that is given twice stays one object, since attention checks
    that."""
    memo: dict[int, Any] = {id(item): item for item in (*root.modules(), *root.parameters())}

    def copied(value: Any) -> Any:
        with suppress(TypeError):  # a lock or an open file is passed as it is
            return copy.deepcopy(value, memo)
        return value

    return [copied(value) for value in args], {key: copied(v) for key, v in kwargs.items()}
