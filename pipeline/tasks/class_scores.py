"""Tells class scores from other outputs when there are no labels.

An embedding or a box can have the same shape as class scores, but its argmax means nothing.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor

from pipeline.metrics.padding import Padding
from pipeline.tasks.endings import ending
from pipeline.tasks.evidence import Evidence

_OUTPUT_NAME = re.compile(r"logit|prob|class|softmax", re.IGNORECASE)
_LAYER_NAME = re.compile(r"classif|logits|lm_head", re.IGNORECASE)
_IMAGENET_CLASSES = (1000, 1001, 21841, 21843)
_SAMPLES, _DENSE_SAMPLES, _LEAST_ROWS, _MOST_ROWS = 32, 4, 12, 4096
_FEW_CLASSES = 4  # among so few, no value can stand out
_BELOW_ZERO = 0.1  # of the highest value. Logits go lower than this, and spiky amounts do not
_LEAD, _OPPOSED, _SURE = 2.5, 0.25, 0.6


def sign_of_classes(evidence: Evidence) -> str | None:
    """The reason to believe that the scored output holds class scores, or None."""
    output, facts, reading = evidence.output, evidence.facts, evidence.data.source.reading
    if not output.is_floating_point():
        return "the output holds whole numbers"
    axis = evidence.axis_of(output, None)
    count, name = output.shape[axis], evidence.names[evidence.path]
    if evidence.class_axis is None and ending(evidence, evidence.path) == "sigmoid":
        return None  # each value is independent, so the argmax may mean nothing
    if evidence.class_axis is not None or (reading and reading.classes is not None):
        return "its classes were given"
    architectures = getattr(facts.config, "architectures", None) or ()
    is_classifier = any(it.endswith("Classification") for it in architectures)
    if count == (facts.config.num_labels if is_classifier else facts.class_count):
        return f"the model's config has {count} classes"
    if _OUTPUT_NAME.search(name):
        return f"the output is named {name}"
    graph = evidence.model.layer_graph(evidence.batch)
    if evidence.path in graph.output_writers:
        last = graph.before_moves(graph.output_writers[evidence.path]).members[0].layer
        if _LAYER_NAME.search(last):
            return f"the last layer is named {last}"
    if count in _IMAGENET_CLASSES and output.numel() == count * len(evidence.batch):
        return f"there are {count} values for each sample, as ImageNet has classes"
    return None if evidence.is_for_layers else sign_in_values(_rows(evidence, axis))


def sign_in_values(rows: Tensor) -> str | None:
    """The reason why these values look like class scores, or None. Each row is one prediction."""
    rows = rows[rows.isfinite().all(1)].double()
    if not len(rows):
        return None
    totals = (rows.sum(1) if rows.min() >= 0 else rows.logsumexp(1).exp()) - 1
    if totals.abs().max() < 0.01:
        return "the output holds probabilities that add up to 1"
    is_sure = rows.softmax(1).amax(1).median() > _SURE and len(rows.argmax(1).unique()) > 1
    if len(rows) < _LEAST_ROWS or not is_sure or rows.min() >= -_BELOW_ZERO * rows.max():
        return None
    rows = rows - rows.mean(0)
    if rows.shape[1] <= _FEW_CLASSES:
        # Training with a softmax raises one score by what it takes from the others.
        is_opposed = rows.sum(1).var() < _OPPOSED * rows.var(0).sum()
        return "its values rise at each other's cost, as class scores do" if is_opposed else None
    ordered = rows.sort(1).values
    lead, lag = (ordered[:, -1] - ordered[:, -2]).median(), (ordered[:, 1] - ordered[:, 0]).median()
    return "one of its values stands out, as a class's score does" if lead > _LEAD * lag else None


def _rows(evidence: Evidence, axis: int) -> Tensor:
    count, rows = evidence.output.shape[axis], []
    for batch in evidence.spread(_SAMPLES, _DENSE_SAMPLES, count):
        output = evidence.model.run(batch).get(evidence.path)
        if output is not None and output.ndim == evidence.output.ndim:
            output = Padding(batch).dropped(output).movedim(axis, -1)
            if output.shape[-1] == count:
                own = output.reshape(-1, count)
                rows.append(own[:: max(1, len(own) // _MOST_ROWS) | 1])
    return torch.cat(rows) if rows else torch.zeros(0, count)
