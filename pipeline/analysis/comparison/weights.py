"""`compare_weights`: how far each stored tensor is from the reference's, BatchNorm folded first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.comparison.options import CompareWeightsOptions
from pipeline.analysis.inputs import Models, analysis, references
from pipeline.analysis.lineup import line_up
from pipeline.analysis.ranges.tensor_files import Board
from pipeline.core.results import Finding, Result, Row, Table
from pipeline.metrics.error_sums import ErrorSums, ExtraMetrics, ExtraSums
from pipeline.models.base import Model, Weight
from pipeline.models.layer_graph import WEIGHTED, Kind, LayerGraph, Step
from pipeline.models.naming import ROLES
from pipeline.models.patterns import bias_name, fold_batch_norm, foldable_pairs
from pipeline.models.rescaling import Units

_PIECE = 1 << 22  # values


@dataclass
class UnmatchedRow:
    model: str
    reference: str
    name: str
    reason: str


@analysis(CompareWeightsOptions)
def compare_weights(models: Models, data: Any, options: CompareWeightsOptions) -> Result:
    """Compare each model's weights with the first model's, or with the one before it.

    `data` shows which BatchNorm follows which layer. `tensorboard` writes
    histograms of both sides and of their difference into `folder`.
    """
    named, stream = line_up(models, data, at_least=2, structure_only=True)
    board = Board(options.folder) if options.tensorboard else None
    extras = ExtraMetrics.of(options.metrics)
    layer_graphs = {
        name: m.name_map.rename_layer_graph(m.layer_graph_over(stream))[0]
        for name, m in named.items()
    }
    rows: list[Row] = []
    unmatched, findings = [], []
    for name, reference in references(list(named), options.against).items():
        first, own = layer_graphs[reference], layer_graphs[name]
        ours, covers = weights_like(named[reference], first, named[name], own)
        theirs, other_covers = _folded(_weights(named[name]), own, first)
        lopsided = {*_folded_only_there(own, first), *_folded_only_there(first, own)}
        for key in {**ours, **theirs}:
            reason = _obstacle(ours.get(key), theirs.get(key), key in lopsided)
            if reason:
                is_tied = _is_tied(key, ours, theirs) or _is_tied(key, theirs, ours)
                if not (is_tied or (ours.get(key) or theirs[key]).is_buffer):
                    unmatched.append(UnmatchedRow(name, reference, key, reason))
                continue
            owner = [key.rpartition(".")[0]]
            layers = max(covers.get(key, owner), other_covers.get(key, owner), key=len)
            identity = {
                "model": name,
                "reference": reference,
                "name": key,
                "layer": layers[-1],
                "covers": layers,
            }
            rows.append({**identity, **_figures(ours[key], theirs[key], extras)})
            if board:
                board.add_comparison(key, {reference: ours[key].values, name: theirs[key].values})
            if rows[-1]["state"] == "nonfinite":
                findings.append(_nonfinite(rows[-1]))
    if board:
        board.write()
    return Result(
        kind="compare_weights",
        summary={"against": options.against, "compared": len(rows), "unmatched": len(unmatched)},
        tables={"weights": rows, "unmatched": Table(UnmatchedRow, unmatched)},
        findings=findings,
    )


def weights_like(
    model: Model, layer_graph: LayerGraph, other: Model, other_layer_graph: LayerGraph
) -> tuple[dict[str, Weight], dict[str, Sequence[str]]]:
    """A model's weights, folded and equalised like the other model's, and each weight's layers."""
    weights, covers = _folded(_weights(model), layer_graph, other_layer_graph)
    units = Units(model.provenance.rescalings, other.provenance.rescalings)
    for name in units.names & weights.keys():
        weights[name] = replace(weights[name], tensor=units.weight(name, weights[name].values))
    return weights, covers


def _weights(model: Model) -> dict[str, Weight]:
    return {model.name_map(name): weight for name, weight in model.weights().items()}


