"""The rules for a model's quality. They read a row of `scores`, and its rows of `outputs`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pipeline.core.results import LAST_BIT, RUINED_DB, Row
from pipeline.report.formats import counted, percent_range, points_range

ALLOWED_DROP, _DOUBTED_DROP, _RUINOUS_DROP = 0.01, 0.02, 0.05
_AGREEMENT, _DOUBTED_AGREEMENT = 0.95, 0.9
_KAPPA = 0.8  # where one class is common, always answering it agrees often
_CLOSE_DB, _FAIR_DB = 30.0, 20.0  # of a whole output
_PART_DB, _VARIATION_DB = 15.0, 10.0  # of its worst channel or sample, and with no mean
_LEAST_SAMPLES = 16
_CHANNELS_NAMED = 6


Wanted = Literal["samples", "labels", "real samples", "a new run"]


class Doubt(NamedTuple):
    """Why a model cannot get `ship`."""

    reason: str
    wants: Wanted | None = None  # what may settle it, with no change to the model


def ruin(score: Row, outputs: Sequence[Row]) -> str | None:
    """Why the model is to be rejected, if it is."""
    if score["state"] == "nonfinite":
        return "its output holds NaN or infinity"
    if (score.get("accuracy_drop_low") or 0) > _RUINOUS_DROP:
        return f"its accuracy falls by over {100 * _RUINOUS_DROP:g} points"
    for output in outputs:
        if output["state"] == "nonfinite":
            return f"{output_name(output)} holds NaN or infinity"
        if is_vouched_for(score, output):
            continue
        if output["sqnr_db"] is not None and output["sqnr_db"] < RUINED_DB:
            return f"{output_name(output)} is ruined, at {output['sqnr_db']:z.1f} dB"
        if output["ruined_channels"]:
            return ruined_channels(output)
    return None


def doubts(score: Row, outputs: Sequence[Row]) -> list[Doubt]:
    """Empty for a model that is good enough to ship. A loss comes before a want of samples."""
    scored = next((output for output in outputs if output["scored"]), None)
    if scored is None:
        return [Doubt("the report has no intervals and no figures by channel", "a new run")]
    found = list(_of_predictions(score, scored))
    for output in outputs:
        if output["nan_values"]:
            found.append(Doubt(f"{output_name(output)} holds NaN, as the reference's does"))
        if output is not scored or score["agreement"] is None:
            found += [Doubt(f"{gap}, and no task score vouches for it") for gap in _gaps(output)]
    if score["samples"] < _LEAST_SAMPLES:
        found.append(_too_few(score, f"it takes {_LEAST_SAMPLES} at least"))
    return sorted(found, key=lambda doubt: doubt.wants == "samples")


def is_vouched_for(score: Row, output: Row) -> bool:
    """Whether an accuracy says how good the output is, so that its error need not."""
    return bool(output["scored"]) and score["accuracy_drop"] is not None


def _of_predictions(score: Row, output: Row) -> Iterator[Doubt]:
    agreement, drop, kappa = score["agreement"], score["accuracy_drop"], score["agreement_kappa"]
    if agreement is None:
        return
    if drop is not None and drop > ALLOWED_DROP + LAST_BIT:
        is_sure = score["accuracy_drop_low"] > ALLOWED_DROP
        rest = "" if is_sure else ", though more samples may show a smaller loss"
        yield Doubt(f"its accuracy falls by over {100 * ALLOWED_DROP:g} point{rest}")
    if agreement < _AGREEMENT - LAST_BIT:
        rest = ", though more samples may show fewer" * (score["agreement_high"] >= _AGREEMENT)
        yield Doubt(f"{1 - agreement:.1%} of its predictions changed, and `ship` allows 5%{rest}")
    elif kappa is not None and kappa < _KAPPA:
        yield Doubt(f"it agrees mostly on the commonest class: Cohen's kappa is {kappa:.2f}")
    if lost := score["lost_classes"]:
        yield Doubt(f"it misses most of the reference's predictions of class {lost[0]}")
    gaps = list(_gaps(output))
    if not gaps and score["agreement_low"] >= _DOUBTED_AGREEMENT:
        return
    if drop is not None:
        if score["accuracy_drop_high"] > _DOUBTED_DROP:
            yield _too_few(score, f"a loss of {100 * _DOUBTED_DROP:g} points is not ruled out")
    elif gaps and (agreement < 1 - ALLOWED_DROP - LAST_BIT or any(_gaps(output, _FAIR_DB))):
        yield Doubt(f"{gaps[0]}, and no accuracy vouches for it. Add labels", "labels")
    # Without labels, the accuracy can fall by no more than the share of predictions that changed.
    elif score["agreement_low"] < 1 - _DOUBTED_DROP:
        yield _too_few(score, f"the agreement may be as low as {score['agreement_low']:.1%}")


def _too_few(score: Row, why: str) -> Doubt:
    samples = counted(score["samples"], "sample")
    return Doubt(f"{samples} cannot settle it: {why}. Score it on more", "samples")


def _gaps(output: Row, least_db: float = _CLOSE_DB) -> Iterator[str]:
    """Where an output is not close to the reference's."""
    subject = output_name(output)
    if output["state"] == "not_measured":
        yield f"{subject} is missing, or has another shape"
    elif output["state"] == "zero_reference":
        yield f"{subject} is all zeros in the reference alone"
    if (output["changed_share"] or 0) > 1 - _AGREEMENT + LAST_BIT:
        yield f"{output['changed_share']:.1%} of the values of {subject} changed"
    parts = {
        "sqnr_db": (subject, least_db),
        "worst_channel_sqnr_db": (f"channel {output['worst_channel']} of {subject}", _PART_DB),
        "worst_sample_sqnr_db": (f"sample {output['worst_sample']} of {subject}", _PART_DB),
        "variation_sqnr_db": (f"a channel of {subject}, less its mean,", _VARIATION_DB),
    }
    for column, (part, least) in parts.items():
        if output[column] is not None and output[column] < least:
            yield f"{part} is at {output[column]:z.1f} dB, under {least:g}"


