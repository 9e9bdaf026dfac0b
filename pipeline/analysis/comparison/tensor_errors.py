"""The running sums for one pair of tensors: the accumulated error, and the layer's own."""

from __future__ import annotations

from torch import Tensor

from pipeline.analysis.passes import Runs
from pipeline.core.results import Row
from pipeline.metrics.error_sums import ChannelSums, ErrorSums, ExtraMetrics, ExtraSums, shaped_like
from pipeline.metrics.output_errors import OutputErrors


class TensorErrors:
    """The errors of one tensor.

    Single channels and samples are judged, in `parts`, only for model outputs. Inside a healthy
    network, many faint channels are quantized to zero without harm.
    """

    def __init__(
        self,
        extras: ExtraMetrics,
        channel_axis: int,
        scale: float | None,
        is_output: bool,
        has_channels: bool,
    ) -> None:
        self.scale, self._is_output, self._has_channels = scale, is_output, has_channels
        self._extras, self._channel_axis = extras, channel_axis
        self.obstacle: str | None = None  # why it could not be measured
        self._start_over()

    def _start_over(self) -> None:
        self.total, self.local = ErrorSums(), ErrorSums()
        self.replayed = ErrorSums()  # like `total`, but for the replayed batches only
        self.extra = ExtraSums(self._extras, self._channel_axis)
        self.local_channels = ChannelSums(self._channel_axis)
        self.parts = OutputErrors(self._channel_axis if self._has_channels else None)
        self.samples = self.local_samples = 0
        self.latest = ErrorSums()

    def add(
        self, reference: Tensor, candidate: Tensor, runs: Runs, known: ErrorSums | None = None
    ) -> None:
        """Adds one batch. `known` has the sums if another layer has already given these tensors."""
        candidate = shaped_like(candidate, reference)
        if reference.shape != candidate.shape:
            shapes = f"{list(reference.shape)} and {list(candidate.shape)}"
            self.obstacle = f"the shapes differ: {shapes}"
            self._start_over()  # figures over some of the batches would mislead
        if self.obstacle:
            return
        self.latest = known or ErrorSums()
        if not known:
            self.latest.add(runs.padding.dropped(reference), runs.padding.dropped(candidate))
        self.total.merge(self.latest)
        self.extra.add(reference, candidate, runs.batch)
        self.samples += len(runs.batch)

    def add_parts(self, reference: Tensor, candidate: Tensor, runs: Runs) -> None:
        """Adds the errors by channel and sample. A model output is compared with the reference's,
        and the layer that writes it with its replay."""
        candidate = shaped_like(candidate, reference)
        if self._is_output and not self.obstacle and reference.shape == candidate.shape:
            self.parts.add(reference, candidate, runs.padding, runs.indices)

    def add_local(self, replayed: Tensor, candidate: Tensor, runs: Runs) -> None:
        replayed = shaped_like(replayed, candidate)
        if self.obstacle or replayed.shape != candidate.shape:
            return
        replayed, candidate = map(runs.padding.dropped, (replayed, candidate))
        self.local.add(replayed, candidate)
        self.replayed.merge(self.latest)
        self.local_samples += len(runs.batch)
        if self.scale:
            self.local_channels.add(replayed, candidate)

    @property
    def has_local(self) -> bool:
        return bool(self.local.count or self.local.nonfinite)

    @property
    def reason(self) -> str | None:
        """Why there are no figures."""
        never = None if self.samples else "the two models never give it for the same batch"
        return self.obstacle or never

    def figures(self) -> Row:
        return {
            **self.total.figures(),
            **self.extra.figures(),
            "scale": self.scale,
            "max_steps": self.total.max_steps(self.scale),
            "local_state": self.local.state,
            "local_sqnr_db": self.local.sqnr_db,
            "local_channel_sqnr_db": self.local_channels.median_sqnr_db,
            "local_max_steps": self.local.max_steps(self.scale),
            "mismatches": self.total.mismatches,
            "samples": self.samples,
            "local_samples": self.local_samples,
            "reason": self.reason,
        }
