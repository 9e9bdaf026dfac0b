"""Lets the analyses of one experiment make their passes over the data together.

When an analysis starts, later analyses whose inputs are ready start too, and see the same batches.
Each one still finishes, and reports its result or its failure, at its own place in the order.
"""

from __future__ import annotations

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from pipeline.dag.check import Experiment
from pipeline.stages.analyses import Analysis
from pipeline.stages.base import Context, Outcome

if TYPE_CHECKING:
    from pipeline.analysis.passes import Job


class SharedPasses:
    def __init__(self, experiment: Experiment, context_of: Callable[[str], Context]) -> None:
        """`context_of` gives a stage's context, with the inputs that exist so far."""
        self._experiment, self._context_of = experiment, context_of
        self._jobs: dict[str, Job[Outcome]] = {}
        self._running = ""
        # Corrects each stage's time, so that shared work counts for the stage that asked for it.
        self.seconds: dict[str, float] = defaultdict(float)

    def outcome(self, context: Context) -> Outcome:
        from pipeline.analysis.passes import Job, finish

        ids, stages = list(self._experiment.stages), self._experiment.stages
        self._running = own = context.stage_id
        stage = stages[own]
        assert isinstance(stage, Analysis)
        job = self._jobs.pop(own, None) or Job(stage.passes(context), self._turns(own))
        if not self._may_share(own):
            return finish(job)
        for later in ids[ids.index(own) + 1 :]:
            other = stages[later]
            is_new = later not in self._jobs and self._may_share(later)
            if is_new and isinstance(other, Analysis) and other.data == stage.data:
                theirs = self._context_of(later)
                is_ready = theirs.values.keys() == set(self._experiment.needs[later])
                if is_ready and not other.is_needless(theirs):
                    self._jobs[later] = Job(other.passes(theirs), self._turns(later))
        return finish(job, list(self._jobs.values()))

    def _may_share(self, stage_id: str) -> bool:
        """A stage that is timed or profiled must do its own work, and nobody else's."""
        stage, profiler = self._experiment.stages[stage_id], self._experiment.profiler
        if stage.measures_time or (profiler is not None and profiler.covers(stage_id, stage)):
            return False
        return isinstance(stage, Analysis) and stage.makes_passes()

    def _turns(self, stage_id: str) -> Callable[[], AbstractContextManager[None]]:
        """Gives a stage its own random state and its own clock while it shares a pass."""
        import numpy as np
        import torch

        from pipeline.stages.seeding import seed_everything, stage_seed

        states: list[Any] = []

        @contextmanager
        def turn() -> Iterator[None]:
            start = time.perf_counter()
            if states:
                random.setstate(states[0])
                np.random.set_state(states[1])
                torch.set_rng_state(states[2])
            else:
                seed_everything(stage_seed(self._experiment.settings.seed, stage_id))
            try:
                yield
            finally:
                states[:] = random.getstate(), np.random.get_state(), torch.get_rng_state()
                seconds = time.perf_counter() - start
                self.seconds[stage_id] += seconds
                self.seconds[self._running] -= seconds

        return turn
