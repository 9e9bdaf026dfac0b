"""Records what is known only during lowering: each operator's layer, and why XNNPACK refused it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from pipeline.models.layer_ids import LayerId, layer_id_of

NO_OPERATOR = "XNNPACK has no operator for {}"
VIEW = "executorch_prim::et_view"
_HANDLE = "debug_handle"  # the only node metadata that a delegate's graph keeps


def known_operators() -> set[str]:
    """The operators that XNNPACK's partitioner knows, such as `add.Tensor`."""
    from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS

    return {config.target_name for config in ALL_PARTITIONER_CONFIGS}


class Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[str, str] = {}  # this and `_reasons` are keyed by debug handle
        self._reasons: dict[str, str] = {}
        self._decomposed: dict[str, str] = {}  # refusals before decomposition, by exported node

    @contextmanager
    def listening(self) -> Iterator[None]:
        logger = logging.getLogger("executorch.backends.xnnpack.partition.config")
        logger.setLevel(logging.DEBUG)
        logger.handlers, logger.propagate = [self], False
        try:
            yield
        finally:
            logger.setLevel(logging.NOTSET)
            logger.handlers, logger.propagate = [], True

    def emit(self, record: logging.LogRecord) -> None:
        """The record's message is a `WhyNoPartition`."""
        why: Any = record.msg
        if isinstance(node := getattr(why, "node", None), Node) and node.op == "call_function":
            reason = f"XNNPACK's partitioner refused {_name(node)}: {why.reason}"
            self._reasons[str(node.meta.get(_HANDLE))] = self._decomposed[_origin(node)] = reason

    def number(self, module: GraphModule) -> PassResult:
        """The last edge pass. It gives each node its own debug handle, since ExecuTorch lets the
        parts of a decomposed operator share one."""
        known, self._reasons = known_operators(), {}
        for handle, node in enumerate(module.graph.nodes, 1):
            if node.op == "call_function":
                node.meta[_HANDLE] = handle
                if layer_id := layer_id_of(node):
                    self._layers[str(handle)] = LayerId(layer_id.members).to_json()
                if _name(node) not in known:
                    lack = NO_OPERATOR.format(_name(node))
                    self._reasons[str(handle)] = self._decomposed.get(_origin(node), lack)
        return PassResult(module, True)

    def of(self, program: Any) -> dict[str, Any]:
        """The notes on the finished program, as JSON. `handles` has one handle for each
        instruction, and a list of handles for each delegate."""
        handles = {str(at): own for at, own in program.debug_handle_map["forward"].items()}
        # A view has an instruction only if an axis is dynamic, and the handle map leaves it out.
        plan, graph = program.executorch_program.execution_plan[0], program.exported_program().graph
        calls = [getattr(it.instr_args, "op_index", None) for it in plan.chains[0].instructions]
        at = [n for n, it in enumerate(calls) if it is not None and plan.operators[it].name == VIEW]
        views = [it.meta for it in graph.nodes if _name(it) == "view" and "spec" in it.meta]
        views = [it for it in views if not it["spec"].is_static_shape_tensor]
        if len(at) == len(views):
            handles |= {str(n): it.get(_HANDLE) for n, it in zip(at, views, strict=True)}
        return {"layers": self._layers, "reasons": self._reasons, "handles": handles}


def _name(node: Node) -> str:
    return ".".join(getattr(node.target, "__name__", "").split(".")[-2:])


def _origin(node: Node) -> str:
    from executorch.exir.debug_handle_utils import get_greatest_ancestor_node_identifier

    return get_greatest_ancestor_node_identifier(node) if node.meta.get("from_node") else node.name
