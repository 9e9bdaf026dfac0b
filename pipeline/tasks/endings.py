"""Tells logits from probabilities by the model's last operations, and thresholds either."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.core.errors import InputError
from pipeline.models.layer_graph import WEIGHTED, Kind
from pipeline.tasks.evidence import Evidence
from pipeline.tasks.matches import NAN_CLASS

_SQUASHES = re.compile(r"(?<!log)(?<!log_)(sigmoid|softmax)")
# After these a logit is still a logit, and a probability a probability.
_KEEPS = re.compile(r"upsampl|interpolat|resize|pool|mean|sum|a?max$|cat|stack|mul|div|quant")
_KEEPING_KINDS = (Kind.MOVE, Kind.IDENTITY, Kind.ADD)
_ROUNDING = 0.01  # how far a quantized probability may lie outside 0 to 1
_LEAST_VALUES = 8
_SAMPLES_RUN, _DENSE_SAMPLES_RUN = 64, 4
_EXPLAINED = 0.3  # share of the labels' variance. Raw logits explain almost none of it
FLOOR = 2e-3  # the least probability in a loss, which bounds the gradient at 0


def ending(evidence: Evidence, path: str) -> str | None:
    """What an output holds: `sigmoid`, `softmax`, `logits`, or None if that cannot be told.

    Values can only rule probabilities out, since logits may lie between 0 and 1 by chance.
    """
    values = evidence.outputs[path].float().nan_to_num(0.5)
    if ((values - 0.5).abs() > 0.5 + _ROUNDING).any():
        return "logits"
    graph = evidence.model.layer_graph(evidence.batch)
    waiting = [graph.output_writers[path]] if path in graph.output_writers else []
    seen, found = set(waiting), set[str | None]()
    while waiting:
        step = graph.steps[waiting.pop()]
        last = step.members[-1]
        if squash := _SQUASHES.search(last.type.lower()):
            found.add(squash[1])
        elif last.kind in (*WEIGHTED, Kind.BATCH_NORM):
            found.add("logits")
        elif step.inputs and (last.kind in _KEEPING_KINDS or _KEEPS.search(last.type.lower())):
            waiting += set(step.inputs) - seen
            seen.update(step.inputs)
        else:
            found.add(None)
    return "logits" if "logits" in found else found.pop() if len(found) == 1 else None


def gives_the_labels(evidence: Evidence, after: Callable[[Tensor], Tensor] = torch.clone) -> bool:
    """Whether the output is close to the labels themselves, as after training on squared error."""
    columns = []
    for batch in evidence.spread(_SAMPLES_RUN, _DENSE_SAMPLES_RUN):
        if (labels := batch.labels) is None:
            return False
        if labels.numel() != (output := evidence.model.run(batch)[evidence.path]).numel():
            return False
        columns.append(torch.stack([labels.flatten().double(), output.flatten().double()]))
    pairs = torch.cat(columns, 1)
    wanted, found = pairs[:, pairs[0] >= 0]
    if len(wanted) < _LEAST_VALUES:
        return False
    return bool((after(found) - wanted).square().mean() < (1 - _EXPLAINED) * wanted.var())


def unknown_ending(task: str) -> str:
    return (
        "the graph does not show whether the output holds logits or probabilities. Set "
        f"'task={{name:{task},from_logits:false}}' for probabilities, or from_logits:true for "
        "logits"
    )


@dataclass(frozen=True)
class Threshold:
    """Turns each value into a yes or a no."""

    from_logits: bool
    probability: float

    @staticmethod
    def of(
        evidence: Evidence, path: str, task: str, from_logits: bool | None, probability: float
    ) -> Threshold:
        if from_logits is None:
            is_float = evidence.outputs[path].is_floating_point()
            if (found := ending(evidence, path) if is_float else "classes") is None:
                raise InputError(f"{unknown_ending(task)}.")
            from_logits = found == "logits" and not gives_the_labels(evidence)
        return Threshold(from_logits, probability)

    @property
    def value(self) -> float:
        """The threshold on the output's scale: a logit or a probability."""
        own = torch.tensor(self.probability, dtype=torch.float64)
        return float(own.logit() if self.from_logits else own)

    @property
    def note(self) -> str:
        return f"a {'logit' if self.from_logits else 'probability'} above {self.value:.3g} is a yes"

    def answers(self, output: Tensor) -> Tensor:
        return (output > self.value).long().masked_fill(output.isnan(), NAN_CLASS)

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Binary cross-entropy, over the targets that are neither negative nor NaN."""
        known = targets >= 0
        output, targets = output[known], targets[known].to(output.dtype)
        if (targets > 1).any():
            raise InputError(
                f"a label is {targets.max():g}, but the label of a yes or a no must be 1 or 0"
            )
        if not self.from_logits:
            output = (FLOOR + (1 - 2 * FLOOR) * output.clamp(0, 1)).logit()
        total = functional.binary_cross_entropy_with_logits(output, targets, reduction="sum")
        return total / max(len(targets), 1)