def output_name(output: Row) -> str:
    return f"the output '{output['output']}'" if output["output"] else "the output"


def ruined_channels(output: Row) -> str:
    channels = output["ruined_channels"]
    listed = ", ".join(map(str, channels[:_CHANNELS_NAMED])) + ", ..." * bool(
        channels[_CHANNELS_NAMED:]
    )
    return (
        f"{output_name(output)} has {counted(len(channels), 'ruined channel')} ({listed} on axis "
        f"{output['channel_axis']}), the worst at {output['worst_channel_sqnr_db']:z.1f} dB. "
        f"Larger channels hide that in its SQNR of {output['sqnr_db']:.1f} dB"
    )


def accuracy_notes(score: Row) -> list[str]:
    """The change from the reference's, and the labels that were left out."""
    notes = []
    if score["accuracy_drop"] is not None and score["model"] != score["reference"]:
        notes.append(f"{-100 * score['accuracy_drop']:+z.1f} points against {score['reference']}")
        if (low := score.get("accuracy_drop_low")) is not None:
            notes.append(f"95% interval {points_range(-score['accuracy_drop_high'], -low)}")
    skipped = score.get("skipped_labels")
    return [*notes, f"{counted(skipped, 'label')} skipped"] if skipped else notes


def in_words(score: Row) -> list[str]:
    """The figures that the rules go by, each with its 95% interval."""
    parts = [] if score["accuracy"] is None else [f"{score['accuracy']:.1%} accuracy"]
    if score["model"] == score["reference"]:
        return parts
    notes = ", ".join(accuracy_notes(score))
    parts = [f"{part} ({notes})" if notes else part for part in parts]
    if score["agreement"] is not None:
        low, high = score.get("agreement_low"), score.get("agreement_high")
        interval = "" if low is None or high is None else f" ({percent_range(low, high)})"
        parts.append(f"{score['agreement']:.1%} agreement{interval}")
    if score["sqnr_db"] is not None:
        parts.append(f"output SQNR {score['sqnr_db']:.1f} dB")
    return parts + ["the same output"] * (score["state"] == "identical")
