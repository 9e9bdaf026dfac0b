"""The `metrics` and `thresholds` options. Config checks use this, so it imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.core import plugins
from pipeline.core.configs import Options
from pipeline.core.errors import InputError, did_you_mean

MAX_BINS = 65536  # one for each value of a 16-bit tensor
BUILT_IN_METRICS = ("cosine", "mse", "l1", "sqnr_db", "kl")
HIGHER_IS_BETTER = ("cosine", "sqnr_db", "local_sqnr_db", "local_channel_sqnr_db")
LOWER_IS_BETTER = ("mse", "l1", "kl", "max_abs_error", "max_steps", "local_max_steps")
_OTHER_COLUMNS = (
    "model reference layer covers call output type state local_state scale nonfinite mismatches "
    "local_samples "
    "samples device reference_device name reason accuracy agreement parameters size_bytes form "
    "precision file_bytes skipped_labels accuracy_low accuracy_high accuracy_kappa accuracy_drop "
    "accuracy_drop_low accuracy_drop_high agreement_low agreement_high agreement_kappa "
    "vector_sqnr_db neighbour_pool output_cosine lost_classes endless_transcripts runtime"
)


class Bound(Options):
    min: float | None = None
    max: float | None = None


Threshold = float | Bound | None


def user_metrics(metrics: Sequence[plugins.Reference]) -> dict[str, plugins.Reference]:
    """The entries that are not built in, by column name."""
    found: dict[str, plugins.Reference] = {}
    for metric in metrics:
        if isinstance(metric, str) and "." not in metric:
            if metric not in BUILT_IN_METRICS:
                hint = did_you_mean(metric, BUILT_IN_METRICS)
                raise InputError(
                    f"unknown metric '{metric}'. {hint} For your own metric, give its dotted path."
                )
            continue
        name = plugins.name_of(metric).strip("<>")
        # A function named like a column, such as the user's own `mse`, must not replace it.
        while name in (*HIGHER_IS_BETTER, *LOWER_IS_BETTER, *_OTHER_COLUMNS.split(), *found):
            name = f"user_{name}"
        found[name] = metric
    return found


def bounds_of(
    thresholds: Mapping[str, Threshold], metrics: Sequence[plugins.Reference]
) -> dict[str, Bound]:
    """Each threshold as a range.

    A plain number is a minimum if higher is better, else a maximum.
    """
    own = list(user_metrics(metrics))
    bounds = {}
    for name, threshold in thresholds.items():
        if name not in (known := (*HIGHER_IS_BETTER, *LOWER_IS_BETTER, *own)):
            raise InputError(
                f"no metric '{name}' to set a threshold on. {did_you_mean(name, known)}"
            )
        if name == "kl" and "kl" not in metrics:
            raise InputError("a threshold on kl needs `kl` in `metrics`")
        if threshold is None or isinstance(threshold, Bound):
            bounds[name] = threshold or Bound()
        elif name in own:
            raise InputError(
                f"say whether the threshold on '{name}' is a minimum or a maximum: {{min: "
                f"{threshold}}} or {{max: {threshold}}}"
            )
        else:
            bounds[name] = (
                Bound(min=threshold) if name in HIGHER_IS_BETTER else Bound(max=threshold)
            )
    return bounds
