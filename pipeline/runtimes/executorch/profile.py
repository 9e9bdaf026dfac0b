"""The kernels that a program runs, from ExecuTorch's ETDump, under the shared layer names."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pipeline.core import scratch
from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Member
from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import RUNTIME, Detail, Event, Plan, Role, Window
from pipeline.runtimes.executorch import library, operators
from pipeline.runtimes.executorch.model import PteFile
from pipeline.runtimes.executorch.operators import Node, Program, op_of
from pipeline.runtimes.readings import is_heavy

# XNNPACK turns float operators between two conversions into a lookup table, which it leaves
# unnamed.
TABLE, _UNNAMED = "Lookup Table", "Invalid Unary Op"
# XNNPACK may swap operators within a family: a 1×1 conv for a linear, or x × x for a square.
_FAMILIES = {"Div": "Mul", "Square": "Mul", "Sub": "Add", "Concat": "Identity"}
_PRODUCT = "product"
UNPAIRED = "XNNPACK does not name layers, and its kernels could not all be matched to them by order"
_BOUNDS = "the program records only its largest shapes, and this batch is smaller"


@dataclass
class Kernel:
    name: str
    start_ns: int
    ns: int
    role: Role = "other"
    sources: Sequence[Node] = ()  # empty if the match is uncertain

    @property
    def members(self) -> tuple[Member, ...]:
        return tuple(dict.fromkeys(member for node in self.sources for member in node.members))


def recorded(method: library.Method, program: Program) -> Iterator[tuple[Kernel, list[Kernel]]]:
    """For each profiled run: an event for the whole run by ExecuTorch's timer, and its kernels."""
    with scratch.folder() as folder, library.refusing("write its profile"):
        method.program.write_etdump_result_to_file(str(path := Path(folder, "etdump")), None)
        content = path.read_bytes()
    schema = "devtools/etdump/etdump_schema_flatcc.fbs"
    (dump,) = operators.as_json(schema, [content], "--size-prefixed")
    nodes: dict[int, list[Node]] = defaultdict(list)
    for node in program.operators:
        nodes[node.instruction].append(node)
    for run in (it for it in dump["run_data"] if it["name"] == "Execute"):
        kernels: list[Kernel] = []
        # Events are written as they end, so a delegate's kernels come first.
        inside: list[Kernel] = []
        for event in (it["profile_event"] for it in run["events"] if "profile_event" in it):
            name, own = event.get("name"), nodes[event["instruction_id"]]
            label = name or re.sub(r" #\d+$", "", event["delegate_debug_id_str"])
            start, end = event["start_time"], event["end_time"]
            kernel = Kernel(label.replace(_UNNAMED, TABLE), start, end - start)
            if name is None:
                inside.append(kernel)
            elif name == "DELEGATE_CALL":
                pair(inside, own)
                kernels, inside = kernels + inside, []
            elif name == "OPERATOR_CALL" and own:
                kernels.append(Kernel(own[0].name, start, end - start, own[0].role, own))
            elif name == "Method::execute":
                yield kernel, kernels


def pair(kernels: Sequence[Kernel], nodes: Sequence[Node]) -> None:
    """Match a delegate's kernels to its nodes. XNNPACK keeps their order, but drops, joins and adds
    some. So a family is matched only if both sides have the same count, and those matches then
    bound the search for the others."""
    slots = []
    for node in nodes:
        slots.append((_family(node.op), node))
        # A clamp after these runs as a second kernel.
        if node.clamps and slots[-1][0] in ("Add", "Mul"):
            slots.append(("Clip", node))
    _pair([(_family(op_of(it.name)), it) for it in kernels], slots)


def _family(op: str) -> str:
    return _PRODUCT if is_heavy(op) else _FAMILIES.get(op, op)


