"""The edges between a model's layers as plain data, from which the report draws the graph."""

from __future__ import annotations

from typing import Any

from pipeline.analysis.inputs import Models
from pipeline.analysis.lineup import line_up
from pipeline.core.results import Row
from pipeline.models.layer_graph import Kind


def layer_edges(models: Models, data: Any) -> list[Row]:
    """A row for each layer call of the last model, in running order, and one for each output.

    The other models only lend it their layer names. `inputs` holds row numbers.
    """
    named, stream = line_up(models, data, structure_only=True)
    name, model = list(named.items())[-1]
    if model.why_no_layers:
        return []
    graph, _ = model.name_map.rename_layer_graph(model.layer_graph(stream.first()))
    steps = [step for step in graph.steps.values() if step.kind is not Kind.IDENTITY]
    numbers = {step.key: number for number, step in enumerate(steps)}
    rows: list[Row] = [
        {
            **step.key._asdict(),
            "covers": [member.layer for member in step.members],
            "type": step.members[0].type,
            "is_reshape": step.kind is Kind.MOVE,
            "inputs": sorted({numbers[key] for key in step.inputs if key in numbers}),
        }
        for step in steps
    ]
    for number, key in enumerate(graph.output_writers.values()):
        output = {"layer": f"<output {number}>", "call": 0, "covers": [], "type": "output"}
        rows.append(output | {"is_reshape": False, "inputs": [numbers[key]]})
    return [{"model": name, **row} for row in rows]
