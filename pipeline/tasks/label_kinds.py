"""What labels are by their shapes and values, which is what `auto` goes by."""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.tasks.endings import ending, unknown_ending
from pipeline.tasks.evidence import Evidence, UnclearError

_LEAST_VALUES = 8
_SAMPLES_RUN, _DENSE_SAMPLES_RUN = 64, 4
_EXPLAINED = 0.3  # of the variance of 0s and 1s. Logits, read as values, explain next to none
_SUM_ERROR = 0.02  # soft labels may have been saved with two decimals


def is_whole(labels: Tensor) -> bool:
    return not labels.is_floating_point() or labels.allclose(labels.round(), 0, 0, equal_nan=True)


def as_indices(labels: Tensor) -> Tensor:
    """NaN becomes a label to skip."""
    return (labels.nan_to_num(-1) if labels.is_floating_point() else labels).long()


def is_one_for_each(labels: Tensor, output: Tensor) -> bool:
    """Whether they have the same shape but for axes of length 1, or one is flat."""
    one, other = ([n for n in it.shape[1:] if n != 1] for it in (labels, output))
    is_flat = min(len(one), len(other)) == 1
    return labels.numel() == output.numel() and (one == other or is_flat)


def are_distributions(labels: Tensor, output: Tensor, axis: int) -> bool:
    """Soft or one-hot labels, which share 1 among the classes."""
    if labels.shape[1:] != output.shape[1:] or output.ndim < 2 or output.shape[axis] < 2:
        return False
    is_summed = (labels.double().sum(axis) - 1).abs() < _SUM_ERROR
    return bool(is_summed.all() and (labels >= 0).all())


def are_soft_labels(evidence: Evidence, axis: int) -> bool:
    """Shares that a model gives as they are, with no softmax, are a regression's targets."""
    if evidence.labels is None or not are_distributions(evidence.labels, evidence.output, axis):
        return False
    return ending(evidence, evidence.path) != "logits" or not gives_the_labels(evidence)


def are_yes_or_no(evidence: Evidence, task: str) -> bool:
    """Whether the labels are 0 and 1, and the output is a logit or a probability for each."""
    labels, output = evidence.labels, evidence.output
    if labels is None or not is_whole(labels):
        return False
    values = set(labels[labels == labels].unique().tolist())
    marks = {it for it in values if it < 0}  # of labels to skip
    if not values - marks or values - marks - {0, 1} or len(marks) > 1:
        return False
    if not output.is_floating_point():
        return set(output.unique().tolist()) <= {0, 1}
    if (found := ending(evidence, evidence.path)) is None:
        raise UnclearError(unknown_ending(task))
    if found != "logits":
        return True
    is_scale = labels.is_floating_point() and marks == {-1}  # as from bad to good
    return not is_scale and not gives_the_labels(evidence)


def gives_the_labels(evidence: Evidence) -> bool:
    """Whether the output is near the labels themselves, as training on squared error leaves it."""
    data, columns = evidence.data, []
    is_dense = evidence.output.numel() > _SAMPLES_RUN * len(evidence.batch)
    step = max(1, data.samples // (_DENSE_SAMPLES_RUN if is_dense else _SAMPLES_RUN))
    for batch in data.only(data.indices[::step]):  # the data may be sorted by its labels
        labels, output = batch.labels, evidence.model.run(batch)[evidence.path]
        if labels is None or labels.numel() != output.numel():
            return False
        columns.append(torch.stack([labels.flatten().double(), output.flatten().double()]))
    pairs = torch.cat(columns, 1)
    wanted, found = pairs[:, pairs[0] >= 0]
    if len(wanted) < _LEAST_VALUES:
        return False
    return bool((found - wanted).square().mean() < (1 - _EXPLAINED) * wanted.var())


def problem_type(evidence: Evidence) -> str | None:
    """What a transformers config says that the head was trained for, if this is that head."""
    config, output = evidence.facts.config, evidence.output
    names = getattr(config, "architectures", None) or ()
    stated = getattr(config, "problem_type", None)
    is_head = stated or any(
        it.endswith(("SequenceClassification", "ImageClassification")) for it in names
    )
    if not is_head or output.ndim > 2 or output.numel() != config.num_labels * len(evidence.batch):
        return None
    return stated or ("one_score" if config.num_labels == 1 else None)