def _pair(kernels: Sequence[tuple[str, Kernel]], nodes: Sequence[tuple[str, Node]]) -> None:
    # The most often added or dropped.
    last = ("Clip", "Identity", "Reshape", "Transpose", "Convert")
    for family in sorted(dict(kernels), key=lambda it: (it != _PRODUCT, it in last)):
        left, right = (
            [n for n, it in enumerate(own) if it[0] == family] for own in (kernels, nodes)
        )
        pairs = [(kernels[a][1], nodes[b][1]) for a, b in zip(left, right, strict=False)]
        if len(left) == len(right) and all(_fits(*it) for it in pairs):
            for kernel, node in pairs:
                kernel.role, kernel.sources = _stated_role(kernel) or node.role, [node]
            ends = [(-1, -1), *zip(left, right, strict=True), (len(kernels), len(nodes))]
            for (a, b), (next_a, next_b) in pairwise(ends):
                _pair(kernels[a + 1 : next_a], nodes[b + 1 : next_b])
            return
    working = [node for _, node in nodes if node.role in ("float", "integer")]
    for family, kernel in kernels:
        own = [node for kind, node in nodes if kind == family] or (
            [] if family in last else working
        )
        is_alone = kernel.name == TABLE and sum(kind not in last for kind, _ in kernels) == 1
        is_certain = is_alone or len({node.members for node in own}) == 1
        kernel.sources = own if is_certain and family != _PRODUCT else []
        roles = {node.role for node in own}
        kernel.role = _stated_role(kernel) or (roles.pop() if len(roles) == 1 else "other")


def _fits(kernel: Kernel, node: Node) -> bool:
    """Whether the weight type in a product kernel's name agrees with the node's weights."""
    if not is_heavy(node.op):
        return True
    return bool(re.search(r"[ (]P?Q", kernel.name)) == operators.is_quantized(node.inputs[1])


def _stated_role(kernel: Kernel) -> Role | None:
    """The role that a kernel's name implies. In `Fully Connected (NC, QD8, F32, QC8W)`, the second
    item in brackets is the input's type."""
    if is_heavy(op := op_of(kernel.name)):
        return "integer" if re.search(r"\(\w+, P?Q", kernel.name) else "float"
    return "integer" if kernel.name == TABLE else "conversion" if op == "Convert" else None


def profile(model: PteFile, batch: Batch, plan: Plan) -> list[Window]:
    """This profiler cannot pause, so it records every step, and the inactive steps are dropped."""
    program, inputs = operators.read(model), model.flat_inputs(batch)
    method = library.Method(model.program, plan.threads, profiles=True)
    method(inputs)
    plan = plan.skip(lambda: method.run(inputs))
    cycle = plan.wait + plan.warmup + plan.active
    for _ in range(plan.repeat * cycle):
        method.run(inputs)
    runs = list(recorded(method, program))[-plan.repeat * cycle :]
    is_largest = program.holds_shapes_of(inputs)
    ends = range(cycle, len(runs) + 1, cycle)
    return [_window(runs[end - plan.active : end], plan.detail, is_largest) for end in ends]


def _window(
    runs: Sequence[tuple[Kernel, list[Kernel]]], detail: Detail, is_largest: bool
) -> Window:
    steps, trace, not_measured = [], [], {}
    for whole, kernels in runs:
        events = [_event(it, detail, is_largest) for it in kernels]
        between = max(whole.ns - sum(it.ns for it in kernels), 0)
        steps.append([*events, Event(NO_LAYER, "", RUNTIME, "other", between / 1e6)])
        for it, event in zip([*kernels, whole], steps[-1], strict=True):
            times = {"ph": "X", "pid": 0, "tid": 0, "ts": it.start_ns / 1000, "dur": it.ns / 1000}
            trace.append(
                {"name": it.name, **times, "args": {"layer": event.layer, "role": it.role}}
            )
    if any(not it.sources and it.role in ("float", "integer") for it in runs[0][1]):
        not_measured["layer"] = UNPAIRED
    if detail.memory:
        not_measured["allocated_bytes"] = (
            "ExecuTorch plans memory in advance, so no kernel allocates"
        )
    if detail.stacks:
        not_measured["stack"] = "ExecuTorch runs no Python"
    if detail.shapes and not is_largest:
        not_measured["shapes"] = _BOUNDS
    return Window(steps, {"traceEvents": trace}, not_measured)


def _event(kernel: Kernel, detail: Detail, is_largest: bool) -> Event:
    scope, node = Scope.of(kernel.members), next(iter(kernel.sources), None)
    is_product = detail.flops and is_heavy(op_of(kernel.name))
    uncounted = UNPAIRED if node is None else None if is_largest else _BOUNDS
    has_shapes = detail.shapes and not uncounted
    return Event(
        layer=scope.layer or NO_LAYER,
        op=scope.op or op_of(kernel.name),
        kernel=kernel.name,
        role=kernel.role,
        self_ms=kernel.ns / 1e6,
        call=scope.call,
        covers=scope.covers,
        flops=2 * node.macs if node and is_product and not uncounted else None,
        uncounted=uncounted if is_product else None,
        shapes=json.dumps([it.shape for it in node.inputs]) if node and has_shapes else None,
    )
