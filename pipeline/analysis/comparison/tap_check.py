"""Checks that adding outputs (taps) to a deployed model does not change its results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor

from pipeline.analysis.kernels.mismatch import DRIFT
from pipeline.core.results import Finding, Row
from pipeline.metrics.error_sums import ErrorSums

_HARMLESS_DB = 80.0  # float kernels that fuse differently still agree this well
_MISLEADING_DB = 20.0
# A multiple of the quantization noise. Two independent runs differ by twice that noise.
_DRIFT = 2.5
_ENOUGH_SAMPLES = 16
_NEGLIGIBLE = 1e-6  # a share of the measured noise, which moves an SQNR by under 0.01 dB


class TapCheck:
    def __init__(self, name: str) -> None:
        self._name = name
        self._sums = ErrorSums()
        self._samples = 0

    def add(self, untouched: dict[str, Tensor], tapped: dict[str, Tensor], samples: int) -> None:
        for path, output in untouched.items():
            if output.shape == tapped[path].shape:  # a detector may keep one more box
                self._sums.add(output, tapped[path])
        self._samples += samples

    def is_settled(self, measured: Iterable[ErrorSums]) -> bool:
        """Whether the tapped outputs can replace the untapped ones in these comparisons.

        A session chooses its kernels once, so the first samples show what the taps have changed.
        Outputs that are integers or zeros may agree by chance, so they never count as proof.
        """
        sums = self._sums
        if self._samples < _ENOUGH_SAMPLES or sums.cosine is None:
            return False
        limits = (_NEGLIGIBLE * min(each.noise, 1) for each in measured)
        return all(sums.noise <= limit for limit in limits) and not any(self.findings())

    def summary(self) -> Row:
        return {"state": self._sums.state, "sqnr_db": self._sums.sqnr_db, "samples": self._samples}

    def findings(self, rounding_noise: float = 0) -> Iterator[Finding]:
        sqnr_db = self._sums.sqnr_db
        if self._sums.state in ("identical", "not_measured") or (sqnr_db or 0) > _HARMLESS_DB:
            return
        agreement = f"agree to {sqnr_db:.1f} dB" if sqnr_db is not None else "differ"
        is_drift = self._sums.noise <= _DRIFT * rounding_noise < _DRIFT
        yield Finding(
            code="taps_change_output",
            severity="info" if is_drift or (sqnr_db or 0) > _MISLEADING_DB else "warning",
            model=self._name,
            message="adding outputs to read the layers changed the kernels that the runtime "
            f"chose: the model's outputs with and without them {agreement}"
            + f". {DRIFT}"
            * is_drift,
            advice="The `outputs` table is from the unmodified model. The `layers` table is "
            "from the modified one, so its figures may differ from what runs in production.",
        )
