"""`featuremap_stats`: the range and distribution of each op's inputs, outputs and weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Passes, together
from pipeline.analysis.ranges.options import FeaturemapStatsOptions
from pipeline.analysis.ranges.profiles import Statistics
from pipeline.analysis.ranges.quantizer_fits import float_reference
from pipeline.analysis.ranges.survey import Survey
from pipeline.analysis.ranges.tensor_files import Board, dumps
from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import Result, Row

_IDENTITY = ("model", "layer", "covers", "call", "output", "type", "part")
_FIGURES = ("min", "max", "mean", "var", "scale", "zero_point", "clipped", "saturated")
_COUNTS = ("count", "nonfinite", "histogram", "histogram_low", "histogram_high")
_NOTES = ("range_min", "range_max", "samples", "origin", "source", "reason")
_COLUMNS = {
    "layers": (*_IDENTITY, "shape", "dtype", *_FIGURES, *_COUNTS, *_NOTES),
    "channels": (*_IDENTITY, "channel", *_FIGURES, *_COUNTS),
}


@analysis(FeaturemapStatsOptions)
def featuremap_stats(models: Models, data: Any, options: FeaturemapStatsOptions) -> Passes[Result]:
    """Describe the tensors of every layer, or of those that `prefixes` and `types` choose.

    `statistics` are functions `(tensor) -> number`. `tensorboard` writes the histograms into
    `folder`, and `dump` the tensors of the layers that its globs match.
    """
    named, stream = line_up(models, data)
    statistics = _by_column(options.statistics)
    surveys = [
        Survey(name, model.on(options.device or model.device), stream, options)
        for name, model in named.items()
    ]
    _require_matches(surveys, options)
    board = Board(options.folder) if options.tensorboard else None
    dump_of = dumps(options.folder, named) if options.dump else {}
    yield from together(
        it.measure(statistics, float_reference(it.name, named), dump_of.get(it.name))
        for it in surveys
    )
    layers: list[Row] = []
    channels: list[Row] = []
    for survey in surveys:
        for subject, row, own in survey.rows():
            layers.append(dict.fromkeys(_COLUMNS["layers"]) | row)
            channels += [dict.fromkeys(_COLUMNS["channels"]) | channel for channel in own]
            if board:
                board.add(survey.name, subject.label, row)
    ranks = [len(row["shape"] or ()) for row in layers if row["part"] != "weights"]
    if (
        ranks
        and (axis := options.channel_axis) is not None
        and not -max(ranks) <= axis < max(ranks)
    ):
        raise InputError(
            f"channel_axis: no tensor has an axis {axis}. The highest rank is {max(ranks)}"
        )
    if board:
        board.write()
    tables = {"layers": layers, **({"channels": channels} if options.per_channel else {})}
    summary = {
        "samples": stream.samples,
        "devices": {survey.name: survey.model.device for survey in surveys},
        "keep_integers": options.keep_integers,
    }
    columns = {name: list(_COLUMNS[name]) for name, rows in tables.items() if not rows}
    return Result(kind="featuremap_stats", summary=summary, tables=tables, columns=columns)


def _require_matches(surveys: list[Survey], options: FeaturemapStatsOptions) -> None:
    """Refuses a prefix, type or glob that matches nothing in any model, as a likely typo."""
    everything = [subject for survey in surveys for subject in survey.subjects]
    for prefix in options.prefixes:
        if not any(subject.matches([prefix], ()) for subject in everything):
            hint = did_you_mean(prefix, {name for s in everything for name in s.covers})
            raise InputError(f"prefixes: no layer's name starts with '{prefix}'. {hint}")
    for name in options.types:
        if not any(subject.matches((), [name]) for subject in everything):
            hint = did_you_mean(name, {own for s in everything for own in s.types})
            raise InputError(f"types: no layer is a '{name}'. {hint}")
    chosen = [subject for survey in surveys for subject in survey.chosen]
    for glob in options.dump:
        if not any(subject.is_named(glob) for subject in chosen):
            hint = did_you_mean(glob, {name for s in chosen for name in s.covers})
            raise InputError(f"dump: '{glob}' matches none of the layers that have rows. {hint}")


def _by_column(statistics: Sequence[plugins.Reference]) -> Statistics:
    found: dict[str, Any] = {}
    for statistic in statistics:
        name = plugins.name_of(statistic).strip("<>")
        while name in (*_COLUMNS["layers"], *found):  # the user's own `max` must not replace ours
            name = f"user_{name}"
        found[name] = plugins.as_callable(statistic)
    return found
