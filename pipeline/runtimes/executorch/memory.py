"""The memory of a program: its planned buffers, and what XNNPACK takes beside them."""

from __future__ import annotations

from math import prod

import torch

from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Key
from pipeline.models.scopes import Scope
from pipeline.profiling.memory.heap import heap_rise
from pipeline.profiling.memory.peak import gauge_rise, with_resident
from pipeline.runtimes.executorch import library, operators
from pipeline.runtimes.executorch.model import PteFile
from pipeline.runtimes.readings import LayerUsage, Usage, Value, is_heavy


def memory(model: PteFile, batch: Batch, threads: int) -> Usage:
    """The memory plan leaves out everything inside a delegate, so that is measured on the heap.
    XNNPACK packs its weights at load and allocates its workspace in the first run."""
    program, inputs = operators.read(model), model.flat_inputs(batch)
    method = library.Method(model.program, threads)
    method(inputs)  # a first run sets up what the process needs only once
    library.unload_all()  # delegates share their workspace
    loaded, ran = heap_rise(method.loaded), heap_rise(lambda: method.run(inputs))
    library.unload_all()
    method.loaded()
    rise, planned = gauge_rise(lambda: method.run(inputs), "cpu"), program.planned_bytes
    activations = with_resident(
        None if ran is None else planned + max(ran, 0), "heap", planned + rise
    )
    packs = [it for it in program.operators if it.partition is not None and is_heavy(it.op)]
    packed, stored = ({v for it in own for v in it.inputs} for own in (packs, program.operators))
    weights = sum(it.stored_bytes for it in (stored if loaded is None else stored - packed))
    weights += 0 if loaded is None else max(loaded - planned, 0)
    usage = Usage(weights, sum(it.nbytes for it in inputs), activations)
    usage.default_peak_bytes = usage.peak_bytes
    return usage


def layer_memory(model: PteFile, batch: Batch, threads: int) -> list[LayerUsage]:
    program = operators.read(model)
    is_largest = program.holds_shapes_of(model.flat_inputs(batch))
    rows: dict[Key, LayerUsage] = {}
    seen: set[Value] = set()
    for node in (it for it in program.operators if it.members):
        key, scope = node.members[-1].key, Scope.of(node.members)
        row = rows.setdefault(key, LayerUsage(*key, list(scope.covers), scope.op))
        row.reason = "XNNPACK does not report which tensors are live inside a delegate"
        row.weight_bytes += sum(it.stored_bytes for it in set(node.inputs) - seen)
        seen.update(node.inputs)
        if is_largest and node.role != "conversion":
            row.output_bytes = sum(
                prod(it.shape) * getattr(torch, it.dtype).itemsize for it in node.outputs
            )
    return list(rows.values())
