"""Runs a stage for the runner, or takes its model from the cache.

Whatever goes wrong with the cache costs a reason in the stage's record, and never the stage.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cache.entry import DamagedEntryError, Record
from pipeline.cache.files import NoFingerprintError
from pipeline.cache.reads import Reads, changed_file
from pipeline.cache.signing import NoSecretError
from pipeline.cache.software import Software
from pipeline.cache.store import DEFAULT_FOLDER, Store
from pipeline.core.errors import describe, with_home
from pipeline.core.redaction import redacted
from pipeline.dag.check import Experiment
from pipeline.dag.host_lock import patience
from pipeline.report.store.manifest import StageRecord
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.making import Maker

if TYPE_CHECKING:
    from pipeline.cache.samples import Samples

_LOG = logging.getLogger(__name__)
_GB = 10**9


class Reuse:
    def __init__(self, experiment: Experiment, say: Callable[[str], None]) -> None:
        settings = experiment.settings
        folder = settings.cache_dir or Path(settings.output_root) / DEFAULT_FOLDER
        self._experiment = experiment
        self._say = say
        self._store = Store(with_home(folder).absolute())
        self._limit_bytes = settings.cache_limit_gb * _GB
        makes_models = any(isinstance(stage, Maker) for stage in experiment.stages.values())
        self._software = Software() if settings.cache and makes_models else None
        self._reads = Reads()
        self._samples: dict[str, Samples] = {}
        self._file_hashes: dict[str, set[str]] = {}  # of all that each stage descends from

    def outcome(self, context: Context, record: StageRecord) -> Outcome:
        stage_id, needs = context.stage_id, self._experiment.needs
        stage = self._experiment.stages[stage_id]
        if self._software is None:
            return stage.run(context)
        hashes = set().union(*(self._file_hashes[need] for need in needs[stage_id]))
        self._file_hashes[stage_id] = hashes
        # What a data stage reads shows in its samples, and a timing must bear no hook.
        is_followed = stage.gives != Product.DATA and not stage.measures_time
        with self._reads.recording() if is_followed else nullcontext():
            if isinstance(stage, Maker) and not stage.passes_through(context):
                outcome = self._reused_or_made(stage, context, record)
            else:
                outcome = stage.run(context)
        hashes.update(filter(None, outcome.inputs.get("files", {}).values()))
        if outcome.samples is not None:
            self._samples[stage_id] = outcome.samples
        self._let_go_of_samples(stage_id)
        return outcome

    def _let_go_of_samples(self, ended: str) -> None:
        """The runner frees data after its last reader, so it must not be held here for longer."""
        ids, needs = list(self._experiment.stages), self._experiment.needs
        wanted = {need for later in ids[ids.index(ended) + 1 :] for need in needs[later]}
        self._samples = {key: held for key, held in self._samples.items() if key in wanted}

    def _reused_or_made(self, stage: Maker, context: Context, record: StageRecord) -> Outcome:
        profiler = self._experiment.profiler
        if profiler is not None and profiler.covers(context.stage_id, stage):
            record.cache_reason = "not cached: the profiler is on it"
            return stage.run(context)
        draft = None
        with ExitStack() as claimed:
            try:
                key = record.cache_key = self._key(stage, context)
                outcome = self._stored(key, stage, context, None)
                if outcome is None:
                    claim = self._store.claim(key)
                    claimed.callback(claim.release)
                    claim.take(patience(), lambda text: self._say(f"{context.stage_id}: {text}"))
                    draft, outcome = claim.draft, self._stored(key, stage, context, record)
            except Exception as error:
                outcome = None
                self._note(record, error)
            if outcome is not None:
                record.status = "cached"
                return outcome
            _seed(context)  # the key ran the user's code
            outcome = stage.run(context)
            try:
                if draft is not None:
                    self._keep(draft, key, stage, context, outcome)
            except Exception as error:
                self._note(record, error)
            return outcome

    def _key(self, stage: Maker, context: Context) -> str:
        from pipeline.cache.keys import Order

        assert self._software is not None
        order = Order(
            options={**stage.ingredients(context), "id": context.stage_id, "seed": context.seed},
            model=context.values[stage.model],
            samples=self._samples[data] if (data := getattr(stage, "data", None)) else None,
            reads_all_samples=stage.reads_all_samples,
            file_hashes=self._file_hashes[context.stage_id],
        )
        _seed(context)
        return order.key(self._software)

    def _stored(
        self, key: str, stage: Maker, context: Context, record: StageRecord | None
    ) -> Outcome | None:
        """Only the look with a `record`, which holds the claim, removes a damaged or stale entry:
        before that, another run may be replacing it."""
        if not self._store.has(key):
            return None
        from pipeline.cache.shelf import take

        given, folder = context.values[stage.model], context.folder if stage.save else None
        try:
            entry = self._store.entry(key)
            if changed := changed_file(entry.record.reads):
                if record is not None:
                    record.cache_reason = f"made again, since {changed} has changed"
                    self._store.remove(key)
                return None
            taken = take(entry, given, folder)
        except (OSError, MemoryError, NoSecretError):  # the entry is not to blame
            raise
        except Exception as error:
            if record is not None and self._store.has(key):  # else it was only evicted
                _LOG.exception("the cache entry %s is damaged", key)
                cause = str(error) if isinstance(error, DamagedEntryError) else describe(error)
                record.cache_reason = f"its cache entry was damaged: {cause}"
                self._store.remove(key)
            return None
        self._store.mark_used(key)
        with suppress(OSError):
            self._store.trim(self._limit_bytes)
        if not taken.has_files:
            taken.result.summary.update(stage.file_summary(taken.model, context))
        return Outcome(taken.result, taken.model)

    def _keep(self, draft: Path, key: str, stage: Maker, context: Context, made: Outcome) -> None:
        from pipeline.cache.shelf import fill

        too_large = NoFingerprintError(
            f"it is larger than cache_limit_gb ({self._limit_bytes / _GB:g})"
        )
        if made.value.size_bytes() > self._limit_bytes:
            raise too_large
        if self._key(stage, context) != key:
            raise NoFingerprintError("its model, its loss or their code changed while it ran")
        reads = self._reads.hashes()
        fill(draft, made.value, context.values[stage.model], context.folder)
        result = redacted(made.result.model_dump(mode="json"))
        described = Record(
            key=key, stage=context.stage_id, kind=stage.kind, result=result, reads=reads
        )
        if not self._store.commit(draft, described, self._limit_bytes):
            raise too_large

    def _note(self, record: StageRecord, error: Exception) -> None:
        if isinstance(error, NoFingerprintError | NoSecretError):
            cause = str(error)
        else:
            _LOG.exception("the cache failed")
            detail = (error.strerror if isinstance(error, OSError) else None) or describe(error)
            cause = f"cannot use the cache in {self._store.folder}: {detail}"
        record.cache_reason = "; ".join(filter(None, [record.cache_reason, f"not cached: {cause}"]))


def _seed(context: Context) -> None:
    from pipeline.stages.seeding import seed_everything, stage_seed

    seed_everything(stage_seed(context.seed, context.stage_id))
