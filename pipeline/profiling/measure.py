"""Times models in this process."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from pipeline.data.batch import Batch
from pipeline.errors import DeviceAbsentError, describe
from pipeline.models import devices
from pipeline.models.base import Model
from pipeline.profiling.load import OtherLoad
from pipeline.profiling.timing import Rounds, Schedule, Timed, time_interleaved


@dataclass(frozen=True)
class Setup:
    batch: Batch
    device: str
    threads: int
    schedule: Schedule


@dataclass
class Outcome:
    """Each model is in one of the mappings, or in none if it could not be handed over."""

    samples: dict[str, Rounds] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # its device is not there, and why
    failed: dict[str, str] = field(default_factory=dict)
    other_cores: float | None = None  # that other programs kept busy meanwhile


def measure(models: Mapping[str, Model], setup: Setup) -> Outcome:
    outcome = Outcome()
    with ExitStack() as stack:
        subjects = {}
        for name, model in models.items():
            try:
                placed = model.on(setup.device)
                call = stack.enter_context(placed.timed_call(setup.batch, setup.threads))
                call()
            except DeviceAbsentError as error:
                outcome.absent[name] = str(error)
            except Exception as error:
                outcome.failed[name] = describe(error)
            else:
                # onnxruntime's run returns only when its device is done.
                waits = devices.synchronizer(setup.device if model.runtime == "torch" else "cpu")
                subjects[name] = Timed(call, waits)
        load = OtherLoad()
        outcome.samples = time_interleaved(subjects, setup.schedule)
        outcome.other_cores = load.cores()
    return outcome
