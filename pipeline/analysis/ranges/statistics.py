"""`featuremap_stats`: the range and distribution of each op's inputs, outputs and weights."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.ranges.profiles import Wanted
from pipeline.analysis.ranges.quantizer_fits import float_reference
from pipeline.analysis.ranges.subjects import Subject
from pipeline.analysis.ranges.survey import IDENTITY, Survey
from pipeline.analysis.ranges.tensor_files import Board, dumps
from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import Result, Row
from pipeline.metrics.options import MAX_BINS
from pipeline.models.quant_params import Part

_FIGURES = ("min", "max", "mean", "var", "scale", "zero_point", "clipped", "saturated")
_COUNTS = ("count", "nonfinite", "histogram", "histogram_low", "histogram_high")
_NOTES = ("range_min", "range_max", "samples", "origin", "source", "reason")
_COLUMNS = {
    "layers": (*IDENTITY, "shape", "dtype", *_FIGURES, *_COUNTS, *_NOTES),
    "channels": (*IDENTITY, "channel", *_FIGURES, *_COUNTS),
}


@checks_options
def featuremap_stats(
    models: Models,
    data: Any,
    *,
    parts: Annotated[Sequence[Part], Field(min_length=1)] = ("inputs", "outputs", "weights"),
    prefixes: Sequence[str] = (),
    types: Sequence[str | type] = (),
    skip_identities: bool = False,
    keep_integers: bool = False,
    per_channel: bool = False,
    channel_axis: int | None = None,
    bins: Annotated[int, Field(ge=0, le=MAX_BINS)] = 32,
    statistics: Sequence[plugins.Reference] = (),
    device: str | None = None,
    tensorboard: bool = False,
    dump: Sequence[str] = (),
    folder: str | Path | None = None,
) -> Result:
    """Describe the tensors of every layer, or of those that `prefixes` and `types` choose.

    `statistics` are functions `(tensor) -> number`. `tensorboard` writes the histograms into
    `folder`, and `dump` the tensors of the layers that its globs match.
    """
    named, stream = line_up(models, data)
    if tensorboard and not bins:
        raise InputError("`tensorboard` writes histograms, so `bins` must not be 0")
    wanted = Wanted(keep_integers, per_channel, bins, _by_column(statistics))
    surveys = [
        Survey(
            name,
            model.on(device or model.device),
            stream,
            skip_identities,
            channel_axis,
            float_reference(name, named),
        )
        for name, model in named.items()
    ]
    type_names = [name if isinstance(name, str) else name.__name__ for name in types]
    _choose(surveys, parts, prefixes, type_names, dump)
    board = Board(folder) if tensorboard else None
    dump_of = dumps(folder, named) if dump else {}
    tables: dict[str, list[Row]] = {"layers": [], **({"channels": []} if per_channel else {})}
    for survey in surveys:
        survey.measure(stream, wanted, dump_of.get(survey.name))
        for subject, row, channels in survey.rows():
            tables["layers"].append(dict.fromkeys(_COLUMNS["layers"]) | row)
            if per_channel:
                tables["channels"] += [dict.fromkeys(_COLUMNS["channels"]) | c for c in channels]
            if board:
                board.add(survey.name, subject.label, row)
    shapes = [row["shape"] or () for row in tables["layers"] if row["part"] != "weights"]
    rank = max(map(len, shapes), default=None)
    if channel_axis is not None and rank is not None and not -rank <= channel_axis < rank:
        raise InputError(
            f"channel_axis: no tensor has an axis {channel_axis}; the most is {rank} axes"
        )
    if board:
        board.write()
    summary = {
        "samples": stream.samples,
        "devices": {survey.name: survey.model.device for survey in surveys},
        "keep_integers": keep_integers,
    }
    columns = {name: list(_COLUMNS[name]) for name, rows in tables.items() if not rows}
    return Result(kind="featuremap_stats", summary=summary, tables=tables, columns=columns)


def _choose(
    surveys: list[Survey],
    parts: Sequence[str],
    prefixes: Sequence[str],
    types: Sequence[str],
    dump: Sequence[str],
) -> None:
    """Narrow each survey down. A name that matches nothing in any model is a slip."""
    everything = [subject for survey in surveys for subject in survey.subjects]
    for prefix in prefixes:
        if not any(subject.matches([prefix], ()) for subject in everything):
            hint = did_you_mean(prefix, {name for s in everything for name in s.covers})
            raise InputError(f"prefixes: no layer's name starts with '{prefix}'. {hint}")
    for name in types:
        if not any(subject.matches((), [name]) for subject in everything):
            hint = did_you_mean(name, {own for s in everything for own in s.types})
            raise InputError(f"types: no layer is a '{name}'. {hint}")
    for survey in surveys:
        survey.subjects = [
            s for s in survey.subjects if s.part in parts and s.matches(prefixes, types)
        ]
        survey.dumped = [s for s in survey.subjects if any(_is_named(s, glob) for glob in dump)]
    chosen = [subject for survey in surveys for subject in survey.subjects]
    for glob in dump:
        if not any(_is_named(subject, glob) for subject in chosen):
            hint = did_you_mean(glob, {name for s in chosen for name in s.covers})
            raise InputError(f"dump: '{glob}' matches none of the layers that have rows. {hint}")


def _is_named(subject: Subject, glob: str) -> bool:
    return any(fnmatchcase(name, glob) for name in (*subject.covers, subject.label))


def _by_column(statistics: Sequence[plugins.Reference]) -> dict[str, Callable[[Tensor], Any]]:
    found: dict[str, Callable[[Tensor], Any]] = {}
    for statistic in statistics:
        name = plugins.name_of(statistic).strip("<>")
        while name in (*_COLUMNS["layers"], *found):  # the user's own `max` must not replace ours
            name = f"user_{name}"
        found[name] = plugins.as_callable(statistic)
    return found