def _folded(
    weights: dict[str, Weight], layer_graph: LayerGraph, other: LayerGraph
) -> tuple[dict[str, Weight], dict[str, Sequence[str]]]:
    """The weights with BatchNorms folded in, and the layers that each one stands for."""
    covers: dict[str, Sequence[str]] = {
        name: [member.layer for member in step.members]
        for step in layer_graph.steps.values()
        for name in (step.parameters.weight, step.parameters.bias)
        if name
    }
    # Another tool's export holds a frozen BatchNorm as plain arithmetic.
    spelled_out = {s.members[0].layer for s in other.steps.values() if s.kind is Kind.OTHER}
    apart_there, apart_here = _unfoldable_norms(other) | spelled_out, _unfoldable_norms(layer_graph)
    folded = dict(weights)
    for layer, norm in foldable_pairs(layer_graph):
        if _name_of(norm) in apart_there:
            continue
        names = str(layer.parameters.weight), bias_name(layer.parameters)
        stored = {role: name for role in ROLES if (name := getattr(norm.parameters, role))}
        statistics = {role: weights[name].values for role, name in stored.items()}
        own, eps = weights[names[0]], norm.parameters.eps
        bias = weights[layer.parameters.bias].values if layer.parameters.bias else None
        weight, bias, factor = fold_batch_norm(layer.kind, own.values, bias, statistics, eps)
        scale = None if own.scale is None else own.scale * factor.abs()
        folded.update(zip(names, (Weight(weight, scale), Weight(bias)), strict=True))
        covers.update(dict.fromkeys(names, (layer.key.layer, _name_of(norm))))
        if _name_of(norm) not in apart_here:
            for name in stored.values():
                folded.pop(name, None)
    return folded, covers


def _unfoldable_norms(layer_graph: LayerGraph) -> set[str]:
    foldable = {norm.key for _, norm in foldable_pairs(layer_graph)}
    norms = (step for step in layer_graph.steps.values() if step.kind is Kind.BATCH_NORM)
    return {_name_of(norm) for norm in norms if norm.key not in foldable}


def _name_of(norm: Step) -> str:
    """The BatchNorm's own name. If a ReLU is fused with it, the step is named after the ReLU."""
    return norm.members[0].layer


def _folded_only_there(layer_graph: LayerGraph, other: LayerGraph) -> Iterator[str]:
    """Weights before a BatchNorm that cannot be folded here, and is gone from the other model."""
    apart = _unfoldable_norms(layer_graph) - {
        _name_of(step) for step in other.steps.values() if step.kind is Kind.BATCH_NORM
    }
    for step in layer_graph.steps.values():
        if step.kind in WEIGHTED and any(
            _name_of(reader) in apart for reader in layer_graph.readers(step)
        ):
            yield step.parameters.weight or f"{step.key.layer}.weight"
            yield step.parameters.bias or f"{step.key.layer}.bias"


def _is_tied(key: str, own: dict[str, Weight], other: dict[str, Weight]) -> bool:
    """Whether the other model stores this same tensor under another of its names."""
    if key not in own or key in other:
        return False
    tensor, shared = own[key].tensor, (own[name].tensor for name in own.keys() & other.keys())
    return any(
        isinstance(it, Tensor) and isinstance(tensor, Tensor) and it.is_set_to(tensor)
        for it in shared
    )


def _obstacle(reference: Weight | None, candidate: Weight | None, lopsided: bool) -> str | None:
    if lopsided:
        return "its BatchNorm is folded in one model, and cannot be folded in the other"
    if reference is None or candidate is None:
        return f"only the {'candidate' if reference is None else 'reference'} stores it"
    if reference.shape != candidate.shape:
        return f"the shapes differ: {list(reference.shape)} and {list(candidate.shape)}"
    return None


def _figures(reference: Weight, candidate: Weight, extras: ExtraMetrics) -> Row:
    sums, extra = ErrorSums(), ExtraSums(extras, channel_axis=0)
    scale, ours, theirs = candidate.scale, reference.values, candidate.values
    extra.add(ours, theirs, batch=None)
    # An embedding table can take gigabytes, so work in pieces along its outermost axis in memory.
    given = [] if scale is None else [scale.float()]
    sides = torch.atleast_1d(torch.broadcast_tensors(ours, theirs, *given))
    axis = max(range(sides[0].ndim), key=sides[0].stride)
    length = max(_PIECE * sides[0].shape[axis] // max(ours.numel(), 1), 1)
    steps = []
    for one, other, *step in zip(*(side.split(length, axis) for side in sides), strict=True):
        sums.add(one, other)
        steps += [((one.float() - other.float()).abs_() / it).nan_to_num_(0.0).max() for it in step]
    largest: Row = {"scale": None, "max_steps": None}
    if scale is not None:
        largest = {"scale": float(scale.max()), "max_steps": float(max(steps))}
    return {**sums.figures(), **extra.figures(), **largest}


def _nonfinite(row: Row) -> Finding:
    return Finding(
        code="nonfinite",
        severity="error",
        model=row["model"],
        layer=row["layer"],
        covers=list(row["covers"]),
        message=f"{row['name']} holds NaN or infinity in only one of {row['model']} and "
        f"{row['reference']}",
        advice="Check the checkpoint, and whether training diverged.",
    )
