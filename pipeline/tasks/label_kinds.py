"""Tells what kind of labels the data has from their shapes and values, for `task=auto`."""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.tasks.endings import ending, gives_the_labels, unknown_ending
from pipeline.tasks.evidence import Evidence, UnclearError

_MOST_CLASSES_IN_A_SAMPLE = 40
_SUM_ERROR = 0.02  # soft labels may have been saved with two decimals


def is_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or labels.allclose(labels.round(), 0, 0, equal_nan=True)


def as_indices(labels: Tensor) -> Tensor:
    """The labels as integers. NaN becomes −1, which is skipped."""
    return (labels.nan_to_num(-1) if labels.is_floating_point() else labels).long()


def is_one_for_each(labels: Tensor, output: Tensor) -> bool:
    """Whether there is one label for each output value, ignoring flattening and unit axes."""
    one, other = ([n for n in it.shape[1:] if n != 1] for it in (labels, output))
    is_flat = min(len(one), len(other)) == 1
    return labels.numel() == output.numel() and (one == other or is_flat)


def are_distributions(labels: Tensor, output: Tensor, axis: int) -> bool:
    """Whether the labels are soft or one-hot: non-negative, and adding up to 1 over the classes."""
    if labels.shape[1:] != output.shape[1:] or output.ndim < 2 or output.shape[axis] < 2:
        return False
    is_summed = (labels.double().sum(axis) - 1).abs() < _SUM_ERROR
    return bool(is_summed.all() and (labels >= 0).all())


def are_soft_labels(evidence: Evidence, axis: int) -> bool:
    """Whether the labels are soft classes. If the raw output is near them, it is a regression."""
    if evidence.labels is None or not are_distributions(evidence.labels, evidence.output, axis):
        return False
    return ending(evidence, evidence.path) != "logits" or not gives_the_labels(evidence)


def are_yes_or_no(evidence: Evidence, task: str) -> bool:
    """Whether the labels are 0 and 1, and the output is a logit or a probability for each."""
    labels, output = evidence.labels, evidence.output
    if labels is None or not is_whole(labels):
        return False
    values = set(labels[labels == labels].unique().tolist())
    marks = {it for it in values if it < 0}  # negative values mark labels to skip
    if not values - marks or values - marks - {0, 1} or len(marks) > 1:
        return False
    if not output.is_floating_point():
        return set(output.unique().tolist()) <= {0, 1}
    if (found := ending(evidence, evidence.path)) is None:
        raise UnclearError(unknown_ending(task))
    if found != "logits":
        return True
    # −1, 0 and 1 may be a rating from bad to good
    may_be_scale = labels[0].numel() == 1 or 0 not in values
    is_scale = may_be_scale and labels.is_floating_point() and marks == {-1}
    return not is_scale and not gives_the_labels(evidence)


def are_levels(output: Tensor) -> bool:
    """Whether an integer output is too varied to be classes, as pixels or quantized scores are."""
    if output.dtype not in (torch.uint8, torch.int8) or not output.ndim or not output.numel():
        return False
    most = min(_MOST_CLASSES_IN_A_SAMPLE, output[0].numel() / 2)
    return 2 * sum(len(it.unique()) > max(most, 1) for it in output) > len(output)


def problem_type(evidence: Evidence) -> str | None:
    """The `problem_type` of a transformers config, if the scored output comes from that head."""
    config, output = evidence.facts.config, evidence.output
    stated = getattr(config, "problem_type", None)
    is_head = stated or (
        config and evidence.has_head("SequenceClassification", "ImageClassification")
    )
    if not is_head or output.ndim > 2 or output.numel() != config.num_labels * len(evidence.batch):
        return None
    return stated or ("one_score" if config.num_labels == 1 else None)
